"""Counts steps, and describes the few that show whether a resume was faithful.

A step is the first optimizer update after a backward pass. So an optimizer that wraps another, or two that
share a loss, count once. No hook runs in a compiled update, so that is counted at the probe's next chance. One that
is captured in a CUDA graph is counted at each replay.

Saves are told apart by their step, so the hooks that count are protective ones.
"""

from __future__ import annotations

import _thread
import atexit
import os
import time
import weakref
from typing import Any

from ..protocol.counters import Counter
from ..protocol.messages import Step
from ..protocol.note import Note
from ..runtime import channel, compiler, events, ranks
from ..runtime.compiler import compiling
from ..runtime.counters import counters
from ..runtime.guard import protective
from ..runtime.hooks import on_import, patch
from ..runtime.plan import PLAN
from . import notes, optimizers, runs, tables
from .async_read import capturing

# The first update after a resume has the checkpoint's learning rate; a scheduler that was reset shows in the second.
_STEPS_DESCRIBED = 2
_STEPS_TO_SEE_ACCUMULATION = 8
_SECONDS_TO_AWAIT_VERDICT = 60


class _State:
    """This holds what is needed to tell one step from the next."""

    def __init__(self) -> None:
        self.backwards_a_step: list[int] = []  # of the first few steps, the latest first
        self.backwards_at_last_step = 0
        self.backwards_at_rescale = 0  # a GradScaler's update also ends a step that it has skipped
        self.took_gradients = False  # with torch.autograd.grad, since the last step
        self.training_thread = 0
        self.backward_thread = (0, 0)  # the process and thread that last took gradients
        self.describe_until = _STEPS_DESCRIBED
        self.compiled_update = False  # one has run that is yet to be counted
        self.counts_late = False  # updates are compiled, and so counted after they have changed the weights
        self.before_update: Note | None = None  # in case the coming update is a compiled one
        self.captured: Any = None  # the first optimizer that has stepped in the capture under way
        self.graphs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # and the optimizer of each


_state = _State()


def install() -> None:
    notes.install()
    compiler.pass_over(_backward, _grad, _pre_hook, _rescale, count_compiled_update)
    on_import("torch.autograd", lambda autograd: patch(autograd, "backward", _backward))
    on_import("torch.autograd", lambda autograd: patch(autograd, "grad", _grad))
    on_import("torch.optim.optimizer", _patch_optimizers)
    for name in "torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler":  # the first from torch 2.3 on
        on_import(name, lambda module: patch(module.GradScaler, "update", _rescale))
    on_import("torch.cuda.graphs", _patch_cuda_graphs)
    atexit.register(count_compiled_update)


def position() -> int:
    """Return the steps made by this process. A script that uses no torch optimizer has its backward passes counted."""
    return _steps_made() or int(counters.counts[Counter.BACKWARDS])


def trained() -> bool:
    return bool(_steps_made())


def counts_late() -> bool:
    """Tell whether a step's events come after its update, as they do when that is compiled."""
    return _state.counts_late


def in_training_thread() -> bool:
    return _thread.get_ident() == _state.training_thread


def describe_next_steps() -> None:
    _state.describe_until = counters.counts[Counter.STEPS] + _STEPS_DESCRIBED
    notes.note_save()


def count_compiled_update() -> None:
    if _state.compiled_update:
        _count_compiled_update()


@protective
def _count_compiled_update() -> None:
    """A thread or a forked child that saves may ask for the step, but must not be taken for the one that trains."""
    if _state.backward_thread == _this_thread() and not capturing():
        before = _state.before_update or Note()
        _state.compiled_update = False
        _state.counts_late = True
        _state.before_update = None
        _count_step(runs.likely_next(), before=before)


def _steps_made() -> int:
    count_compiled_update()
    steps = int(counters.counts[Counter.STEPS])
    uncounted = _state.compiled_update and counters.counts[Counter.BACKWARDS] != _state.backwards_at_last_step
    return steps + 1 if uncounted else steps


def _this_thread() -> tuple[int, int]:
    return os.getpid(), _thread.get_ident()


def _backward(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if compiling() or counters.counts[Counter.IN_BACKWARD]:  # activation checkpointing runs one inside another
        return real(*args, **kwargs)
    count_backward(args[0] if args else kwargs.get("tensors"))
    counters.counts[Counter.IN_BACKWARD] = 1
    try:
        return real(*args, **kwargs)
    finally:
        counters.counts[Counter.IN_BACKWARD] = 0


def _grad(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Some scripts train with this alone. For most it is a part of the loss, and no pass of its own."""
    if not compiling():
        _state.took_gradients = True
        _state.backward_thread = _this_thread()
    return real(*args, **kwargs)


@protective
def count_backward(loss: Any) -> None:
    if ranks.in_loader_worker():
        return
    if not counters.shared:
        ranks.announce()
    _state.backward_thread = _this_thread()
    count_compiled_update()
    counts = counters.counts
    loss = loss[0] if isinstance(loss, (list, tuple)) and loss else loss
    notes.note_backward(loss)
    may_be_compiled = _state.counts_late or (not counts[Counter.STEPS] and compiler.is_in_use())
    is_described = counts[Counter.STEPS] < _state.describe_until
    if may_be_compiled and is_described and counts[Counter.BACKWARDS] == _state.backwards_at_last_step:
        _state.before_update = notes.before_update(runs.likely_next())
    events.before_backward.emit()
    if counts[Counter.BACKWARDS] == 1 and not optimizers.every():
        _describe(1)  # a script that updates its weights by hand has made its first step by now
    events.loss_queued.emit(loss)
    counts[Counter.BACKWARDS] += 1


def _patch_optimizers(module: Any) -> None:
    def init(real: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        _adopt(optimizer, hooked)

    hooked = hasattr(module, "register_optimizer_step_pre_hook")  # torch 2.0 onward
    if hooked:
        module.register_optimizer_step_pre_hook(_pre_hook)
    patch(module.Optimizer, "__init__", init)


@protective
def _adopt(optimizer: Any, hooked: bool) -> None:
    if not hooked and not hasattr(type(optimizer).step, "_healrun"):
        patch(type(optimizer), "step", _step)
        type(optimizer).step._healrun = True
    optimizers.note_made(optimizer)


def _pre_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
    if compiling():
        _state.compiled_update = True  # torch.compile repeats this at each call, with no break in the graph
    else:
        _count_update(optimizer, args[1] if len(args) > 1 else kwargs.get("closure"))


def _step(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _pre_hook(args[0], args, kwargs)
    return real(*args, **kwargs)


def _rescale(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not compiling():
        _state.backwards_at_rescale = counters.counts[Counter.BACKWARDS]
    return real(*args, **kwargs)


def _patch_cuda_graphs(module: Any) -> None:
    patch(module.CUDAGraph, "capture_end", _capture_end)
    patch(module.CUDAGraph, "replay", _replay)


def _capture_end(real: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _state.captured is not None:
        _state.graphs[graph] = _state.captured
        _state.captured = None
    return real(graph, *args, **kwargs)


def _replay(real: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    if graph in _state.graphs:
        if counters.counts[Counter.BACKWARDS] == _state.backwards_at_last_step:  # the graph holds that pass too
            counters.counts[Counter.BACKWARDS] += 1
        _count_update(_state.graphs[graph], None)
    return real(graph, *args, **kwargs)


@protective
def _count_update(optimizer: Any, closure: Any) -> None:
    count_compiled_update()
    if not capturing():
        _count_step(optimizer, closure)
    elif _state.captured is None:
        _state.captured = optimizer


def _count_step(optimizer: Any, closure: Any = None, before: Note | None = None) -> None:
    """`before` is the note from before the update, if that has been made already."""
    backwards = counters.counts[Counter.BACKWARDS]
    if closure:
        backwards += 1  # its backward pass is yet to come
    if backwards == _state.backwards_at_last_step and not _state.took_gradients:
        return
    # A compiled update is counted late, and so after the scaler's update that follows it.
    skipped_until = _state.backwards_at_rescale if _state.backwards_at_rescale < backwards else 0
    _note_accumulation(max(1, backwards - max(_state.backwards_at_last_step, skipped_until)))
    _state.backwards_at_last_step = backwards
    _state.took_gradients = False
    _state.training_thread = _thread.get_ident()
    if not counters.shared:
        ranks.announce()
    run = None if optimizer is None else runs.enter(optimizer)
    number = counters.counts[Counter.STEPS] + 1
    _describe(number, optimizer, before)
    if run:
        if run.number and not run.steps:
            events.later_run.emit()
        run.steps += 1
    events.before_step.emit(number)
    counters.counts[Counter.BATCHES_AT_STEP] = counters.counts[Counter.BATCHES]
    counters.counts[Counter.STEPS] = number


def _note_accumulation(backwards: int) -> None:
    seen = _state.backwards_a_step
    if len(seen) < _STEPS_TO_SEE_ACCUMULATION:
        seen.insert(0, backwards)
        channel.fact("accumulation", max(seen, key=seen.count))


def _describe(number: int, optimizer: Any = None, before: Note | None = None) -> None:
    if number == 1:
        events.first_step.emit()
    if number <= _state.describe_until:
        awaited = number == 1 and (PLAN.late["is_restart"] or PLAN.late["scout"])
        note = before or notes.before_update(optimizer) or Note()
        notes.note_update()
        channel.send(Step(time.monotonic(), number, awaited, note))
        if awaited:  # an attempt that is not to train ends here, before it can overwrite anything
            channel.await_reply(_SECONDS_TO_AWAIT_VERDICT)
            tables.note_cut()
