"""Knows the script's optimizers, and so which weights it trains."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ..protocol.messages import OptimizerState
from ..runtime import channel, events
from ..runtime.guard import guarded
from . import weights
from .async_read import capturing


class _State:
    """This refers to the optimizers weakly, so that the script can free them."""

    def __init__(self) -> None:
        self.every: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # a set that keeps its order
        self.lead: Callable[[], Any] = lambda: None  # the first that stepped


_state = _State()


def every() -> list[Any]:
    return list(_state.every)


def lead() -> Any:
    """Return the first optimizer that stepped, or None."""
    return _state.lead()


def trained_weights() -> list[Any]:
    groups = [group for optimizer in every() for group in getattr(optimizer, "param_groups", ())]
    return [weight for group in groups for weight in group["params"]]


def note_made(optimizer: Any) -> None:
    is_first = not _state.every
    _state.every[optimizer] = None
    if is_first and isinstance(rate := optimizer.param_groups[0].get("lr"), float):
        channel.fact("learning_rate", rate)
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        channel.fact("sharded", True)
    events.optimizer_made.emit()


def note_stepped(optimizer: Any) -> None:
    if lead() is None:
        _state.lead = weakref.ref(optimizer)


@guarded
def state_of(optimizer: Any) -> OptimizerState | None:
    """This waits for the GPU."""
    if optimizer is None or capturing():
        return None
    rate = optimizer.param_groups[0].get("lr")
    return OptimizerState(
        lr=None if rate is None else float(rate),
        stateful=any(value is not None for state in optimizer.state.values() for value in state.values()),
        weights=weights.fingerprint([weight for group in optimizer.param_groups for weight in group["params"]]),
    )
