"""Accelerate. The script owns the loop, so it resumes through its own option."""

from __future__ import annotations

from typing import Any

from ..runtime import channel
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from ..runtime.plan import PLAN
from ..training import loaders
from .adapter import Adapter

ADAPTER = Adapter("accelerate")


def install() -> None:
    on_import("accelerate.accelerator", _patch)


def _patch(module: Any) -> None:
    for name, around in ("__init__", _init), ("accumulate", _accumulate), ("save_state", _save), ("load_state", _load):
        patch(module.Accelerator, name, around)
    patch(module.Accelerator, "prepare_scheduler", _prepare_scheduler)


def _init(real: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    real(accelerator, *args, **kwargs)
    _split(accelerator)


@guarded
def _split(accelerator: Any) -> None:
    if sizes := ADAPTER.split():
        loaders.cap_batch(sizes[0])  # for the loader that `prepare` builds, too
        accelerator.gradient_accumulation_steps = sizes[1]


def _accumulate(real: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only a loop that uses this can be split. Any other would step on every smaller batch."""
    _offer_split(accelerator)
    return real(accelerator, *args, **kwargs)


@guarded
def _offer_split(accelerator: Any) -> None:
    # The script's own options come first, since it may count its place in the epoch by them.
    ADAPTER.offer_split(
        None, accelerator.gradient_accumulation_steps, not accelerator.split_batches, second_choice=True
    )


def _prepare_scheduler(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not ADAPTER.outranked:  # it advances once for each rank, so fewer ranks would change the schedule
        channel.fact("sharded", True)
    return real(*args, **kwargs)


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    # With automatic naming the folder is known only afterwards. Some scripts save on rank 0 alone.
    with ADAPTER.saving(None, every_rank=False) as save:
        save.path = real(*args, **kwargs)
    return save.path


def _load(real: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = real(accelerator, *args, **kwargs)
    if PLAN.late["accumulation"]:  # its count of the old batches would put the new boundaries in the wrong place
        accelerator.step = 0
    return result
