"""The runners of mmcv 1.x. Their schedules count batches, so no split is offered."""

from __future__ import annotations

from typing import Any

from ..runtime.hooks import on_import, patch
from .adapter import Adapter

ADAPTER = Adapter("mmcv")
_BY_ITERATION = "mmcv's IterBasedRunner begins its data again from the start"
_inexact: str | None = None


def install() -> None:
    on_import("mmcv.runner.checkpoint", lambda module: patch(module, "save_checkpoint", _save))
    on_import("mmcv.runner.epoch_based_runner", lambda module: patch(module.EpochBasedRunner, "run", _run))
    on_import("mmcv.runner.iter_based_runner", lambda module: patch(module.IterBasedRunner, "run", _run))


def _run(real: Any, runner: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _inexact
    _inexact = _BY_ITERATION if real.__qualname__.startswith("Iter") else None
    if path := ADAPTER.resume_path():
        runner.resume(path, map_location="cpu")
    return real(runner, *args, **kwargs)


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    with ADAPTER.saving(args[1] if len(args) > 1 else kwargs.get("filename"), every_rank=False, inexact=_inexact):
        return real(*args, **kwargs)
