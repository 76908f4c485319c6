"""In a drill, keeps each file that was there before it, as the script is about to overwrite or remove it."""

from __future__ import annotations

import os
import re
import shutil
import stat
from typing import Any

from ..protocol.files import path_of
from ..runtime import channel
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN
from . import backups

_NOT_WORTH_KEEPING = re.compile(r"^/(dev|proc|sys)/|/(__pycache__|\.cache|\.healrun)/|\.lock$")
_busy: list[str] = []


def install() -> None:
    if "drill" in PLAN:
        backups.before_any_overwrite.append(lambda path: _keep(path, in_place=True))
        on_audit("open", _opening)
        on_audit("os.remove", lambda path, folder=-1: _keep(backups.entry_of(path, folder)))
        on_audit("os.rename", _renaming)


def _opening(path: Any, mode: Any, flags: int) -> None:
    if flags & os.O_TRUNC and not isinstance(path, int):
        _keep(path_of(path), in_place=True)


def _renaming(source: Any, target: Any, source_folder: int = -1, target_folder: int = -1) -> None:
    _keep(backups.entry_of(target, target_folder))
    source = backups.entry_of(source, source_folder)
    _keep(source)  # it may be on its way to the last place of a rotation
    for folder, _, names in os.walk(source) if not _busy else ():
        for name in names:
            _keep(os.path.join(folder, name))


def _keep(path: str | None, in_place: bool = False) -> None:
    if _busy or not path or _NOT_WORTH_KEEPING.search(path):
        return
    _busy.append(path)
    try:
        status = os.lstat(path)
        # Not beside the file, since the script may be about to remove that whole folder.
        kept = PLAN["drill"]["folder"] + path
        if stat.S_ISDIR(status.st_mode) or status.st_mtime >= PLAN["drill"]["began"] or os.path.lexists(kept):
            return
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        _copy(path, kept, in_place)
        channel.send("original", path=path, kept=kept)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        channel.send("unprotected", path=path, error=error.strerror)
        os._exit(1)  # a drill is not worth a checkpoint
    finally:
        _busy.pop()


def _copy(path: str, kept: str, in_place: bool) -> None:
    """A link would be overwritten with the file."""
    try:
        if not in_place:
            return os.link(path, kept, follow_symlinks=False)
    except OSError:
        pass
    partial = f"{kept}.{os.getpid()}"
    shutil.copy2(path, partial, follow_symlinks=False)
    os.replace(partial, kept)
