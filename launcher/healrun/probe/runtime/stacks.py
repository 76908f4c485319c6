"""Where a process's threads are: told by a thread of ours, or by faulthandler when Python cannot run.

faulthandler writes to a nameless file that the supervisor holds too. A crash in native code lands there as well.
"""

from __future__ import annotations

import faulthandler
import gc
import signal
import sys
from typing import Any

from . import channel, counters
from .hooks import patch
from .source import PROBE

DUMP_SIGNAL = signal.SIGRTMIN + 9  # real-time signals are the ones that scripts do not use
_DEEPEST = 150

_file: int | None = None
_handles_crashes = False
_enable = faulthandler.enable


def install() -> None:
    global _file, _handles_crashes
    # Now, before any library can install a handler for SIGSEGV that ours would displace.
    if not faulthandler.is_enabled():
        _file, _handles_crashes = counters.scratch_file(), True
        _enable(_file)
        patch(faulthandler, "enable", _taken_over)


def _taken_over(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _handles_crashes
    _handles_crashes = False
    return real(*args, **kwargs)


def share() -> None:
    global _file
    # After a fork the old file is the parent's. It stays open, since the script may have reused its number.
    _file = counters.scratch_file()
    if _handles_crashes:
        _enable(_file)
    faulthandler.register(DUMP_SIGNAL, _file)
    channel.send("stack_file", attach=_file)


def current_frames() -> dict[int, Any]:
    # On Python 3.11 a garbage collection inside this call can deadlock the interpreter.
    pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pause:
            gc.enable()


def describe(frame: Any) -> list[tuple[str, int, str]]:
    """File, line and function of each frame, innermost first."""
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < _DEEPEST:
        if not frame.f_code.co_filename.startswith(PROBE):
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames
