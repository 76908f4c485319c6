"""Counts steps, and describes the few that show whether a resume was faithful.

A step is the first optimizer update after a backward pass. So an optimizer that wraps another, or two that
share a loss, count once.
"""

from __future__ import annotations

import _thread
import sys
import weakref
from typing import Any, Callable

from ..runtime import channel, counters, hooks, ranks
from ..runtime.hooks import guarded, on_import, patch
from ..runtime.plan import OVERRIDES, PLAN
from . import weights
from .async_read import capturing

# The first update after a resume has the checkpoint's learning rate; a scheduler that was reset shows in the second.
_STEPS_DESCRIBED = 2
_STEPS_TO_SEE_ACCUMULATION = 8
_SECONDS_TO_AWAIT_VERDICT = 60

# Other hooks add functions to these lists.
at_first_step: list[Callable[[], None]] = []
before_backward: list[Callable[[], None]] = []
before_step: list[Callable[[int], None]] = []
on_loss: list[Callable[[Any], None]] = []
on_optimizer: list[Callable[[], None]] = []
optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # a set that keeps its order
_backwards_a_step: list[int] = []
_lead: Callable[[], Any] = lambda: None  # noqa: E731 - a weak reference to the first optimizer that stepped
_backwards_at_last_step = 0
_took_gradients = False
_training_thread = 0
_describe_until = _STEPS_DESCRIBED


def install() -> None:
    on_import("torch.autograd", lambda autograd: patch(autograd, "backward", _backward))
    on_import("torch.autograd", lambda autograd: patch(autograd, "grad", _grad))
    on_import("torch.optim.optimizer", _patch_optimizers)
    on_import("torch.compiler", _learn_to_tell_tracing)
    on_import("torch._dynamo.trace_rules", _keep_out_of_graphs)


def position() -> int:
    """Steps made by this process. A script that uses no torch optimizer has its backward passes counted."""
    return int(counters.counts[counters.STEPS] or counters.counts[counters.BACKWARDS])


def trained() -> bool:
    return bool(counters.counts[counters.STEPS])


def in_training_thread() -> bool:
    return _thread.get_ident() == _training_thread


def trained_weights() -> list[Any]:
    groups = [group for optimizer in list(optimizers) for group in getattr(optimizer, "param_groups", ())]
    return [weight for group in groups for weight in group["params"]]


def describe_next_steps() -> None:
    global _describe_until
    _describe_until = counters.counts[counters.STEPS] + _STEPS_DESCRIBED


def compiling() -> bool:
    """Whether torch.compile is tracing the caller. A hook's side effects would then break its graph."""
    return bool(_is_compiling())


def _is_compiling() -> bool:  # replaced by torch's own, where it has one
    return False


def _learn_to_tell_tracing(compiler: Any) -> None:
    global _is_compiling
    _is_compiling = getattr(compiler, "is_dynamo_compiling", _is_compiling)


def _keep_out_of_graphs(_: Any) -> None:
    """Between two graphs, torch.compile tries to compile every function that is called. Ours must run as they are."""
    eval_frame = sys.modules["torch"]._C._dynamo.eval_frame
    if not hasattr(eval_frame, "_FrameExecStrategy"):  # before torch 2.7
        return
    never = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    only_itself = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    for code in hooks.GUARD_CODE, hooks.AUDIT_CODE, compiling.__code__:
        eval_frame.set_code_exec_strategy(code, never)
    for code in hooks.PATCH_CODE, _backward.__code__, _grad.__code__, _pre_hook.__code__:
        eval_frame.set_code_exec_strategy(code, only_itself)


@guarded
def optimizer_state() -> dict[str, Any]:
    """The learning rate, whether there is momentum or the like, and a fingerprint of the weights."""
    optimizer = _lead()
    if optimizer is None or capturing():
        return {}
    rate = optimizer.param_groups[0].get("lr")
    return {
        "lr": None if rate is None else float(rate),
        "stateful": any(value is not None for state in optimizer.state.values() for value in state.values()),
        "weights": weights.fingerprint([weight for group in optimizer.param_groups for weight in group["params"]]),
    }


def _backward(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if compiling() or counters.counts[counters.IN_BACKWARD]:  # activation checkpointing runs one inside another
        return real(*args, **kwargs)
    _count_backward(args[0] if args else kwargs.get("tensors"))
    counters.counts[counters.IN_BACKWARD] = 1
    try:
        return real(*args, **kwargs)
    finally:
        counters.counts[counters.IN_BACKWARD] = 0


def _grad(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Some scripts train with this alone. For most it is a part of the loss, and no pass of its own."""
    global _took_gradients
    if not compiling():
        _took_gradients = True
    return real(*args, **kwargs)


@guarded
def _count_backward(loss: Any) -> None:
    if ranks.in_loader_worker():
        return
    if not counters.shared:
        ranks.announce()
    for hook in before_backward:
        hook()
    if counters.counts[counters.BACKWARDS] == 1 and not optimizers:
        _describe(1)  # a script that updates its weights by hand has made its first step by now
    for watch in on_loss:
        watch(loss)
    counters.counts[counters.BACKWARDS] += 1


def _patch_optimizers(module: Any) -> None:
    def init(real: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        _adopt(optimizer, hooked)

    hooked = hasattr(module, "register_optimizer_step_pre_hook")  # torch 2.0 onward
    if hooked:
        module.register_optimizer_step_pre_hook(_pre_hook)
    patch(module.Optimizer, "__init__", init)


@guarded
def _adopt(optimizer: Any, hooked: bool) -> None:
    if not optimizers and isinstance(rate := optimizer.param_groups[0].get("lr"), float):
        channel.fact("learning_rate", rate)
    optimizers[optimizer] = None
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        channel.fact("sharded", True)
    for hook in on_optimizer:
        hook()
    if not hooked and not hasattr(type(optimizer).step, "_healrun"):
        patch(type(optimizer), "step", _step)
        type(optimizer).step._healrun = True


def _pre_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not compiling():
        _count_step(optimizer, args[1] if len(args) > 1 else kwargs.get("closure"))


def _step(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _pre_hook(args[0], args, kwargs)
    return real(*args, **kwargs)


@guarded
def _count_step(optimizer: Any, closure: Any) -> None:
    global _backwards_at_last_step, _lead, _took_gradients, _training_thread
    backwards = counters.counts[counters.BACKWARDS] + bool(closure)  # a closure's backward pass is yet to come
    if backwards == _backwards_at_last_step and not _took_gradients:
        return
    _took_gradients, _training_thread = False, _thread.get_ident()
    if len(_backwards_a_step) < _STEPS_TO_SEE_ACCUMULATION:
        _backwards_a_step.insert(0, max(1, backwards - _backwards_at_last_step))
        channel.fact("accumulation", max(_backwards_a_step, key=_backwards_a_step.count))
    _backwards_at_last_step = backwards
    if not counters.shared:
        ranks.announce()
    if _lead() is None:
        _lead = weakref.ref(optimizer)
    number = counters.counts[counters.STEPS] + 1
    _describe(number)
    for watch in before_step:
        watch(number)
    counters.counts[counters.BATCHES_AT_STEP] = counters.counts[counters.BATCHES]
    counters.counts[counters.STEPS] = number


def _describe(number: int) -> None:
    if number == 1:
        for hook in at_first_step:
            hook()
    if number <= _describe_until:
        awaited = number == 1 and bool(PLAN.get("resuming") or "scout" in OVERRIDES)
        channel.send("step", number=number, awaited=awaited, **(optimizer_state() or {}))
        if awaited:  # an attempt that is not to train ends here, before it can overwrite anything
            channel.await_reply(_SECONDS_TO_AWAIT_VERDICT)
