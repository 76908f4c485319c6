"""Knows how far the training has come through its data, from its loader and the script's own counters."""

from __future__ import annotations

import re
import sys
import weakref
from types import FrameType
from typing import Any, Callable

from ..protocol.note import Place
from ..runtime import frames
from . import lengths

_EPOCH = re.compile(r"(cur_|current_|i_)?(epoch|ep)(_(i|id|idx|index))?")
_STEP = re.compile(
    r"((cur|current|global|train)_)?(step|it|itr|iter|iteration|update)(_(num|idx|count))?|num_updates|completed_steps"
    r"|(i_)?episode"
)
_MOST_STEPS_A_COUNT = 16  # as with a GAN's critic


class _Batch:
    """This says which batch of a pass a loader has given. The sampler holds the data, so it is held weakly."""

    def __init__(self, number: int | None = None, sampler: Callable[[], Any] = lambda: None) -> None:
        self.number = number
        self.sampler = sampler
        self.is_last = False  # the pass was ended after it, although the sampler had more


class _State:
    """This holds the latest batch that may be for training, and the latest that was trained on."""

    def __init__(self) -> None:
        self.given = _Batch()
        self.trained_on = _Batch()
        self.last: tuple[int, int, Place] = (0, 0, Place())  # the run, its steps and its place, at the last note
        self.false_counters: set[str] = set()


_state = _State()


def note_batch(iterator: Any) -> None:
    sampler = getattr(iterator, "_index_sampler", None)
    if sys.modules["torch"].is_grad_enabled() and hasattr(sampler, "__weakref__"):
        _state.given = _Batch(getattr(iterator, "_num_yielded", None), weakref.ref(sampler))


def note_cut_short() -> None:
    """The latest batch is not given to the script, and the pass ends with the one before."""
    last = _Batch((_state.given.number or 1) - 1, _state.given.sampler)
    last.is_last = True
    if _state.trained_on.number == last.number:
        _state.trained_on = last
    _state.given = last


def note_backward() -> None:
    _state.trained_on = _state.given


def now(running: list[FrameType]) -> Place:
    sampler = _state.trained_on.sampler()
    epoch = next(iter(_numbers(running, _EPOCH).values()), None)
    if epoch is None:
        epoch = getattr(getattr(sampler, "sampler", sampler), "epoch", None)
    return Place(
        epoch=epoch if type(epoch) is int else None,
        batch=_state.trained_on.number if sampler is not None else None,
        batches=_state.trained_on.number if _state.trained_on.is_last else lengths.of_sampler(sampler),
        counters=_numbers(running, _STEP),
    )


def with_true_counters(place: Place, run: int, steps: int) -> Place:
    """Leave out the variables that have not kept rising with the steps, such as the length of an episode."""
    last_run, last_steps, last = _state.last
    _state.last = run, steps, place
    if (last_run, last.epoch) == (run, place.epoch):
        least_rise = (steps - last_steps) // _MOST_STEPS_A_COUNT
        rises = {name: count - last.counters[name] for name, count in place.counters.items() if name in last.counters}
        _state.false_counters.update(name for name, rise in rises.items() if rise < least_rise)
    return place._replace(counters={name: n for name, n in place.counters.items() if name not in _state.false_counters})


def _numbers(running: list[FrameType], names: re.Pattern[str]) -> dict[str, int]:
    """Plain variables come first. Other objects than `self` are mostly settings, where `epoch` is a total."""
    found = frames.variables(running, names.fullmatch)
    own = [name for name in found if "." not in name] + [name for name in found if name.startswith("self.")]
    return {name: found[name] for name in own if type(found[name]) is int and abs(found[name]) < 1 << 62}
