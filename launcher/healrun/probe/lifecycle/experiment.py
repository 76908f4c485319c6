"""Keeps the attempts one experiment: one wandb run, one Hydra folder, and word of what the script reads and makes."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

from ..protocol.files import HIDDEN, is_step_folder, path_of
from ..runtime import channel, errors, ranks
from ..runtime.hooks import guarded, on_audit, on_import, patch
from ..runtime.plan import PLAN
from ..runtime.source import is_users_code, users_files
from ..training import steps

_CONFIGURATION = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".py")
_NOT_OUTPUT = re.compile(r"/(\.|__pycache__|tmp\w{8}|pymp-|torchelastic_|torchinductor_|wandb)")
_MOST = 200

_read: dict[str, None] = {}
_reported: set[str] = set()
_runs = itertools.count()
_folders = itertools.count()


def install() -> None:
    on_import("wandb", lambda module: patch(module, "init", _wandb_init))
    on_import("hydra.core.utils", lambda module: patch(module, "run_job", _hydra_job))
    on_audit("open", _opening)
    on_audit("os.mkdir", _making_folder)
    steps.at_first_step.append(_report_sources)
    errors.after_report.append(lambda *_: _report_sources())


def _earlier() -> dict[str, Any]:
    """The facts named "keep:..." of the attempts before."""
    return dict(PLAN.get("earlier", {}))


def _wandb_init(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = f"keep:wandb {os.environ.get('RANK', ranks.rank())} {next(_runs)}"
    if name in _earlier() and not (kwargs.get("fork_from") or kwargs.get("resume_from")):
        kwargs.update(id=_earlier()[name], resume="allow")
    run = real(*args, **kwargs)
    channel.fact(name, getattr(run, "id", None))
    return run


def _hydra_job(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("job_dir_key") == "hydra.run.dir":  # and not one job of a sweep
        _keep_hydra_folder(kwargs["config"])
    return real(*args, **kwargs)


@guarded
def _keep_hydra_folder(config: Any) -> None:
    from omegaconf import read_write  # type: ignore[import-not-found,unused-ignore]

    name = f"keep:hydra {os.environ.get('RANK', ranks.rank())}"
    if name in _earlier():
        with read_write(config.hydra.run):
            config.hydra.run.dir = _earlier()[name].replace("${", "\\${")
    channel.fact(name, os.path.abspath(config.hydra.run.dir))


def _opening(path: Any, mode: Any, flags: int) -> None:
    if isinstance(path, int) or not os.fsdecode(path).endswith(_CONFIGURATION):
        return
    if flags & (os.O_WRONLY | os.O_RDWR):
        name = path_of(path)
        if name and (name in _read or name in _reported):
            channel.send("wrote", path=name)  # so it is the job's output, not the user's configuration
    elif not steps.position() and len(_read) < _MOST and is_users_code(os.path.abspath(os.fsdecode(path))):
        _read[path_of(path) or ""] = None


@guarded
def _report_sources() -> None:
    if not PLAN.get("slot") and ranks.rank() == PLAN.get("rank", 0):  # the first on its node
        paths = [path for path in {*map(os.path.realpath, users_files()), *_read} if path not in _reported]
        _reported.update(paths)
        for start in range(0, len(paths), 100):
            channel.send("sources", paths=paths[start : start + 100])


def _making_folder(path: Any, mode: int, folder: int = -1) -> None:
    if steps.position() or folder not in (-1, None) or next(_folders) > _MOST:
        return
    name = path_of(path) or ""
    below = os.path.join(os.sep, os.path.relpath(name)).replace("/..", "")
    if not (os.path.exists(name) or is_step_folder(name) or HIDDEN in name or _NOT_OUTPUT.search(below)):
        channel.send("folder", path=name)
