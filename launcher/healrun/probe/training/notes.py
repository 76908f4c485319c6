"""Takes notes of the training's state, by which the supervisor judges a resume. Taking one waits for the GPU."""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import Any, NamedTuple

from ..protocol.note import Note, Place
from ..runtime import frames
from ..runtime.guard import protective
from . import after_save, generators, optimizers, outputs, place, runs, tables, weights
from .async_read import capturing

_MOST_SAMPLES = 32
_MOST_SCORES = 16


class _Beginning(NamedTuple):
    """This is how a step began. Its update may come some batches later, as when a GradScaler skips one."""

    loss: Any
    place: Place
    random: dict[str, int]


class _State:
    """This holds what a note needs from earlier moments."""

    def __init__(self) -> None:
        self.awaits_backward = True  # the first of the process, or the first after a save
        self.beginning: _Beginning | None = None
        self.loaded: set[float] = set()  # samples of all the weights in the files that were loaded


_state = _State()


def install() -> None:
    optimizers.install()
    generators.install()
    outputs.install()
    after_save.install()


def note_save() -> None:
    _state.awaits_backward = True
    after_save.end()


@protective
def note_backward(loss: Any) -> None:
    place.note_backward()
    after_save.end()
    if not _state.awaits_backward or capturing():
        return
    _state.awaits_backward = False
    part = weights.local(loss)
    value = part.clone() if part is not None and part.numel() == 1 else None
    _state.beginning = _Beginning(value, place.now(frames.running()), generators.checksums())


def note_update() -> None:
    _state.awaits_backward = False
    _state.beginning = None
    after_save.end()


def note_loaded(samples: set[float]) -> None:
    _state.loaded |= samples


@protective
def at_save() -> Note | None:
    run = runs.current()
    return _take(run, None) if run else _of_the_script(frames.running())


@protective
def before_update(optimizer: Any) -> Note | None:
    if optimizer is None:
        return _of_the_script(frames.running())
    note = _take(runs.enter(optimizer), _state.beginning)
    if not (note and _state.loaded):
        return note
    return note._replace(in_file=tuple(sample in _state.loaded for sample in note.samples))


def _take(run: runs.Run, beginning: _Beginning | None) -> Note | None:
    running = frames.running()
    members = runs.current_optimizers()
    lead = next(iter(members), None)  # not the first that stepped, which may be another after a resume
    if capturing() or lead is None:
        return _of_the_script(running)
    rate = lead.param_groups[0].get("lr")
    trained = optimizers.weights_of(members)
    states = list(map(optimizers.state_in, members))
    checksums = generators.checksums()
    loss, where, random = beginning or _Beginning(None, place.now(running), checksums)
    return _of_the_script(running)._replace(
        lr=None if rate is None else float(rate),
        stateful=bool(states[0]),
        weights=weights.fingerprint(optimizers.weights_of([lead])),
        run=run.number,
        begins_run=not run.steps,
        labels=run.origin.labels,
        samples=tuple(map(weights.sample, _spread(trained))),
        with_state=sum(map(bool, states)),
        moments=math.fsum(weights.sample(value) for each in states for value in each),
        schedule=optimizers.schedule_of(members),
        random=random,
        drawn=generators.drawn(checksums),
        place=place.with_true_counters(where, run.number, run.steps),
        loss=float(loss) if loss is not None and math.isfinite(loss) else None,
        best=_best_scores(running),
    )


def _of_the_script(running: list[FrameType]) -> Note:
    return Note(
        site=frames.site(running),
        ends_loops=frames.end_their_loops(running),
        loops=frames.loops_around(running),
        lengths=tables.lengths(),
        first_lengths=tables.first_lengths(),
    )


def _spread(tensors: list[Any]) -> list[Any]:
    if len(tensors) <= _MOST_SAMPLES:
        return tensors
    return [tensors[number * (len(tensors) - 1) // (_MOST_SAMPLES - 1)] for number in range(_MOST_SAMPLES)]


def _best_scores(running: list[FrameType]) -> dict[str, str]:
    """They are given as text, since JSON has no infinity."""
    scores = {}
    for name, value in frames.variables(running, lambda name: "best" in name.lower().split("_")).items():
        if isinstance(value, sys.modules["torch"].Tensor) and value.numel() == 1:
            value = weights.sample(value)
        if isinstance(value, float):
            scores[name] = f"{value:.6g}"
        elif value is None or (type(value) is int and value in (-1, 0)):  # as it is before the first score
            scores[name] = str(value)
    return dict(list(scores.items())[:_MOST_SCORES])
