"""Tells whether a file is open. What is written through a handle raises no audit event."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat

from ..protocol.process import PLAN_VARIABLE
from .searches import Search

_OWN = "/proc/self/fd"


def is_open(path: str) -> bool:
    """Tell whether a job's process on this machine has it open under this name."""
    return not _surely_closed(path) and (path in _open_in(_OWN).values() or path in _everywhere.of(["/proc"])[0])


def writers(path: str) -> set[int]:
    """Return the descriptors through which this process can write to it."""
    return set() if _surely_closed(path) else {number for number, name in open_to_write().items() if name == path}


def open_to_write() -> dict[int, str]:
    """Return the paths that this process can write to, by descriptor."""
    found = {}
    for number, path in _open_in(_OWN).items():
        with contextlib.suppress(OSError):
            if os.lstat(f"{_OWN}/{number}").st_mode & stat.S_IWUSR:
                found[number] = path
    return found


def _surely_closed(path: str) -> bool:
    """The kernel grants a write lease only on a file that nobody else has open, which saves a search."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # else an open at this moment would kill us with SIGIO
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return True
    except OSError:
        return False
    finally:
        os.close(descriptor)


def _open_in(table: str) -> dict[int, str]:
    found = {}
    with contextlib.suppress(OSError):
        for number in os.listdir(table):
            with contextlib.suppress(FileNotFoundError):
                found[int(number)] = os.readlink(f"{table}/{number}")
    return {number: path for number, path in found.items() if path.startswith(os.sep)}


def _open_anywhere(proc: str) -> set[str]:
    """Another program, such as one that uploads the file, is better off if it goes on reading the old bytes."""
    processes = (f"{proc}/{pid}" for pid in os.listdir(proc) if pid.isdigit())
    return {path for process in filter(_has_a_probe, processes) for path in _open_in(f"{process}/fd").values()}


def _has_a_probe(process: str) -> bool:
    try:
        with open(f"{process}/environ", "rb") as file:
            return PLAN_VARIABLE.encode() in file.read()
    except OSError:
        return False


_everywhere = Search(_open_anywhere)


def has_posix_lock(descriptor: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{descriptor}", "rb") as info:
        return b" POSIX " in info.read()
    return False
