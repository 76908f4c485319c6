"""Keeps a fault in one of our hooks from reaching the script."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any, Callable, TypeVar, cast

from ..protocol.messages import HookFault
from . import channel

Hook = TypeVar("Hook", bound=Callable[..., Any])

# After one of these, every CUDA call of the process fails with it.
_STICKY_ERRORS = ("device-side assert", "an illegal", "misaligned address", "launch failure", "uncorrectable")


def guarded(hook: Hook) -> Hook:
    """A fault in the hook is reported once, and turns it off. From then on it returns None."""
    return _guard(hook, keep_on=False)


def protective(hook: Hook) -> Hook:
    """This is for hooks on which the safety of files rests. A fault is reported once, and costs only that call."""
    return _guard(hook, keep_on=True)


def raised_by_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the main thread happens to be. What it raises is meant for the script."""
    import traceback

    return any(is_signal_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def is_signal_handler(frame: FrameType) -> bool:
    import signal

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return any(frame.f_code is getattr(handler, "__code__", None) for handler in handlers)


def _guard(hook: Hook, keep_on: bool) -> Hook:
    failed = False

    @functools.wraps(hook)
    def guard(*args: Any, **kwargs: Any) -> Any:
        nonlocal failed
        if failed and not keep_on:
            return None
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            if not failed:
                _report(hook, error, keep_on)
            failed = True
            return None

    return cast(Hook, guard)


def _report(hook: Callable[..., Any], error: Exception, stays_on: bool) -> None:
    try:
        text = repr(error)
    except Exception:  # it may be the script's own kind of exception
        text = type(error).__name__
    if ("CUDA error" in text or "HIP error" in text) and any(words in text for words in _STICKY_ERRORS):
        return  # it is the script's, which meets it at its own next call
    channel.send(HookFault(f"{hook.__module__.rpartition('.')[2]}.{hook.__name__}", text[:500], stays_on))
