"""Makes every attempt use the first one's wandb run, and its Hydra or timm folder.

Any other folder that is named for the time is only reported. A script may refuse one that exists, or empty its logs.
"""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

from ..checkpoints import loads
from ..protocol.files import content_id_at
from ..runtime import channel, ranks
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from ..runtime.plan import PLAN

_TIMM_TIME = re.compile(r"/\d{8}-\d{6}(?=-[^/]+$)")

_wandb_runs = itertools.count()


def install() -> None:
    on_import("wandb", lambda module: patch(module, "init", _wandb_init))
    on_import("hydra.core.utils", lambda module: patch(module, "run_job", _hydra_job))
    on_import("timm.utils.summary", lambda module: patch(module, "get_outdir", _timm_folder))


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
    folder = channel.kept(name) or str(config.hydra.run.dir)
    with read_write(config.hydra.run):  # also at first, or a resolver that picks a new folder would run again
        config.hydra.run.dir = folder.replace("${", "\\${")  # or OmegaConf would interpolate it
    channel.keep(name, os.path.abspath(folder))


def _timm_folder(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    earlier = None if kwargs.get("inc") else _resumed_folder_like(args)
    return real(earlier) if earlier else real(*args, **kwargs)


@guarded
def _resumed_folder_like(parts: tuple[str, ...]) -> str | None:
    """Return the folder of a checkpoint that this job saved and this process loaded, if only its time differs."""
    wanted, timed = _TIMM_TIME.subn("/", os.path.realpath(os.path.join(*parts))) if parts else ("", 0)
    for path in filter(loads.was_loaded, PLAN.late["checkpoint_files"]) if timed else ():
        folder = os.path.dirname(path)
        is_alike = _TIMM_TIME.sub("/", os.path.realpath(folder)) == wanted
        if is_alike and content_id_at(path) in PLAN.late["own_content_ids"]:
            return folder
    return None
