"""torch.distributed.checkpoint, as used with FSDP2. The script owns the loop."""

from __future__ import annotations

import glob
import os
from typing import Any

from ..checkpoints import backups, saves
from ..checkpoints.contents import Contents
from ..protocol.files import content_id_at, path_of
from ..protocol.messages import Loaded
from ..runtime import channel, ranks
from ..runtime.guard import protective
from ..runtime.hooks import on_import, patch
from ..training import steps
from .adapter import Adapter

ADAPTER = Adapter("dcp")
_KINDS = {"weights", "optimizer"}
_PACKAGE = "torch.distributed.checkpoint"

_staged_at: list[int] = []  # the steps of asynchronous saves whose writing has yet to begin


def install() -> None:
    on_import(f"{_PACKAGE}.state_dict_saver", _patch_saver)
    on_import(f"{_PACKAGE}.state_dict_loader", lambda module: patch(module, "_load_state_dict", _load))


def _patch_saver(module: Any) -> None:
    patch(module, "_save_state_dict", _save)
    patch(module, "async_save", _async_save)


def _async_save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _staged_at[:] = [*_staged_at[-3:], steps.position()]
    steps.describe_next_steps()
    return real(*args, **kwargs)


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("state_dict", "storage_writer"), args), **kwargs)
    step = _staged_at.pop(0) if _staged_at and not steps.in_training_thread() else steps.position()
    folder = getattr(given["storage_writer"], "path", None)
    if folder is None or "://" in str(folder):
        return real(*args, **kwargs)
    nan = _first_nan(given["state_dict"])
    # Its marker file stays up while a folder is overwritten. Only our own record tells old shards from new.
    with ADAPTER.saving(folder, every_rank=not given.get("no_dist"), step=step), saves.muted():
        result = real(*args, **kwargs)
        _report_files(path_of(folder), step, nan)
    return result


@protective
def _first_nan(state: Any) -> str | None:
    return Contents({"model": state}).first_nan()


@protective
def _report_files(folder: str | None, step: int, nan: str | None) -> None:
    paths = glob.glob(os.path.join(glob.escape(folder or ""), f"__{ranks.rank()}_*.distcp"))
    paths += glob.glob(os.path.join(glob.escape(folder or ""), ".metadata")) if ranks.rank() == 0 else []
    for path in paths:
        saves.Save(path, _KINDS, nan, step).end(complete=True)


def _load(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = real(*args, **kwargs)
    _report_load(args[1] if len(args) > 1 else kwargs["storage_reader"])
    return result


@protective
def _report_load(reader: Any) -> None:
    folder = path_of(getattr(reader, "path", None))
    if not folder or not os.path.isdir(folder) or steps.trained():
        return
    names = [".metadata", *(name for name in os.listdir(folder) if name.startswith(f"__{ranks.rank()}_"))]
    for path in (os.path.join(folder, name) for name in names):
        backups.watch(path)
        channel.send(Loaded(path=path, content_id=content_id_at(path), kinds=sorted(_KINDS)))
