"""On the retry after NaN, finds the first module or gradient that holds it.

It waits for the GPU after every module, so it runs only for the steps around the one that failed.
"""

from __future__ import annotations

import sys
from typing import Any

from ..protocol.messages import BadLoss
from ..runtime import channel, events
from ..runtime.compiler import compiling
from ..runtime.guard import guarded
from ..runtime.plan import PLAN
from ..training import optimizers, steps, weights
from ..training.async_read import capturing

_STEPS_EITHER_SIDE = 30


class _State:
    """This holds the hooks that are set, and the step in which NaN has been found already."""

    def __init__(self) -> None:
        self.handles: list[Any] = []
        self.found_at: int | None = None


_state = _State()


def install() -> None:
    events.when_plan_is_ready(_start)


def _start() -> None:
    if PLAN.late["trace_nan_at"] is not None:
        events.optimizer_made.subscribe(_switch)
        events.before_backward.subscribe(_switch)
        events.after_batch.subscribe(_switch)


def _switch() -> None:
    wanted = abs(PLAN.late["base_step"] + steps.position() - (PLAN.late["trace_nan_at"] or 0)) <= _STEPS_EITHER_SIDE
    if wanted and not _state.handles:
        _state.handles.append(sys.modules["torch.nn.modules.module"].register_module_forward_hook(_after_module))
    if wanted and len(_state.handles) == 1:
        # These see each rank's own gradient, before the all-reduce mixes them.
        trained = [weight for weight in optimizers.trained_weights() if weight.requires_grad]
        _state.handles.extend(
            weight.register_hook(lambda grad, w=weight: _after_gradient(w, grad)) for weight in trained
        )
    while _state.handles and not wanted:
        _state.handles.pop().remove()


def _after_module(module: Any, inputs: Any, output: Any) -> None:
    if not compiling():
        _check_module(module, inputs, output)


@guarded
def _check_module(module: Any, inputs: Any, output: Any) -> None:
    if _state.found_at != steps.position() and not capturing() and weights.with_nan(_tensors(output)):
        name = next((name for name, part in _outermost_module(module).named_modules() if part is module), "")
        label = f"{name} ({type(module).__name__})" if name else type(module).__name__
        _report(f"the {'input' if weights.with_nan(_tensors(inputs)) else 'output'} of {label}")


@guarded
def _after_gradient(weight: Any, gradient: Any) -> None:
    if _state.found_at != steps.position() and not capturing() and weights.with_nan([gradient]):
        _report(f"the gradient of {weights.names.get(id(weight), 'a parameter')}")


def _report(where: str) -> None:
    _state.found_at = steps.position()
    channel.send(BadLoss(step=_state.found_at, where=where))


def _outermost_module(module: Any) -> Any:
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "_call_impl":
            module = frame.f_locals.get("self", module)
        frame = frame.f_back
    return module.module if hasattr(module, "reducer") else module


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, (dict, list, tuple)):
        return [t for item in (value.values() if isinstance(value, dict) else value) for t in _tensors(item)]
    return [value] if isinstance(value, sys.modules["torch"].Tensor) else []
