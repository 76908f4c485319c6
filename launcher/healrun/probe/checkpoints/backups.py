"""Keeps a backup of each checkpoint file, and follows what the script does to the file afterwards.

A backup is a hard link, so it costs no copy. Before an overwrite in place the file's name is unlinked, which
leaves the old bytes to the backup. Where links are not supported the file is renamed away at that moment.
The supervisor decides when a backup is released.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Any

from ..protocol.files import BACKUP_SUFFIX, HIDDEN, PRIVATE, content_id_at, hidden_folder, moved, path_of
from ..protocol.messages import BackedUp, Copied, Moved, Unprotected
from ..runtime import channel, events
from ..runtime.guard import protective
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN

_MOST_WATCHED = 2048


class _State:
    """This holds the checkpoints' files, and those on which we are at work."""

    def __init__(self) -> None:
        self.watched: dict[str, None] = {}  # a set that keeps its order
        self.busy: set[str] = set()  # our own operations raise audit events too


_state = _State()


def install() -> None:
    events.when_plan_is_ready(_watch_those_of_the_plan)
    on_audit("open", _opening, keep_on=True)
    on_audit("os.truncate", _truncating, keep_on=True)
    on_audit("os.remove", _removing, keep_on=True)
    on_audit("os.rename", _renaming, keep_on=True)
    on_audit("os.link", _copying, keep_on=True)
    on_audit("shutil.copyfile", _copying, keep_on=True)
    on_audit("os.rmdir", _removing_folder, keep_on=True)


def _watch_those_of_the_plan() -> None:
    _state.watched.update(dict.fromkeys(PLAN.late["checkpoint_files"]))


def watch(path: str) -> None:
    _state.watched.pop(path, None)
    _state.watched[path] = None
    if len(_state.watched) > _MOST_WATCHED:
        del _state.watched[next(iter(_state.watched))]


def watches(path: str) -> bool:
    return path in _state.watched


def keep(path: str, detach: bool = False) -> str | None:
    """Give the file a backup and return its path. With `detach`, an empty file of the same mode takes its place."""
    if path in _state.busy:
        return None
    _state.busy.add(path)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return None
        folder = hidden_folder(path, PLAN.at_import["job"])
        name = f"{os.path.basename(path)[:150]}.{status.st_ino}-{status.st_mtime_ns}{BACKUP_SUFFIX}"
        backup = os.path.join(folder, name)
        os.makedirs(folder, PRIVATE, exist_ok=True)
        try:
            os.link(path, backup)
        except FileExistsError:
            pass
        except OSError:
            if not detach:
                return None
            os.rename(path, backup)
        if detach:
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
        channel.send(Unprotected(path=path, error=error.strerror))
        return None
    finally:
        _state.busy.discard(path)


@protective
def before_overwrite(target: Any) -> None:
    """The file of this name is about to be overwritten in place."""
    path = path_of(target)
    if not path:
        return
    events.before_overwrite.emit(path)
    if (path in _state.watched or _linked_to_a_backup(path)) and os.access(path, os.W_OK):
        _back_up(path, detach=True)


def _linked_to_a_backup(path: str) -> bool:
    """Tell whether another process has given it a backup. Writing in place would destroy the backup too."""
    try:
        return os.stat(path).st_nlink > 1 and os.path.isdir(hidden_folder(path, PLAN.at_import["job"]))
    except OSError:
        return False


def _back_up(path: str, detach: bool, replaced: bool = True) -> None:
    if path in _state.busy:
        return
    content_id = content_id_at(path)
    # Where no link can be made, only moving the file away saves it.
    backup = content_id and ((not detach and keep(path)) or keep(path, detach=True))
    if content_id and backup:
        channel.send(BackedUp(path=path, content_id=content_id, backup=backup, replaced=replaced))


def entry_of(path: Any, folder: int | None = -1) -> str:
    """Return the entry that an operation acts on. Links are resolved in its folder, but not in its last part."""
    name = os.fsdecode(path).rstrip(os.sep)
    if folder is not None and folder >= 0:
        name = os.path.join(f"/proc/self/fd/{folder}", name)
    return os.path.join(path_of(os.path.dirname(name) or ".") or "", os.path.basename(name))


def _opening(path: Any, mode: Any, flags: int) -> None:
    if flags & os.O_TRUNC and not isinstance(path, int):
        before_overwrite(path)


def _truncating(path: Any, length: int) -> None:
    if not length:
        before_overwrite(path)


def _has_checkpoints() -> bool:
    """Have unfinished saves reported, and tell whether there is any checkpoint for a change of files to bear on."""
    if _state.busy:
        return False
    events.before_file_change.emit()
    return bool(_state.watched)


def _removing(path: Any, folder: int | None = -1) -> None:
    if _has_checkpoints() and (name := entry_of(path, folder)) in _state.watched and not os.path.islink(name):
        _back_up(name, detach=False, replaced=False)


def _renaming(source: Any, target: Any, source_folder: int = -1, target_folder: int = -1) -> None:
    if not _has_checkpoints():
        return
    source = entry_of(source, source_folder)
    target = entry_of(target, target_folder)
    if source == target or not os.path.lexists(source):
        return
    if target in _state.watched and not os.path.islink(target):
        _back_up(target, detach=False)
    arrivals = [new for path in _state.watched if (new := moved(path, source, target)) != path]
    for path in arrivals:
        watch(path)
    if arrivals or os.path.isdir(source):  # another rank may have saved into the folder
        channel.send(Moved(source=source, target=target))


def _copying(source: Any, target: Any, *folders: int) -> None:
    if _has_checkpoints() and (original := path_of(source)) in _state.watched and (copy := path_of(target)):
        watch(copy)
        channel.send(Copied(source=original, target=copy))


def _removing_folder(path: Any, folder: int | None = -1) -> None:
    """The script cannot see our hidden folder, so it must not stand in the way: it moves up a level."""
    removed = entry_of(path, folder)
    hidden = os.path.join(removed, HIDDEN)
    if not os.path.isdir(hidden) or os.listdir(removed):
        return
    with contextlib.suppress(OSError):
        for parent, _, names in os.walk(hidden, topdown=False):
            above = moved(parent, hidden, os.path.join(os.path.dirname(removed), HIDDEN))
            for name in names:
                os.makedirs(above, PRIVATE, exist_ok=True)
                os.rename(os.path.join(parent, name), os.path.join(above, name))
            os.rmdir(parent)
        channel.send(Moved(source=hidden, target=os.path.join(os.path.dirname(removed), HIDDEN)))
