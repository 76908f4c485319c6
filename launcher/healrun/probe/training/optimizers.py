"""Knows the script's optimizers and schedulers, and so which weights it trains."""

from __future__ import annotations

import itertools
import re
import weakref
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..runtime import channel, events, frames
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch

_MOST_LOOKED_AT = 1000  # a script may make an optimizer for each sample
_NAMES_A_RUN = re.compile(r"(fold|trial|stage|phase|round|run|seed|split|task)(_(i|id|idx|index|num))?")
_NEEDS_NO_COUNT = ("ExponentialLR",)  # its next rate follows from the optimizer's own


class Origin(NamedTuple):
    """This says where the script made an optimizer, which tells one run from another."""

    labels: dict[str, str]
    in_loop: bool


class _State:
    """This refers to the optimizers and schedulers weakly, so that the script can free them."""

    def __init__(self) -> None:
        self.every: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()  # in the order of making
        self.numbers = itertools.count()
        self.schedulers: weakref.WeakSet[Any] = weakref.WeakSet()


_state = _State()


def install() -> None:
    on_import("torch.optim.lr_scheduler", _patch_schedulers)


def every() -> list[Any]:
    return list(_state.every)


def origin_of(optimizer: Any) -> Origin:
    return _state.every.get(optimizer) or Origin({}, False)


def weights_of(optimizers: list[Any]) -> list[Any]:
    groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    return [weight for group in groups for weight in group["params"]]


def trained_weights() -> list[Any]:
    return weights_of(every())


def state_in(optimizer: Any) -> list[Any]:
    """Return the momentum or the like of the last weight that has any."""
    state = getattr(optimizer, "state", {})
    for weight in reversed(weights_of([optimizer])):
        entry = state.get(weight)
        if isinstance(entry, dict) and (values := [value for value in entry.values() if value is not None]):
            return values
    return []


def schedule_of(optimizers: list[Any]) -> int | None:
    """Return how often their schedulers have stepped in all, or None if they have none."""
    counts = [count for count in map(_schedule_of, optimizers) if count is not None]
    return sum(counts) if counts else None


def _schedule_of(optimizer: Any) -> int | None:
    own = [each for each in _state.schedulers if getattr(each, "optimizer", None) is optimizer]
    counts = [getattr(each, "last_epoch", None) for each in own if type(each).__name__ not in _NEEDS_NO_COUNT]
    return max((count for count in counts if type(count) is int), default=None)


def note_made(optimizer: Any) -> None:
    is_first = not _state.every
    _state.every[optimizer] = _origin() or Origin({}, False)
    channel.fact("trains", True)
    if is_first and isinstance(rate := optimizer.param_groups[0].get("lr"), float):
        channel.fact("learning_rate", rate)
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        channel.fact("sharded", True)
    events.optimizer_made.emit()


@guarded
def _origin() -> Origin:
    number = next(_state.numbers)
    if number > _MOST_LOOKED_AT:
        return Origin({"optimizer": str(number)}, in_loop=True)
    running = frames.running()
    counted = frames.loop_variables(running)
    found = frames.variables(running, lambda name: name in counted or _NAMES_A_RUN.fullmatch(name))
    labels = {name: _digest(value) for name, value in found.items() if _is_plain(value) and "." not in name}
    labels.update(site=frames.site(running), optimizer=str(number))
    return Origin(labels, frames.loops_around(running) > 0)


def _is_plain(value: Any) -> bool:
    """Tell whether it reads the same in every process."""
    items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value]
    return len(items) < 100 and all(type(item) in (int, float, str, bool, type(None)) for item in items)


def _digest(value: Any) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def _patch_schedulers(module: Any) -> None:
    for kind in getattr(module, "LRScheduler", module._LRScheduler), module.ReduceLROnPlateau:
        patch(kind, "__init__", _make_scheduler)


def _make_scheduler(real: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    real(scheduler, *args, **kwargs)
    if isinstance(scheduler, Hashable):
        _state.schedulers.add(scheduler)
