"""The Hugging Face Trainer."""

from __future__ import annotations

import os
from typing import Any

from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch, with_arguments
from .adapter import Adapter

ADAPTER = Adapter("transformers")


def install() -> None:
    on_import("transformers.trainer", _patch)


def _patch(module: Any) -> None:
    patch(module.Trainer, "__init__", _init)
    patch(module.Trainer, "train", _train)
    patch(module.Trainer, "_inner_training_loop", _loop)
    patch(module.Trainer, "_save_checkpoint", _save)


def _init(real: Any, /, *args: Any, **kwargs: Any) -> None:
    ADAPTER.owns_the_loop()
    _apply_split([*args, *kwargs.values()])
    real(*args, **kwargs)


@guarded
def _apply_split(arguments: list[Any]) -> None:
    sizes = ADAPTER.split()
    for settings in arguments if sizes else ():
        if sizes and hasattr(settings, "per_device_train_batch_size"):
            settings.per_device_train_batch_size, settings.gradient_accumulation_steps = sizes


def _train(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _offer_split(args[0], real)
    # An explicit path: with True it would take the highest number, even if that one is torn.
    if path := ADAPTER.resume_path():
        args, kwargs = with_arguments(real, args, kwargs, resume_from_checkpoint=path)
    return real(*args, **kwargs)


def _loop(real: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Releases 4.x bring back the checkpoint's batch size, and would leave our accumulation beside it."""
    if ADAPTER.split() and args:
        args = (trainer.args.train_batch_size, *args[1:])
    return real(trainer, *args, **kwargs)


@guarded
def _offer_split(trainer: Any, train: Any) -> None:
    settings = trainer.args
    batch = settings.per_device_train_batch_size
    # A model that takes the count of labels must divide by it. If it ignores that, a split multiplies the gradient.
    stock = all(
        method.__module__.startswith(("transformers.", "peft.", "trl."))
        for method in (type(trainer.model).forward, type(trainer).compute_loss)
    )
    scales_its_loss = stock or not getattr(trainer, "model_accepts_loss_kwargs", False)
    size = len(trainer.train_dataset) if hasattr(trainer.train_dataset, "__len__") else 0
    # Smaller batches would drop fewer samples, and might add an update to each epoch.
    drops = settings.dataloader_drop_last and size % (batch * settings.world_size)
    possible = scales_its_loss and not drops and not settings.auto_find_batch_size and settings.n_gpu <= 1
    ADAPTER.offer_split(batch, settings.gradient_accumulation_steps, possible)


def _save(real: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    folder = os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    only_model = getattr(trainer.args, "save_only_model", False)
    inexact = "save_only_model leaves out the optimizer and the schedule" if only_model else None
    with ADAPTER.saving(folder, every_rank=True, inexact=inexact):
        return real(trainer, *args, **kwargs)
