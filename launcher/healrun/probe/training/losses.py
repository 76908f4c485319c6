"""Reads each loss once the GPU has computed it, which also shows how far the GPU has come."""

from __future__ import annotations

import collections
from typing import Any

from ..protocol.counters import Counter
from ..runtime import events
from ..runtime.counters import counters
from . import steps, weights
from .async_read import AsyncRead, capturing


class _State:
    """This holds the losses that are on their way to the host."""

    def __init__(self) -> None:
        self.unread: collections.deque[tuple[int, AsyncRead]] = collections.deque(maxlen=64)  # each with its step
        self.on_gpu = False


_state = _State()


def install() -> None:
    events.loss_queued.subscribe(_read_late)


def arrived() -> list[tuple[int, float]]:
    """Return the step and value of those that have come since the last backward pass. This makes no CUDA call."""
    return [(step, read.value()) for step, read in list(_state.unread) if read.ready()]


def passes_reached() -> int | None:
    """Return how many of the queued backward passes the GPU has begun, or None if no loss was on a GPU."""
    if not _state.on_gpu:
        return None
    return int(counters.counts[Counter.BACKWARDS]) - sum(not read.ready() for _, read in list(_state.unread))


def _read_late(loss: Any) -> None:
    if capturing():
        return
    part = weights.local(loss[0] if isinstance(loss, (list, tuple)) and loss else loss)
    if part is not None and part.numel() == 1 and part.device.type in ("cpu", "cuda"):
        _state.on_gpu = part.is_cuda
        _state.unread.append((steps.position(), AsyncRead(part.reshape(()))))
    while _state.unread and _state.unread[0][1].ready():
        step, read = _state.unread.popleft()
        events.loss_read.emit(step, read.value())
