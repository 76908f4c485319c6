"""Reads each loss once the GPU has computed it, which also shows how far the GPU has come."""

from __future__ import annotations

import collections
import struct
from typing import Any

from ..protocol.counters import Counter
from ..runtime import compiler, events
from ..runtime.counters import counters
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from . import steps, weights
from .async_read import AsyncRead, capturing

_DOUBLE = struct.Struct("d")
_BITS = struct.Struct("q")


class _State:
    """This holds the losses that are on their way to the host."""

    def __init__(self) -> None:
        self.unread: collections.deque[tuple[int, AsyncRead]] = collections.deque(maxlen=64)  # each with its step
        self.on_gpu = False
        self.scaled: tuple[int, Any] | None = None  # the id of a GradScaler's product, and the loss that went into it


_state = _State()


def install() -> None:
    events.loss_queued.subscribe(_read_late)
    events.loss_read.subscribe(_share)
    compiler.pass_over(_scale)
    for name in "torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler":  # the first from torch 2.3 on
        on_import(name, lambda module: patch(module.GradScaler, "scale", _scale))


def arrived() -> list[tuple[int, float]]:
    """Return the step and value of those that have come since the last backward pass. This makes no CUDA call."""
    return [(step, read.value()) for step, read in list(_state.unread) if read.ready()]


def passes_reached() -> int | None:
    """Return how many of the queued backward passes the GPU has begun, or None if no loss was on a GPU."""
    if not _state.on_gpu:
        return None
    return int(counters.counts[Counter.BACKWARDS]) - sum(not read.ready() for _, read in list(_state.unread))


def _scale(real: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The scale changes by powers of two, which must not pass for a change in the loss."""
    scaled = real(scaler, *args, **kwargs)
    if args and not compiler.compiling():
        _note_scaled(args[0], scaled)
    return scaled


@guarded
def _note_scaled(loss: Any, scaled: Any) -> None:
    _state.scaled = (id(scaled), loss.detach()) if getattr(loss, "ndim", None) == 0 else None


def _share(step: int, loss: float) -> None:
    """A loss of zero goes as -0.0, since no bits at all mean no loss."""
    counters.counts[Counter.LOSS] = _BITS.unpack(_DOUBLE.pack(loss or -0.0))[0]


def _read_late(loss: Any) -> None:
    scaled = _state.scaled
    _state.scaled = None
    if capturing():
        return
    part = weights.local(scaled[1] if scaled and scaled[0] == id(loss) else loss)
    if part is not None and part.numel() == 1 and (part.is_cuda or part.device.type == "cpu"):
        _state.on_gpu = part.is_cuda
        _state.unread.append((steps.position(), AsyncRead(part.reshape(()) if part.ndim else part)))
    while _state.unread and _state.unread[0][1].ready():
        step, read = _state.unread.popleft()
        events.loss_read.emit(step, read.value())
