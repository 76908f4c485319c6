"""Hooks the module calls, the backward passes and the updates, and has the recorder or the replayer told of each."""

from __future__ import annotations

import _thread
import functools
import sys
from typing import Any, Callable

from ..runtime import compiler
from ..runtime.compiler import compiling
from ..runtime.counters import counters
from ..runtime.hooks import patch
from ..runtime.plan import PLAN
from ..training import optimizers, steps
from . import effects, hand_over, state, values
from .current import BACKWARD, CALL, SAVE, UPDATE, WAIT, current, give_up, or_give_up, plan, program, refuse, tell
from .recorder import OTHER_OPTIMIZERS, Recorder
from .replayer import Replayer

torch: Any = sys.modules["torch"]

_OTHER = "other"  # a kind of work whose tensors need no watching
# A framework's own code runs inside these modules, and logs or counts. So it is their parts that are skipped.
_TRANSPARENT = ("LightningModule", "Metric", "MetricCollection")

_updating: list[Any] = []  # the optimizers whose step is under way, the outermost first


def install() -> None:
    compiler.pass_over(_backward, _on_gradients, _unwatched, _sharing_buffers, _before_step, _after_step)
    torch.nn.Module.__call__ = _calling(torch.nn.Module.__call__)
    patch(torch.autograd, "backward", _backward)
    patch(torch.autograd, "grad", _on_gradients)
    for owner in torch.nn.utils, torch.nn.utils.clip_grad:
        for name in "clip_grad_norm_", "clip_grad_value_":
            patch(owner, name, _on_gradients)
    patch(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "_unscale_grads_", _on_gradients)
    for owner in torch.nn.Module, torch.optim.Optimizer:
        patch(owner, "zero_grad", _unwatched)
    patch(torch.nn.Module, "_apply", _moving)
    patch(torch.nn.parallel.DistributedDataParallel, "_sync_buffers", _sharing_buffers)
    patch(torch.cuda.CUDAGraph, "capture_begin", _capture)
    hooks = sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(_before_step)
    hooks.register_optimizer_step_post_hook(_after_step)


def is_followed(kind: str) -> bool:
    """Tell whether the caller is the script's own code in a rank that trains. A log begins here when it is due."""
    if compiling() or current.kind is not None or current.is_off or _thread.get_ident() != current.thread:
        return False
    if current.log is None and PLAN.is_ready:
        _begin_log(kind)
    return current.log is not None


def perform(kind: str, key: Any, given: Any, compute: Callable[[], Any]) -> Any:
    """Call this only if `is_followed`."""
    with values.Inside(kind):
        if kind not in (SAVE, WAIT):  # these change no state, and a save that is under way must get its time
            hand_over.wait_if_held()
        if answer := tell("begin", kind, key, given):
            return answer.value
        result = compute()
        tell("end", kind, key, result)
        return result


@or_give_up
def _begin_log(kind: str) -> None:
    target = plan()["replay_to"]
    if target is None and kind != BACKWARD:
        return  # a tool may call a model too. A replay computes the first step anyway
    if target is not None and not effects.is_the_logged_program():
        return refuse("another program trains than before") if kind == BACKWARD else None
    if target is not None and kind != BACKWARD and program().endswith("True") and not counters.shared:
        return  # mp.spawn has started it, and its rank is not known yet
    current.step = PLAN.late["base_step"]
    current.is_replaying = target is not None
    hand_over.stand_by()
    if target is None:
        current.log = Recorder()
        current.log.open()
    else:
        current.log = Replayer(target)
        effects.mute()


def _calling(real: Callable[..., Any]) -> Callable[..., Any]:
    """This is no `patch`, which would cost each inner module two more frames."""

    @functools.wraps(real)
    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compiling() or current.kind is not None or not is_followed(CALL):
            return real(module, *args, **kwargs)
        return _call(real, module, args, kwargs)

    return __call__


def _call(real: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    wrapped = module.module if isinstance(module, torch.nn.parallel.DistributedDataParallel) else module
    if _is_transparent(wrapped.__class__):
        return real(wrapped if getattr(current.log, "is_skipping", False) else module, *args, **kwargs)
    if current.is_updating and not _updating:  # with no optimizer, the script has made its update by hand
        with values.Inside(_OTHER):
            _end_step(None)
    key = type(wrapped).__name__, torch.is_grad_enabled()
    return perform(CALL, key, (args, kwargs), lambda: real(module, *args, **kwargs))


@functools.lru_cache(maxsize=None)
def _is_transparent(kind: Any) -> bool:
    return any(base.__name__ in _TRANSPARENT for base in kind.__mro__)


def _backward(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_followed(BACKWARD):
        return real(*args, **kwargs)
    loss = args[0] if args else kwargs.get("tensors")
    with values.Inside(BACKWARD):
        hand_over.wait_if_held()
        is_skipped = tell("begin", BACKWARD, None, loss)
        hand_over.wait_if_wanted()  # here, since the log now has the loss for the replay to compare
        if is_skipped:
            steps.count_backward(loss)
        else:
            real(*args, **kwargs)
            tell("end", BACKWARD, None)
        current.backwards += 1
        if not optimizers.every():
            tell("before_update")
            hand_over.begin_update()
    return None


def _on_gradients(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_followed(CALL):
        return real(*args, **kwargs)
    return perform(CALL, real.__name__, (), lambda: real(*args, **kwargs))


def _unwatched(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_followed(_OTHER):
        return real(*args, **kwargs)
    with values.Inside(_OTHER):
        return real(*args, **kwargs)


def _moving(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A move to another device sets each weight, and is no change of the state."""
    if not compiling():
        state.note_new(args[0])
    return _unwatched(real, *args, **kwargs)


def _sharing_buffers(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In older releases of torch, this makes even a constant buffer look changed in each forward pass."""
    recorder: Any = None if compiling() else current.recorder
    is_unchanged = recorder and recorder.versions and recorder.versions == recorder.state.versions()
    try:
        return real(*args, **kwargs)
    finally:
        if is_unchanged:
            recorder.versions = recorder.state.versions()


def _capture(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if current.kind is None:  # one that torch.compile makes within a call is a part of that
        give_up("the script captures a CUDA graph, in whose runs nothing can be seen")
    return real(*args, **kwargs)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if compiling():
        return None
    if current.kind in (CALL, BACKWARD):
        return give_up("an optimizer steps inside a forward or a backward pass")
    if _thread.get_ident() != current.thread:
        return give_up("an optimizer steps in another thread than the main one")
    _updating.append(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not closure:
        return _begin_update()
    if len(_updating) > 1:
        return None
    # Lightning makes the forward and the backward pass in there.
    return args[:1] + args[2:], {**kwargs, "closure": functools.partial(_run_closure, closure)}


def _run_closure(closure: Callable[[], Any]) -> Any:
    if current.kind == UPDATE:
        give_up("its optimizer computes the loss several times in a step")
    try:
        loss = closure()
    except BaseException:
        _updating.clear()
        raise
    _begin_update()
    return loss


def _begin_update() -> None:
    if current.log is None or current.kind is not None:
        return
    values.enter(UPDATE)
    hand_over.wait_if_held()
    tell("begin", UPDATE, None)
    hand_over.begin_update()
    # A second optimizer's update belongs to the step that has just ended.
    if not (current.backwards or current.is_replaying or tell("note_write", OTHER_OPTIMIZERS)) and current.log:
        for weight in optimizers.weights_of(_updating[:1]):
            weight.grad = None


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if compiling() or not _updating:
        return
    _updating.pop()
    if _updating:  # the optimizer that wraps this one has yet to end its step
        return
    if current.kind != UPDATE:
        return give_up("its optimizer does not call the closure that it is given") if current.log else None
    tell("end", UPDATE, None)
    if current.backwards:
        _end_step(optimizer)
    current.is_updating = False
    values.leave()


def _end_step(optimizer: Any) -> None:
    tell("end_step", optimizer)
    current.step += 1
    current.backwards = 0
    current.is_updating = False
