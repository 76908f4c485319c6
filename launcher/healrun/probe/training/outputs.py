"""Follows the files of results that the script writes. A restart must neither skip nor double what goes into them."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import sys
import weakref
from typing import Any

from ..protocol.counters import Counter
from ..protocol.files import path_of
from ..runtime import channel, ranks
from ..runtime.counters import counters
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN
from . import after_save

# A log tells the story of every attempt, so it is no result.
_LOG = re.compile(r"(?<![a-z])(log|logs|logging|tfevents|stdout|stderr)(?![a-z])|\.(out|err|lock|pid|pyc)$")
_NOT_THE_SCRIPTS = re.compile(
    r"^/(dev|proc|sys|run)/|/(__pycache__|\.cache|\.config|\.triton|\.healrun|wandb|mlruns)/|/(torchinductor_|pymp-)"
)
_APPENDS = "appends to "  # begins the name under which the supervisor keeps such a file for later attempts
_MOST_APPENDED = 32
_MOST_MADE = 1000


class _State:
    """This holds the output files that the process has opened."""

    def __init__(self) -> None:
        self.made: set[str] = set()
        # With their lengths before that. It has only those that the job has made: others may be shared with other jobs.
        self.appended: dict[str, int] = {}
        self.handles: dict[str, weakref.WeakSet[Any]] = {}  # by path, of those that are held open


_state = _State()


def install() -> None:
    on_audit("open", _opening)


def is_log(path: str) -> bool:
    return bool(_LOG.search(os.path.basename(path).lower()))


def is_scratch(path: str) -> bool:
    return bool(_NOT_THE_SCRIPTS.search(path))


def lengths() -> dict[str, int]:
    """Return the length of each file that the job has made and appends to, with all that has been written to it."""
    paths = set(first_lengths())
    for path in paths & _held_open() if paths else ():
        _flush(path)
    return {path: os.path.getsize(path) for path in sorted(paths) if os.path.isfile(path)}


def first_lengths() -> dict[str, int]:
    return {**_state.appended, **{path: int(length) for path, length in channel.kept_under(_APPENDS).items()}}


def _opening(given: Any, mode: Any, flags: int) -> None:
    if not (mode and flags & (os.O_WRONLY | os.O_RDWR)) or isinstance(given, int) or is_log(os.fsdecode(given)):
        return
    path = path_of(given)
    if not path or is_scratch(path) or not PLAN.is_ready:
        return
    appends = bool(flags & os.O_APPEND)
    if not counters.counts[Counter.BACKWARDS] and (appends or _is_inferring()):
        channel.fact("writes_results", channel.reported("writes_results") or path)
    if ranks.in_loader_worker():
        return
    after_save.note(path)
    if len(_state.made) < _MOST_MADE and (flags & os.O_TRUNC or not os.path.exists(path)):
        _state.made.add(path)
    if appends and path in _state.made and ranks.rank() == 0:
        _note_appended(path)


def _note_appended(path: str) -> None:
    known = first_lengths()
    if path not in known and len(known) < _MOST_APPENDED:
        _state.appended[path] = os.path.getsize(path) if os.path.exists(path) else -1
        channel.keep(_APPENDS + path, str(_state.appended[path]))


def _is_inferring() -> bool:
    is_grad_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return bool(counters.counts[Counter.BATCHES]) or (is_grad_enabled is not None and not is_grad_enabled())


def _held_open() -> set[str]:
    return {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}


def _flush(path: str) -> None:
    if not any(not handle.closed for handle in _state.handles.get(path, ())):
        # Python tells of no file object as it is made. The search is slow, so its result is kept.
        files = (each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter))
        _state.handles[path] = weakref.WeakSet(file for file in files if _is_open_on(file, path))
    for handle in _state.handles[path]:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            handle.flush()


def _is_open_on(file: Any, path: str) -> bool:
    try:
        return os.path.realpath(f"/proc/self/fd/{file.fileno()}") == path
    except (OSError, ValueError):  # it is closed, or is no file
        return False
