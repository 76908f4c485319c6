"""The three ways in (imports, patches, audit events), and the guard that keeps our faults from the script."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, TypeVar, cast

from . import channel
from .source import PROBE

Hook = TypeVar("Hook", bound=Callable[..., Any])

_on_import: dict[str, list[Callable[[Any], None]]] = {}
_on_audit: dict[str, list[Callable[..., None]]] = {}


def guarded(hook: Hook) -> Hook:
    """A fault in the hook turns it off and is reported once. From then on it returns None."""
    broken = False

    @functools.wraps(hook)
    def guard(*args: Any, **kwargs: Any) -> Any:
        nonlocal broken
        if broken:
            return None
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            if _raised_by_signal_handler(error):
                raise
            broken = True
            name = f"{hook.__module__.rpartition('.')[2]}.{hook.__name__}"
            channel.send("fault", hook=name, error=repr(error)[:500])
            return None

    return cast(Hook, guard)


def _raised_by_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the main thread happens to be. What it raises is meant for the script."""
    import signal
    import traceback

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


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
            raise

    setattr(owner, name, patched)


def with_arguments(real: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **changes: Any) -> Any:
    """The (args, kwargs) of a call with some arguments changed, whether given by position or by name."""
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


def on_audit(event: str, hook: Callable[..., None]) -> None:
    """Call `hook(*arguments)` just before the interpreter does `event`, by whatever name it was called."""
    if not _on_audit:
        sys.addaudithook(_audit)
    _on_audit.setdefault(event, []).append(guarded(hook))


def _audit(event: str, arguments: tuple[Any, ...], hooks: Any = _on_audit) -> None:
    if event in hooks:  # bound as a default, since events still come while the interpreter clears modules
        for hook in hooks[event]:
            hook(*arguments)


class _Finder:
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
    def __init__(self, real: Any, hooks: list[Callable[[Any], None]]) -> None:
        self._real, self._hooks = real, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        for hook in self._hooks:
            hook(module)


def _inner_code(function: Any) -> Any:
    return next(constant for constant in function.__code__.co_consts if hasattr(constant, "co_code"))


# The code that all guards share, and all patches. torch.compile is told to pass over it.
GUARD_CODE, PATCH_CODE, AUDIT_CODE = _inner_code(guarded), _inner_code(patch), _audit.__code__
