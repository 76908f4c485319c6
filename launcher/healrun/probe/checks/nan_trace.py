"""On the retry after NaN, finds the first module or gradient that holds it.

It waits for the GPU after every module, so it runs only for the steps around the one that failed.
"""

from __future__ import annotations

import sys
from typing import Any

from ..runtime import channel
from ..runtime.hooks import guarded
from ..runtime.plan import OVERRIDES, PLAN
from ..training import loaders, steps, weights
from ..training.async_read import capturing

_STEPS_EITHER_SIDE = 30

_handles: list[Any] = []
_found_at: int | None = None


def install() -> None:
    if "trace_nan_at" in OVERRIDES:
        steps.on_optimizer.append(_switch)
        steps.before_backward.append(_switch)
        loaders.after_batch.append(_switch)


@guarded
def _switch() -> None:
    wanted = abs(PLAN.get("base_step", 0) + steps.position() - OVERRIDES["trace_nan_at"]) <= _STEPS_EITHER_SIDE
    if wanted and not _handles:
        _handles.append(sys.modules["torch.nn.modules.module"].register_module_forward_hook(_after_module))
    if wanted and len(_handles) == 1:
        # These see each rank's own gradient, before the all-reduce mixes them.
        trained = [weight for weight in steps.trained_weights() if weight.requires_grad]
        _handles.extend(weight.register_hook(lambda grad, w=weight: _after_gradient(w, grad)) for weight in trained)
    while _handles and not wanted:
        _handles.pop().remove()


def _after_module(module: Any, inputs: Any, output: Any) -> None:
    if not steps.compiling():
        _check_module(module, inputs, output)


@guarded
def _check_module(module: Any, inputs: Any, output: Any) -> None:
    if _found_at != steps.position() and not capturing() and weights.with_nan(_tensors(output)):
        name = next((name for name, part in _outermost_module(module).named_modules() if part is module), "")
        label = f"{name} ({type(module).__name__})" if name else type(module).__name__
        _report(f"the {'input' if weights.with_nan(_tensors(inputs)) else 'output'} of {label}")


@guarded
def _after_gradient(weight: Any, gradient: Any) -> None:
    if _found_at != steps.position() and not capturing() and weights.with_nan([gradient]):
        _report(f"the gradient of {weights.names.get(id(weight), 'a parameter')}")


def _report(where: str) -> None:
    global _found_at
    _found_at = steps.position()
    channel.send("bad_loss", step=_found_at, where=where)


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
