"""Keeps a backup of each checkpoint file, and follows what the script does to the file afterwards.

A backup is a hard link, so it costs no copy. Before an overwrite in place the file's name is unlinked, which
leaves the old bytes to the backup. Where links are not supported the file is renamed away at that moment.
The supervisor decides when a backup is released.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Any, Callable

from ..protocol.files import BACKUP_SUFFIX, HIDDEN, PRIVATE, content_id_at, hidden_folder, moved, path_of
from ..runtime import channel
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN, on_renewal

_MOST_WATCHED = 2048

# Other hooks add functions here, to be called before any file is renamed, copied or removed.
before_change: list[Callable[[], None]] = []
before_any_overwrite: list[Callable[[str | None], None]] = []
_watched: dict[str, None] = {}  # a set that keeps its order
_busy: set[str] = set()  # our own operations raise audit events too


def install() -> None:
    _watch_those_of_the_plan()
    on_renewal.append(_watch_those_of_the_plan)
    on_audit("open", _opening)
    on_audit("os.truncate", lambda path, length: before_overwrite(None if length else path_of(path)))
    on_audit("os.remove", _removing)
    on_audit("os.rename", _renaming)
    on_audit("os.link", _copying)
    on_audit("shutil.copyfile", _copying)
    on_audit("os.rmdir", _removing_folder)


def _watch_those_of_the_plan() -> None:
    _watched.update(dict.fromkeys(PLAN.get("checkpoint_files", ())))


def watch(path: str) -> None:
    _watched.pop(path, None)
    _watched[path] = None
    if len(_watched) > _MOST_WATCHED:
        del _watched[next(iter(_watched))]


def watches(path: str) -> bool:
    return path in _watched


def keep(path: str, doomed: bool = False) -> str | None:
    """Give the file a backup and return its path. A doomed file is left behind empty, with the same mode."""
    if path in _busy:
        return None
    _busy.add(path)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return None
        folder = hidden_folder(path, PLAN["job"])
        name = f"{os.path.basename(path)[:150]}.{status.st_ino}-{status.st_mtime_ns}{BACKUP_SUFFIX}"
        backup = os.path.join(folder, name)
        os.makedirs(folder, PRIVATE, exist_ok=True)
        try:
            os.link(path, backup)
        except FileExistsError:
            pass
        except OSError:
            if not doomed:
                return None
            os.rename(path, backup)
        if doomed:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            with contextlib.suppress(OSError):
                os.chmod(path, stat.S_IMODE(status.st_mode))
                os.chown(path, status.st_uid, status.st_gid)
        return backup
    except FileNotFoundError:
        return None
    except OSError as error:
        channel.send("unprotected", path=path, error=error.strerror)
        return None
    finally:
        _busy.discard(path)


def before_overwrite(path: str | None) -> None:
    for hook in before_any_overwrite:
        hook(path)
    if path and (path in _watched or _linked_to_a_backup(path)) and os.access(path, os.W_OK):
        _rescue(path, doomed=True)


def _linked_to_a_backup(path: str) -> bool:
    """Another process saved it. Writing in place would destroy the backup too."""
    try:
        return os.stat(path).st_nlink > 1 and os.path.isdir(hidden_folder(path, PLAN["job"]))
    except OSError:
        return False


def _rescue(path: str, doomed: bool, replaced: bool = True) -> None:
    if path in _busy:
        return
    content_id = content_id_at(path)
    # Where no link can be made, only moving the file away saves it.
    backup = content_id and ((not doomed and keep(path)) or keep(path, doomed=True))
    if backup:
        channel.send("kept", path=path, content_id=content_id, backup=backup, replaced=replaced)


def entry_of(path: Any, folder: int | None = -1) -> str:
    """The entry that an operation acts on: links are resolved in its folder, but not in its last part."""
    name = os.fsdecode(path).rstrip(os.sep)
    if folder is not None and folder >= 0:
        name = os.path.join(f"/proc/self/fd/{folder}", name)
    return os.path.join(path_of(os.path.dirname(name) or ".") or "", os.path.basename(name))


def _opening(path: Any, mode: Any, flags: int) -> None:
    if flags & os.O_TRUNC and not isinstance(path, int):
        before_overwrite(path_of(path))


def _settle() -> bool:
    """Whether there is any checkpoint for a change of files to bear on."""
    if _busy:
        return False
    for hook in before_change:
        hook()
    return bool(_watched)


def _removing(path: Any, folder: int | None = -1) -> None:
    if _settle() and (name := entry_of(path, folder)) in _watched and not os.path.islink(name):
        _rescue(name, doomed=False, replaced=False)


def _renaming(source: Any, target: Any, source_folder: int = -1, target_folder: int = -1) -> None:
    if not _settle():
        return
    source, target = entry_of(source, source_folder), entry_of(target, target_folder)
    if source == target or not os.path.lexists(source):
        return
    if target in _watched and not os.path.islink(target):
        _rescue(target, doomed=False)
    arrivals = [new for path in _watched if (new := moved(path, source, target)) != path]
    for path in arrivals:
        watch(path)
    if arrivals or os.path.isdir(source):  # another rank may have saved into the folder
        channel.send("moved", source=source, target=target)


def _copying(source: Any, target: Any, *folders: int) -> None:
    if _settle() and (original := path_of(source)) in _watched and (copy := path_of(target)):
        watch(copy)
        channel.send("copied", source=original, target=copy)


def _removing_folder(path: Any, folder: int | None = -1) -> None:
    """The script cannot see our hidden folder, so it must not stand in the way: it moves up a level."""
    doomed = entry_of(path, folder)
    hidden = os.path.join(doomed, HIDDEN)
    if not os.path.isdir(hidden) or os.listdir(doomed):
        return
    with contextlib.suppress(OSError):
        for parent, _, names in os.walk(hidden, topdown=False):
            above = moved(parent, hidden, os.path.join(os.path.dirname(doomed), HIDDEN))
            for name in names:
                os.makedirs(above, PRIVATE, exist_ok=True)
                os.rename(os.path.join(parent, name), os.path.join(above, name))
            os.rmdir(parent)
        channel.send("moved", source=hidden, target=os.path.join(os.path.dirname(doomed), HIDDEN))
