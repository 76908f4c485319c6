"""Keeps checkpoints in the order of their change times, by which many scripts find the latest or drop the oldest.

Releasing a backup removes a link to the script's file, and so makes an older checkpoint the last one changed.
"""

import contextlib
import os
import stat
import time
from collections.abc import Collection, Sequence

from ..probe.protocol.objects import is_url
from . import storage
from .model import SavedCheckpoint

_SECONDS_BETWEEN_TRIES = 0.002
_LONGEST_TICK = 1.1  # seconds. Lustre's times are in whole ones


def put_in_order(checkpoints: Sequence[SavedCheckpoint]) -> None:
    """They are given oldest first. This does not wait for a slow disk."""
    holder = {name: saved for saved in checkpoints for file in saved.own_files if file.sound for name in file.names}
    groups = [[name for name in holder if holder[name] is saved and not is_url(name)] for saved in checkpoints]
    if sum(map(bool, groups)) > 1:
        storage.worker.start(lambda: _put_in_order(groups))


@storage.worker.makes
def put_folders_in_order(folders: Collection[str]) -> None:
    """Removing the hidden folders from them has renewed their change times, and left their modification times."""
    with contextlib.suppress(OSError):
        _put_in_order([[folder] for folder in sorted(filter(os.path.isdir, folders), key=os.path.getmtime)])


def _put_in_order(groups: list[list[str]]) -> None:
    latest = 0
    with contextlib.suppress(OSError):  # TimeoutError too, where a change of mode leaves the time as it is
        for paths in groups:
            latest = max([latest, *(_change_after(path, latest) for path in paths)])


def _change_after(path: str, time_ns: int) -> int:
    """Return the file's change time, having made it later than `time_ns`."""
    deadline = time.monotonic() + _LONGEST_TICK
    with contextlib.suppress(FileNotFoundError):
        while (status := os.stat(path)).st_ctime_ns <= time_ns:
            if time.monotonic() > deadline:
                raise TimeoutError
            _renew(path, status)
            if os.stat(path).st_ctime_ns <= time_ns:
                time.sleep(_SECONDS_BETWEEN_TRIES)
        return status.st_ctime_ns
    return 0


def _renew(path: str, status: os.stat_result) -> None:
    """chmod may clear a folder's setgid bit, and utime could undo the time of a save that has just begun."""
    if stat.S_ISDIR(status.st_mode):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        os.chmod(path, stat.S_IMODE(status.st_mode))
