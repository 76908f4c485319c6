"""Tells which GPU the rank is on, and holds the plan's choice of GPUs against a script that makes its own."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..protocol.messages import Device
from ..runtime import channel, events, ranks
from ..runtime.guard import guarded
from ..runtime.hooks import patch
from ..runtime.plan import PLAN
from . import optimizers

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"  # some releases ignore its newer name, and in others this one wins
_GPUS = PLAN.at_import["gpus"]


class _State:
    """This holds what the supervisor has been told about the rank's GPU."""

    def __init__(self) -> None:
        self.assigned = False  # the script or its wrapper has set CUDA_VISIBLE_DEVICES itself
        self.reported: Device | None = None


_state = _State()


def install() -> None:
    patch(type(os.environ), "__setitem__", _set_variable)
    if _VISIBLE in os.environ and os.environ[_VISIBLE] != PLAN.at_import["visible"]:
        os.environ[_VISIBLE] = os.environ[_VISIBLE]  # a shell wrapper has set it
    if PLAN.at_import["expandable_segments"]:
        os.environ[_ALLOCATOR] = os.environ.get(_ALLOCATOR) or os.environ.get("PYTORCH_ALLOC_CONF", "")
    events.became_rank.subscribe(_report)
    events.optimizer_made.subscribe(_report)
    events.first_step.subscribe(_report)


def _set_variable(real: Any, environ: Any, name: Any, value: Any, /) -> None:
    if name == _VISIBLE and isinstance(value, str):
        _state.assigned = True
        value = _narrowed(value) or value
    elif name == _ALLOCATOR and isinstance(value, str) and PLAN.at_import["expandable_segments"]:
        kept = [part for part in value.split(",") if part.strip() and "expandable_segments" not in part]
        value = ",".join([*kept, "expandable_segments:True"])
    real(environ, name, value)


def _local_rank() -> int:
    if os.environ.get("LOCAL_WORLD_SIZE") != "1":
        return int(os.environ.get("LOCAL_RANK", 0))
    return ranks.rank() - PLAN.at_import["rank"]  # the script may have started ranks of its own


@guarded
def _narrowed(value: str) -> str | None:
    if not _GPUS:
        return None
    everyone = _GPUS["all"]
    chosen = _GPUS["chosen"]
    entries = [entry.strip() for entry in value.split(",")]
    wanted = [
        uuid
        for entry in entries
        for number, uuid in enumerate(everyone)
        if entry == str(number) or (entry.startswith("GPU-") and uuid.startswith(entry))
    ]
    if not wanted:
        return None  # it hides them all
    if len(wanted) == 1 and _GPUS["by_rank"]:
        allowed = [chosen[(PLAN.at_import["slot"] or _local_rank()) % len(chosen)]]
    elif _GPUS["by_rank"]:
        allowed = [uuid for uuid in chosen if uuid in wanted]
    else:
        allowed = [uuid for uuid in wanted if uuid in chosen]
    needed = min(len(wanted), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    allowed += [uuid for uuid in reversed(chosen) if uuid not in allowed][: max(0, needed - len(allowed))]
    return ",".join(_GPUS["names"][uuid] for uuid in allowed)


def _report() -> None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    up = bool(cuda and cuda.is_initialized())  # we must never be the ones to initialise it
    ordinal = _local_rank()
    uuid = None
    if cuda and up:
        on_gpu = [weight.device.index for weight in optimizers.trained_weights()[:1] if weight.is_cuda]
        ordinal = on_gpu[0] if on_gpu else cuda.current_device()
        uuid = getattr(cuda.get_device_properties(ordinal), "uuid", None)
    device = Device(os.environ.get(_VISIBLE), _state.assigned, up, ordinal, None if uuid is None else str(uuid))
    if device != _state.reported:
        _state.reported = device
        channel.send(device)
