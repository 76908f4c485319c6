"""Tells the script's runs apart. A run is one model in training: its weights, and the optimizers that step them."""

from __future__ import annotations

import weakref
from typing import Any

from ..runtime import frames
from ..runtime.guard import guarded
from . import generators, optimizers, place, tensor_refs


class Run:
    """This is one run, such as a fold or a trial. It refers to the script's objects weakly."""

    def __init__(self, number: int, first: Any) -> None:
        self.number = number
        self.origin = optimizers.origin_of(first)
        self.lead = weakref.ref(first)
        self.steps = 0
        self.takes_turns = False  # with optimizers that come and go, as in meta-learning
        self.epoch = _epoch()  # at which its lead began
        self._weights = [tensor_refs.to(weight) for weight in optimizers.weights_of([first])]

    def is_trained_by(self, optimizer: Any) -> bool:
        """Tell whether the optimizer has any of the weights that the run began with."""
        ours = {id(weight()) for weight in self._weights}
        return any(id(weight) in ours for weight in optimizers.weights_of([optimizer]))


class _State:
    """This holds the run that stepped last, and the run of each optimizer."""

    def __init__(self) -> None:
        self.current: Run | None = None
        self.count = 0
        self.of_optimizer: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()


_state = _State()


def current() -> Run | None:
    return _state.current


def current_optimizers() -> list[Any]:
    """Before the first step, all that there are."""
    return [each for each in optimizers.every() if _state.of_optimizer.get(each) is _state.current]


def current_weights() -> list[Any]:
    return optimizers.weights_of(current_optimizers())


def likely_next() -> Any:
    """Return the optimizer that a compiled update, in which no hook runs, is taken to be of."""
    new = [each for each in optimizers.every() if each not in _state.of_optimizer]
    return next(reversed(new), None) or (_state.current and _state.current.lead())


def is_one_of_several() -> bool:
    run = _state.current
    return run is not None and not run.takes_turns and (run.number > 0 or run.origin.in_loop)


def enter(optimizer: Any) -> Run:
    """This optimizer is about to step. Return its run."""
    run = _state.of_optimizer.get(optimizer)
    current = _state.current
    if run and run is current:
        return run
    if run:
        run.takes_turns = True
        _state.of_optimizer.update(dict.fromkeys(current_optimizers(), run))
    elif current and (current.takes_turns or _takes_over(current, optimizer)):
        run = current
    else:
        run = Run(_state.count, optimizer)
        _state.count += 1
        guarded(generators.begin_run)()
        # Those that are there already for other weights will take turns with it, as a GAN's do.
        others = [each for each in optimizers.every() if each not in _state.of_optimizer]
        _state.of_optimizer.update({each: run for each in others if not run.is_trained_by(each)})
    _state.of_optimizer[optimizer] = run
    _state.current = run
    return run


def _takes_over(run: Run, optimizer: Any) -> bool:
    """A new optimizer for the same weights goes on with the run, if the epochs go on too."""
    epoch = _epoch()
    if epoch is None or run.epoch is None or epoch <= run.epoch or not run.is_trained_by(optimizer):
        return False
    if replaced := run.lead():
        _state.of_optimizer[replaced] = Run(run.number, replaced)
    run.lead = weakref.ref(optimizer)
    run.epoch = epoch
    return True


@guarded
def _epoch() -> int | None:
    return place.now(frames.running()).epoch
