"""Makes every attempt use the first one's wandb run and Hydra folder."""

from __future__ import annotations

import itertools
import os
from typing import Any

from ..runtime import channel, ranks
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch

_wandb_runs = itertools.count()


def install() -> None:
    on_import("wandb", lambda module: patch(module, "init", _wandb_init))
    on_import("hydra.core.utils", lambda module: patch(module, "run_job", _hydra_job))


def _wandb_init(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = f"wandb {os.environ.get('RANK', ranks.rank())} {next(_wandb_runs)}"
    if (earlier := channel.kept(name)) and not (kwargs.get("fork_from") or kwargs.get("resume_from")):
        kwargs.update(id=earlier, resume="allow")
    run = real(*args, **kwargs)
    channel.keep(name, getattr(run, "id", None))
    return run


def _hydra_job(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("job_dir_key") == "hydra.run.dir":  # and not one job of a sweep
        _keep_hydra_folder(kwargs["config"])
    return real(*args, **kwargs)


@guarded
def _keep_hydra_folder(config: Any) -> None:
    from omegaconf import read_write  # type: ignore[import-not-found,unused-ignore]

    name = f"hydra {os.environ.get('RANK', ranks.rank())}"
    if earlier := channel.kept(name):
        with read_write(config.hydra.run):
            config.hydra.run.dir = earlier.replace("${", "\\${")  # or OmegaConf would interpolate it
    channel.keep(name, os.path.abspath(config.hydra.run.dir))
