"""Where a process's threads are: told by a thread of ours, or by faulthandler when Python cannot run.

faulthandler writes to a nameless file that the supervisor holds too. A crash in native code lands there as well.
"""

from __future__ import annotations

import faulthandler
import gc
import sys
from typing import Any

from ..protocol.messages import StackFile
from ..protocol.process import DUMP_SIGNAL, PROBE, scratch_file
from . import channel
from .hooks import patch

_DEEPEST = 150

_enable = faulthandler.enable


class _State:
    """This holds the file to which faulthandler writes."""

    def __init__(self) -> None:
        self.file = -1
        self.handles_crashes = False


_state = _State()


def install() -> None:
    # Now, before any library can install a handler for SIGSEGV that ours would displace.
    if not faulthandler.is_enabled():
        _state.file = scratch_file()
        _state.handles_crashes = True
        _enable(_state.file)
        patch(faulthandler, "enable", _taken_over)


def _taken_over(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _state.handles_crashes = False
    return real(*args, **kwargs)


def share() -> None:
    # After a fork the old file is the parent's. It stays open, since the script may have reused its number.
    _state.file = scratch_file()
    if _state.handles_crashes:
        _enable(_state.file)
    faulthandler.register(DUMP_SIGNAL, _state.file)
    channel.send(StackFile(), attach=_state.file)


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
    """Return the file, line and function of each frame, innermost first."""
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < _DEEPEST:
        if not frame.f_code.co_filename.startswith(PROBE):
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames
