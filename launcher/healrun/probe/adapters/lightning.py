"""Lightning, under both of its names."""

from __future__ import annotations

from typing import Any

from ..runtime import events
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch, with_arguments
from ..training import loaders
from .adapter import Adapter

ADAPTER = Adapter("lightning")
_MID_EPOCH = "from the middle of an epoch, Lightning replays that epoch's first batches and never sees its last"


def install() -> None:
    for package in "lightning.pytorch", "pytorch_lightning":
        on_import(f"{package}.trainer.trainer", _patch)


def _patch(module: Any) -> None:
    patch(module.Trainer, "fit", _fit)
    patch(module.Trainer, "save_checkpoint", _save)
    events.when_plan_is_ready(_cap_batch)  # and not in fit, since the script builds its loaders before it calls that


def _cap_batch() -> None:
    if sizes := ADAPTER.split():
        loaders.cap_batch(sizes[0])


def _fit(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = ADAPTER.resume_path()
    _split(args[0], args[1] if len(args) > 1 else kwargs.get("model"))
    # An explicit path: with "last" and the default callbacks it starts from zero.
    if path:
        args, kwargs = with_arguments(real, args, kwargs, ckpt_path=path)
    return real(*args, **kwargs)


@guarded
def _split(trainer: Any, model: Any) -> None:
    # 1.x keeps even a constant accumulation in a scheduler.
    schedulers = [c for c in trainer.callbacks if type(c).__name__ == "GradientAccumulationScheduler"]
    scheduled = any(scheduler.scheduling != {0: trainer.accumulate_grad_batches} for scheduler in schedulers)
    if sizes := ADAPTER.split():
        trainer.accumulate_grad_batches = sizes[1]
        for scheduler in schedulers:
            scheduler.scheduling = {0: sizes[1]}
    counts_batches = isinstance(trainer.limit_train_batches, int) or isinstance(trainer.val_check_interval, int)
    saves_mid_epoch = any(
        getattr(callback, "_every_n_train_steps", 0) or getattr(callback, "_train_time_interval", None)
        for callback in trainer.callbacks
    )
    possible = model.automatic_optimization and not (counts_batches or scheduled or saves_mid_epoch)
    ADAPTER.offer_split(None, trainer.accumulate_grad_batches, possible)


def _save(real: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = args[0] if args else kwargs.get("filepath")
    with ADAPTER.saving(path, every_rank=False, inexact=_MID_EPOCH if _mid_epoch(trainer) else None):
        return real(trainer, *args, **kwargs)


@guarded
def _mid_epoch(trainer: Any) -> bool:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return bool(0 < progress.current.ready < trainer.num_training_batches and not progress.is_last_batch)
