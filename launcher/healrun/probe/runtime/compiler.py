"""Keeps the probe out of what torch.compile traces."""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any, Callable

from . import hooks
from .guard import guarded
from .hooks import on_import, patch


class _State:
    """This holds torch's own test for tracing, once it has been imported, and the code that it is to pass over."""

    def __init__(self) -> None:
        self.is_tracing: Callable[[], bool] = bool
        self.is_in_use = False
        self.wrappers: list[CodeType] = [hooks.patch_code()]


_state = _State()


def install() -> None:
    on_import("torch", _patch_compile)
    on_import("torch.compiler", _learn_to_tell_tracing)
    on_import("torch._dynamo.trace_rules", _keep_out_of_graphs)


def compiling() -> bool:
    """Tell whether torch.compile is tracing the caller. A hook's side effects would then break its graph."""
    return bool(_state.is_tracing())


def is_in_use() -> bool:
    """Tell whether the script has called torch.compile."""
    return _state.is_in_use


def pass_over(*wrappers: Callable[..., Any]) -> None:
    """These functions are not to be compiled themselves, while the script's code that they call still is."""
    _state.wrappers += [wrapper.__code__ for wrapper in wrappers]


def _patch_compile(torch: Any) -> None:
    if hasattr(torch, "compile"):
        patch(torch, "compile", _compile)


def _compile(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _state.is_in_use = True
    return real(*args, **kwargs)


def _learn_to_tell_tracing(compiler: Any) -> None:
    _state.is_tracing = getattr(compiler, "is_dynamo_compiling", _state.is_tracing)


def _keep_out_of_graphs(_: Any) -> None:
    """Between two graphs, torch.compile tries to compile every function that is called. Ours must run as they are."""
    eval_frame = sys.modules["torch"]._C._dynamo.eval_frame
    if not hasattr(eval_frame, "_FrameExecStrategy"):  # before torch 2.7
        return
    never = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    only_itself = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    for code in guarded(compiling).__code__, hooks.audit.__code__, compiling.__code__:  # all guards share the first
        eval_frame.set_code_exec_strategy(code, never)
    for code in _state.wrappers:
        eval_frame.set_code_exec_strategy(code, only_itself)
