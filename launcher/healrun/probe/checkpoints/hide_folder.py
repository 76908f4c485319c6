"""Keeps our hidden folder out of the script's listings, and out of its way.

Scripts find their latest checkpoint, and rotate old ones, by parsing every name that they list.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import posix
import sys
from typing import Any, Iterator

from ..protocol.files import BACKUP_SUFFIX, HIDDEN, folders_above
from ..protocol.messages import Moved
from ..runtime import channel
from ..runtime.hooks import Builtin
from . import own_work

_NAMES = (HIDDEN, os.fsencode(HIDDEN))
# These classes take the functions as their modules are imported, which a .pth file may have done before us.
_EARLY_USERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"), ("glob", "_Globber"))


def install() -> None:
    users = [getattr(sys.modules.get(module), name, None) for module, name in _EARLY_USERS]
    for name, around in (("listdir", _listdir), ("scandir", _scandir)):
        real = getattr(os, name)
        listing = Builtin(real, around, "os")
        os.supports_fd.add(listing)
        for owner in (os, posix, *users):
            if getattr(owner, name, None) is real:
                setattr(owner, name, listing)


def move_out_of(folder: str) -> None:
    """The script removes or replaces this folder. If it looks empty, our hidden folder moves up, so that it is."""
    hidden = os.path.join(folder, HIDDEN)
    if not os.path.isdir(hidden) or os.path.islink(folder) or not os.access(folder, os.R_OK) or os.listdir(folder):
        return
    for above in folders_above(folder):  # the nearest may have a hidden folder of another user's
        with own_work.doing(), contextlib.suppress(OSError):
            _merge(hidden, os.path.join(above, HIDDEN))
            channel.send(Moved(source=hidden, target=os.path.join(above, HIDDEN)))
            return


def _merge(source: str, target: str) -> None:
    if os.path.isdir(source) and os.path.isdir(target) and not os.path.islink(source):
        for name in os.listdir(source):
            with contextlib.suppress(FileNotFoundError):  # the supervisor has just released it
                _merge(os.path.join(source, name), os.path.join(target, name))
        os.rmdir(source)
    elif source.endswith(BACKUP_SUFFIX) and os.path.lexists(target):  # the same name means the same version
        os.unlink(source)
    else:
        names = itertools.chain([target], (f"{target}.{number}" for number in itertools.count(2)))
        os.rename(source, next(name for name in names if not os.path.lexists(name)))


def _listdir(real: Any, path: Any = None) -> Any:
    return [name for name in real(path) if name not in _NAMES]


def _scandir(real: Any, path: Any = None) -> Any:
    return _Entries(real(path))  # our folder may be made while the script goes through them


class _Entries:
    """This is the result of os.scandir, less our hidden folder."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self.close = entries.close

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        entry = next(self._entries)
        return next(self._entries) if entry.name in _NAMES else entry

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
