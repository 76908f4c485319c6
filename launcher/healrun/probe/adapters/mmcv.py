"""The runners of mmcv 1.x. Their schedules count batches, so no split is offered."""

from __future__ import annotations

from typing import Any

from ..runtime.hooks import on_import, patch
from .adapter import Adapter

ADAPTER = Adapter("mmcv")
_BY_ITERATION = "mmcv's IterBasedRunner begins its data again from the start"


class _State:
    """This holds why a resume of the runner that is training would not be exact."""

    def __init__(self) -> None:
        self.inexact: str | None = None


_state = _State()


def install() -> None:
    on_import("mmcv.runner.checkpoint", lambda module: patch(module, "save_checkpoint", _save))
    on_import("mmcv.runner.epoch_based_runner", lambda module: patch(module.EpochBasedRunner, "run", _run))
    on_import("mmcv.runner.iter_based_runner", lambda module: patch(module.IterBasedRunner, "run", _run))


def _run(real: Any, runner: Any, /, *args: Any, **kwargs: Any) -> Any:
    _state.inexact = _BY_ITERATION if real.__qualname__.startswith("Iter") else None
    if path := ADAPTER.resume_path():
        runner.resume(path, map_location="cpu")
    return real(runner, *args, **kwargs)


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    with ADAPTER.saving(args[1] if len(args) > 1 else kwargs.get("filename"), every_rank=False, inexact=_state.inexact):
        return real(*args, **kwargs)
