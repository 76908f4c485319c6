"""During `healrun drill`, preserves each file from before the drill that the script overwrites or removes."""

from __future__ import annotations

import os
import re
import shutil
import stat
from typing import Any

from ..protocol.messages import KeptOriginal, Unprotected
from ..runtime import channel, events
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN
from . import backups

_NOT_WORTH_KEEPING = re.compile(r"^/(dev|proc|sys)/|/(__pycache__|\.cache|\.healrun)/|\.lock$")
_DRILL = PLAN.at_import["drill"]

_busy: list[str] = []  # our own operations raise audit events too


def install() -> None:
    if _DRILL:
        events.before_overwrite.subscribe(_overwriting, keep_on=True)
        on_audit("os.remove", _removing, keep_on=True)
        on_audit("os.rename", _renaming, keep_on=True)


def _overwriting(path: str) -> None:
    _keep(path, in_place=True)


def _removing(path: Any, folder: int = -1) -> None:
    _keep(backups.entry_of(path, folder))


def _renaming(source: Any, target: Any, source_folder: int = -1, target_folder: int = -1) -> None:
    _keep(backups.entry_of(target, target_folder))
    source = backups.entry_of(source, source_folder)
    _keep(source)  # it may be on its way to the last place of a rotation
    for folder, _, names in os.walk(source) if not _busy else ():
        for name in names:
            _keep(os.path.join(folder, name))


def _keep(path: str, in_place: bool = False) -> None:
    if _busy or not _DRILL or _NOT_WORTH_KEEPING.search(path):
        return
    _busy.append(path)
    try:
        status = os.lstat(path)
        # Not beside the file, since the script may be about to remove that whole folder.
        kept = _DRILL["folder"] + path
        if stat.S_ISDIR(status.st_mode) or status.st_mtime >= _DRILL["began"] or os.path.lexists(kept):
            return
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        _copy(path, kept, in_place)
        channel.send(KeptOriginal(path=path, kept=kept))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        channel.send(Unprotected(path=path, error=error.strerror))
        os._exit(1)  # the drill ends rather than lose the user's file
    finally:
        _busy.pop()


def _copy(path: str, kept: str, in_place: bool) -> None:
    """Link the file; or copy it if it will be overwritten in place, since a link would change with it."""
    try:
        if not in_place:
            return os.link(path, kept, follow_symlinks=False)
    except OSError:
        pass
    partial = f"{kept}.{os.getpid()}"
    shutil.copy2(path, partial, follow_symlinks=False)
    os.replace(partial, kept)
