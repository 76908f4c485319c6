"""Counts steps, and describes the few that show whether a resume was faithful.

A step is the first optimizer update after a backward pass. So an optimizer that wraps another, or two that
share a loss, count once.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

from . import board, channel, ranks
from .hooks import guarded, on_import, patch
from .plan import PLAN

# The first update after a resume has the checkpoint's learning rate; a scheduler that was reset shows in the second.
_STEPS_DESCRIBED = 2
_SECONDS_TO_AWAIT_VERDICT = 60

# Other hooks add functions to these lists.
at_first_step: list[Callable[[], None]] = []
before_backward: list[Callable[[], None]] = []
optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_lead: Callable[[], Any] = lambda: None  # noqa: E731 - a weak reference to the first optimizer that stepped
_backwards_at_last_step = 0
_describe_until = _STEPS_DESCRIBED


def install() -> None:
    on_import("torch.autograd", lambda autograd: patch(autograd, "backward", _backward))
    on_import("torch.optim.optimizer", _patch_optimizers)


def position() -> int:
    """Steps made by this process. A script that uses no torch optimizer has its backward passes counted."""
    return int(board.counts[board.STEPS] or board.counts[board.BACKWARDS])


def trained() -> bool:
    return bool(board.counts[board.STEPS])


def describe_next_steps() -> None:
    global _describe_until
    _describe_until = board.counts[board.STEPS] + _STEPS_DESCRIBED


def compiling() -> bool:
    """Whether torch.compile is tracing the caller. A hook's side effects would then break its graph."""
    return bool(_is_compiling())


def _is_compiling() -> bool:  # replaced by torch's own, where it has one
    return False


@guarded
def optimizer_state() -> dict[str, Any]:
    """The learning rate, whether there is momentum or the like, and a fingerprint of the weights."""
    optimizer = _lead()
    if optimizer is None:
        return {}
    rate = optimizer.param_groups[0].get("lr")
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return {
        "lr": None if rate is None else float(rate),
        "stateful": any(value is not None for state in optimizer.state.values() for value in state.values()),
        "weights": fingerprint(weights[:2] + weights[-2:]),
    }


def local(tensor: Any) -> Any:
    """This rank's plain part of a tensor, or None. Arithmetic on a sharded one could start a collective."""
    torch = sys.modules["torch"]
    tensor = getattr(tensor, "_local_tensor", tensor)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if plain and tensor.device.type in ("cpu", "cuda", "xpu") and tensor.is_floating_point():
        return tensor.detach() if tensor.element_size() > 1 and tensor.numel() else None
    return None


def fingerprint(weights: list[Any]) -> float:
    parts = [part for part in map(local, weights) if part is not None]
    return sum(float(part.flatten()[:4096].cpu().double().abs().sum()) for part in parts)


def _backward(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not compiling():
        _count_backward()
    return real(*args, **kwargs)


@guarded
def _count_backward() -> None:
    if not board.shared and not ranks.in_loader_worker():
        ranks.announce()
    for hook in before_backward:
        hook()
    board.counts[board.BACKWARDS] += 1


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
    global _is_compiling
    compiler = getattr(sys.modules["torch"], "compiler", None)
    _is_compiling = getattr(compiler, "is_dynamo_compiling", _is_compiling)
    optimizers.add(optimizer)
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
    global _backwards_at_last_step, _lead
    backwards = board.counts[board.BACKWARDS] + bool(closure)  # a closure's backward pass is yet to come
    if backwards == _backwards_at_last_step:
        return
    _backwards_at_last_step = backwards
    if not board.shared:
        ranks.announce()
    if _lead() is None:
        _lead = weakref.ref(optimizer)
    number = board.counts[board.STEPS] + 1
    if number == 1:
        for hook in at_first_step:
            hook()
    if number <= _describe_until:
        awaited = number == 1 and bool(PLAN.get("resuming"))
        channel.send("step", number=number, awaited=awaited, **(optimizer_state() or {}))
        if awaited:  # an attempt that did not load its checkpoint ends here, before it can overwrite anything
            channel.await_reply(_SECONDS_TO_AWAIT_VERDICT)
    board.counts[board.STEPS] = number
