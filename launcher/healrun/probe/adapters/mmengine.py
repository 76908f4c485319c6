"""mmengine's Runner."""

from __future__ import annotations

from typing import Any

from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from ..training import loaders
from .adapter import Adapter

ADAPTER = Adapter("mmengine")


def install() -> None:
    on_import("mmengine.runner.checkpoint", lambda module: patch(module, "save_checkpoint", _save))
    on_import("mmengine.runner.runner", _patch)


def _patch(module: Any) -> None:
    patch(module.Runner, "train", _train)
    patch(module.Runner, "resume", _resume)


def _train(real: Any, runner: Any, /) -> Any:
    if path := ADAPTER.resume_path():
        # Both: `resume` alone would resume from the config's pretrained weights.
        runner._resume = True
        runner._load_from = path
        runner._has_loaded = False
    _split(runner)
    return real(runner)


@guarded
def _split(runner: Any) -> None:
    wrapper = runner.optim_wrapper
    loop = runner._train_loop
    schedules = runner.param_schedulers or []
    schedules = [schedules] if isinstance(schedules, dict) and "type" in schedules else schedules
    if not (isinstance(wrapper, dict) and isinstance(loop, dict) and isinstance(schedules, list)):
        return
    if sizes := ADAPTER.split():
        loaders.cap_batch(sizes[0])
        wrapper["accumulative_counts"] = sizes[1]
    # Here an iteration is a batch, so whatever counts iterations would run faster after a split.
    by_epoch = loop.get("by_epoch") or "Epoch" in str(loop.get("type"))
    by_epoch = by_epoch and all(s.get("by_epoch", True) and not s.get("convert_to_iter_based") for s in schedules)
    ADAPTER.offer_split(None, wrapper.get("accumulative_counts", 1), bool(by_epoch and not runner.auto_scale_lr))


def _resume(real: Any, runner: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = real(runner, *args, **kwargs)
    if ADAPTER.split():  # it was counted in the old batches
        runner.train_loop._iter = runner.epoch * len(runner.train_dataloader)
    return result


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    with ADAPTER.saving(args[1] if len(args) > 1 else kwargs.get("filename"), every_rank=False):
        return real(*args, **kwargs)
