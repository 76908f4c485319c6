"""The three ways into the script: imports, patches and audit events."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable

from ..protocol.process import PROBE
from .guard import guarded, protective

_on_import: dict[str, list[Callable[[Any], None]]] = {}
_on_audit: dict[str, list[Callable[..., None]]] = {}


def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Route calls of `owner.name` through `around(real, ...)`, keeping its name and signature.

    `around` is not guarded, since the script's own exceptions pass through it: it calls guarded hooks.
    """
    real = getattr(owner, name)

    @functools.wraps(real)
    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(real, *args, **kwargs)
        except BaseException as error:
            # The script's error should not look like ours. From Python 3.11 on, this takes our frames out.
            trace = error.__traceback__
            while trace and trace.tb_frame.f_code.co_filename.startswith(PROBE):
                trace = trace.tb_next
            error.__traceback__ = trace
            del trace  # or a cycle would keep the caller's tensors until the next garbage collection
            raise

    if inspect := sys.modules.get("inspect"):  # its getfullargspec does not follow __wrapped__
        with contextlib.suppress(TypeError, ValueError):
            patched.__signature__ = inspect.signature(real)  # type: ignore[attr-defined]
    setattr(owner, name, patched)


class Builtin:
    """This stands in for a built-in function. A Python function would turn into a method if a class took it."""

    def __init__(self, real: Any, around: Callable[..., Any], module: str) -> None:
        self.__wrapped__ = real
        self._around = around
        self.__name__ = real.__name__
        self.__qualname__ = real.__name__
        self.__module__ = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__name__)


def patch_code() -> Any:
    """Return the code object that all patches share."""
    return next(constant for constant in patch.__code__.co_consts if hasattr(constant, "co_code"))


def with_arguments(real: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **changes: Any) -> Any:
    """Return the (args, kwargs) of a call with some arguments changed, whether given by position or by name."""
    import inspect

    call = inspect.signature(real).bind(*args, **kwargs)
    call.arguments.update(changes)
    return call.args, call.kwargs


def on_import(name: str, hook: Callable[[Any], None]) -> None:
    """Call `hook(module)` once the module has run, before whoever imports it can bind its names."""
    if name in sys.modules:
        guarded(hook)(sys.modules[name])
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _on_import.setdefault(name, []).append(guarded(hook))


def on_audit(event: str, hook: Callable[..., None], keep_on: bool = False) -> None:
    """Call `hook(*arguments)` just before the interpreter does `event`, by whatever name it was called."""
    if not _on_audit:
        sys.addaudithook(audit)
    _on_audit.setdefault(event, []).append(protective(hook) if keep_on else guarded(hook))


def audit(event: str, arguments: tuple[Any, ...], hooks: Any = _on_audit) -> None:
    if event in hooks:  # bound as a default, since events still come while the interpreter clears modules
        for hook in hooks[event]:
            hook(*arguments)


class _Finder:
    """This import finder lets the others find a module that has hooks, and wraps its loader."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        hooks = _on_import.pop(name, None)  # also keeps another such finder from calling back into this one
        if hooks is None:
            return None
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _on_import[name] = hooks
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, hooks)
        return spec


class _Loader:
    """This loader has the real one run a module, and then calls the hooks."""

    def __init__(self, real: Any, hooks: list[Callable[[Any], None]]) -> None:
        self._real = real
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._real
        module.__spec__.loader = self._real
        self._real.exec_module(module)
        for hook in self._hooks:
            hook(module)
