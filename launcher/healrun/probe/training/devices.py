"""Tells which GPU the rank is on, and holds the plan's choice of GPUs against a script that makes its own."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..runtime import channel, ranks
from ..runtime.hooks import guarded, patch
from ..runtime.plan import OVERRIDES, PLAN
from . import steps

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"  # some releases ignore its newer name, and in others this one wins
_GPUS: dict[str, Any] | None = PLAN.get("gpus")

_assigned = False
_reported: Any = None


def install() -> None:
    patch(type(os.environ), "__setitem__", _set_variable)
    if _VISIBLE in os.environ and os.environ[_VISIBLE] != PLAN.get("visible"):
        os.environ[_VISIBLE] = os.environ[_VISIBLE]  # a shell wrapper has set it
    if OVERRIDES.get("expandable_segments"):
        os.environ[_ALLOCATOR] = os.environ.get(_ALLOCATOR) or os.environ.get("PYTORCH_ALLOC_CONF", "")
    ranks.on_announce.append(_report)
    steps.on_optimizer.append(_report)
    steps.at_first_step.append(_report)


def _set_variable(real: Any, environ: Any, name: Any, value: Any, /) -> None:
    global _assigned
    if name == _VISIBLE and isinstance(value, str):
        _assigned = True
        value = _narrowed(value) or value
    elif name == _ALLOCATOR and isinstance(value, str) and OVERRIDES.get("expandable_segments"):
        kept = [part for part in value.split(",") if part.strip() and "expandable_segments" not in part]
        value = ",".join([*kept, "expandable_segments:True"])
    real(environ, name, value)


def _local_rank() -> int:
    if os.environ.get("LOCAL_WORLD_SIZE") != "1":
        return int(os.environ.get("LOCAL_RANK", 0))
    return ranks.rank() - int(PLAN.get("rank", 0))  # the script may have started ranks of its own


@guarded
def _narrowed(value: str) -> str | None:
    if not _GPUS:
        return None
    everyone, chosen = _GPUS["all"], _GPUS["chosen"]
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
        allowed = [chosen[(int(PLAN["slot"]) or _local_rank()) % len(chosen)]]
    elif _GPUS["by_rank"]:
        allowed = [uuid for uuid in chosen if uuid in wanted]
    else:
        allowed = [uuid for uuid in wanted if uuid in chosen]
    needed = min(len(wanted), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    allowed += [uuid for uuid in reversed(chosen) if uuid not in allowed][: max(0, needed - len(allowed))]
    return ",".join(_GPUS["names"][uuid] for uuid in allowed)


@guarded
def _report() -> None:
    global _reported
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    up = bool(cuda and cuda.is_initialized())  # we must never be the ones to initialise it
    device: dict[str, Any] = {"visible": os.environ.get(_VISIBLE), "assigned": _assigned, "cuda": up}
    if cuda and up:
        on_gpu = [weight.device.index for weight in steps.trained_weights()[:1] if weight.is_cuda]
        index = on_gpu[0] if on_gpu else cuda.current_device()
        device.update(index=index, uuid=getattr(cuda.get_device_properties(index), "uuid", None))
    else:
        device.update(index=_local_rank(), uuid=None)
    if str(device) != _reported:
        _reported = str(device)
        channel.send("device", **device)
