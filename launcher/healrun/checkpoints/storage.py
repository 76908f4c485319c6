"""Every operation of the supervisor on checkpoint files. It deletes only its own backups.

Operations are made in order, off the event loop's thread, and are repeated after a passing error.
Those on a URL are passed on to `objects`.
"""

import contextlib
import errno
import functools
import glob
import itertools
import os
import shutil
import stat
from collections.abc import Callable
from typing import IO, ParamSpec, TypeVar

from ..probe.protocol import files
from ..probe.protocol.files import (
    BACKUP_SUFFIX,
    HIDDEN,
    PRIVATE,
    folders_above,
    is_unsupported,
    pattern_of,
    read_content_id,
)
from ..probe.protocol.objects import is_url
from ..stores.buckets import BUCKETS
from ..system.disk import Worker
from ..system.mounts import is_on_fuse
from ..system.passing_errors import Patience
from . import objects
from .model import File, Stamp

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_LONGEST_POINTER = 4096

worker = Worker()
_patience = Patience()  # its own, which a dead disk under the record or the logs must not use up


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function that touches files, and is safe to repeat."""

    @functools.wraps(function)
    def repeated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return _patience.wait_out(lambda: function(*args, **kwargs))

    return worker.makes(repeated)


def or_none(function: Callable[[str], Result], path: str) -> Result | None:
    """Make an operation whose failure is an answer. Were its error caught inside it, it would not be repeated."""
    try:
        return operation(function)(path)
    except (OSError, ValueError):
        return None


def read(path: str) -> IO[bytes]:
    """This is only for use inside an operation, or on a thread."""
    return open(path, "rb")


def exists(path: str | None) -> bool:
    if path and is_url(path):
        return is_file(path)
    return path is not None and or_none(os.lstat, path) is not None


def is_file(path: str) -> bool:
    if is_url(path):
        return objects.look_or_none(path) is not None
    status = or_none(os.stat, path)
    return status is not None and stat.S_ISREG(status.st_mode)


def is_folder(path: str) -> bool:
    """A store has only objects, and is not asked."""
    status = or_none(os.stat, path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_new(folder: str, since: float) -> bool:
    """Tell whether all that the folder holds was written since then. The working folder is never new."""

    def look(folder: str) -> bool:
        fresh = all(entry.stat(follow_symlinks=False).st_mtime >= since - 1 for entry in os.scandir(folder))
        return fresh and not os.path.samefile(folder, ".")

    return objects.is_new(folder, since) if is_url(folder) else bool(or_none(look, folder))


def stamp(path: str) -> Stamp | None:
    if is_url(path):
        return found.stamp if (found := objects.look_or_none(path)) else None
    status = or_none(os.stat, path)
    return (status.st_size, status.st_mtime_ns) if status else None


def inode(path: str) -> int | None:
    status = or_none(os.stat, path)
    return status.st_ino if status else None


def content_id(path: str) -> str | None:
    return objects.content_id(path) if is_url(path) else or_none(read_content_id, path)


def holds(path: str, file: File) -> bool:
    """Tell whether this version's bytes are at the path."""
    if not file.content_id:
        return False
    return objects.holds(path, file) if is_url(path) else content_id(path) == file.content_id


def is_on_a_mounted_bucket(file: File) -> bool:
    """That is a FUSE mount on which the probe could make no link."""
    has_link = file.backup and not objects.id_in_name(file.backup)
    return not has_link and bool(or_none(is_on_fuse, file.backup or file.path))


def places_of(file: File) -> list[str]:
    return [file.backup, *file.names] if file.backup else file.names


def locate(file: File) -> str | None:
    """Return where this version's bytes are now."""
    path = _place_of_bytes(file)
    if path or not file.content_id or is_url(file.path):
        return path
    _forget_cached_names(places_of(file))
    return _place_of_bytes(file)


def _place_of_bytes(file: File) -> str | None:
    return next((path for path in places_of(file) if holds(path, file)), None)


@operation
def _forget_cached_names(paths: list[str]) -> None:
    """NFS may miss another node's new file for a minute, unless its folder is opened, which asks the server."""
    for folder in sorted({folder for path in paths for folder in folders_above(path)}):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def is_in_place(file: File) -> bool:
    return holds(file.path, file)


def read_error(file: File) -> OSError | None:
    """Return the error that hides a place where the file could be. A place that is simply empty gives none."""
    for path in places_of(file):
        try:
            objects.look(path) if is_url(path) else operation(read_content_id)(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            return error
    return None


@operation
def hidden_folder(beside: str, job: str) -> str:
    return files.hidden_folder(beside, job)


def hidden_folder_if_seen(beside: str, job: str) -> str | None:
    return hidden_folder(beside, job) if is_folder(os.path.dirname(beside)) else None


@operation
def make_hidden(beside: str, job: str, name: str) -> str:
    hidden = hidden_folder(beside, job)
    for folder in () if is_url(hidden) else (hidden, os.path.join(hidden, name)):
        os.makedirs(folder, PRIVATE, exist_ok=True)
    return os.path.join(hidden, name)


def set_aside(path: str, job: str) -> str:
    """Move a file or a step's folder out of the script's sight, and return where it went."""
    if is_url(path):
        return objects.set_aside(path, job)
    target = _free_place(path, job)
    _copy(lambda: move(path, target))
    return target


def move(source: str, target: str) -> None:
    """This copies where it cannot rename. Like `copy_file`, it is not for the event loop's thread."""
    try:
        os.rename(source, target)
    except OSError as error:
        if not is_unsupported(error) and error.errno != errno.EXDEV:
            raise
        if not os.path.isdir(source):
            copy_file(source, target)
            return os.unlink(source)
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            move(os.path.join(source, name), os.path.join(target, name))
        with contextlib.suppress(OSError):  # on a bucket a folder goes with its last file
            os.rmdir(source)


def copy_file(source: str, target: str) -> None:
    shutil.copyfile(source, target, follow_symlinks=False)
    with contextlib.suppress(OSError):  # a mounted bucket keeps no times or modes
        shutil.copystat(source, target, follow_symlinks=False)


def back_up(file: File, job: str) -> tuple[str, str] | None:
    """Copy a file that can have no link. Return its content id and the copy, or None if it is there no more."""
    if is_url(file.path):
        return objects.back_up(file, job)
    if not (file.content_id and is_in_place(file)):
        return None
    backup = objects.name_of_backup(file, file.content_id, job)
    operation(os.makedirs)(os.path.dirname(backup), PRIVATE, exist_ok=True)
    try:
        _copy(lambda: copy_file(file.path, backup))
    except OSError:
        release(backup)
        raise
    return file.content_id, backup


@operation
def is_between_lines(path: str, place: int) -> bool:
    """Tell whether the file is text, and a line begins there."""
    with read(path) as file:
        start = file.seek(max(place - 1, 0))
        around = file.read(1024)
    return b"\0" not in around and (start == place or around.startswith(b"\n"))


def cut_back(path: str, length: int, job: str) -> str:
    """Shorten a file that the script may hold open, and return where a copy of the whole has been set aside."""
    target = _free_place(path, job)
    _copy(lambda: shutil.copy2(path, target))
    operation(os.truncate)(path, length)
    return target


def _copy(call: Callable[[], object]) -> None:
    worker.call(lambda: _patience.wait_out(call), may_be_long=True)


def _free_place(path: str, job: str) -> str:
    folder = make_hidden(path, job, "set-aside")
    name = os.path.basename(path)
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(os.path.join(folder, n) for n in names if not exists(os.path.join(folder, n)))


def put_back(source: str, path: str) -> None:
    """Give `path` the bytes and mtime of `source`, which stays. An object gets a new mtime, and perhaps a new id."""
    if is_url(path):
        return objects.copy(source, path)
    operation(os.makedirs)(os.path.dirname(path), exist_ok=True)
    try:
        operation(os.link)(source, path)
    except OSError:
        partial = os.path.join(os.path.dirname(source), f"{os.path.basename(source)}.copy")
        _copy(lambda: copy_file(source, partial))  # not straight to `path`, where a crash would leave it torn
        _copy(lambda: move(partial, path))


@operation
def free_space(path: str) -> float:
    try:
        return shutil.disk_usage(os.path.dirname(path)).free
    except OSError:
        return float("inf")


def backups_in(hidden: str) -> list[str]:
    if is_url(hidden):
        paths = [url for url in objects.listing(hidden) if os.path.dirname(url) == hidden]
    else:
        paths = or_none(lambda folder: [entry.path for entry in os.scandir(folder)], hidden) or []
    return [path for path in paths if path.endswith(BACKUP_SUFFIX)]


def release(backup: str) -> None:
    """This does not wait for a slow disk, but every later operation comes after it."""
    if not backup.endswith(BACKUP_SUFFIX):  # a checkpoint that we found on the disk stands as its own backup
        return
    if is_url(backup):
        BUCKETS.worker.start(lambda: _remove_or_leave(backup))
    else:
        worker.start(lambda: or_none(os.unlink, backup))


def _remove_or_leave(url: str) -> None:
    """What is left is found at the end of a job that succeeds, or by `healrun checkpoints`."""
    with contextlib.suppress(OSError):
        objects.remove(url)


@operation
def discard(kept: str) -> None:
    """Remove the probe's copy of a file, which has a folder to itself."""
    with contextlib.suppress(OSError):
        os.unlink(kept)
        os.rmdir(os.path.dirname(kept))


def remove_if_empty(hidden: str) -> None:
    """This comes after the releases so far, so they have been made when it returns."""
    if is_url(hidden):
        return BUCKETS.worker.call(lambda: None)  # a store has no empty folders
    or_none(os.rmdir, hidden)
    or_none(_remove_unseen, os.path.dirname(hidden))


def _remove_unseen(hidden: str) -> None:
    """A script may find its latest checkpoint by the time of the folder that holds this one."""
    folder = os.path.dirname(hidden)
    status = os.stat(folder)
    os.rmdir(hidden)
    os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


@operation
def repoint(bad: str, good: str | None, job: str) -> None:
    """Make `latest` links and one-line pointer files that name a bad checkpoint name the good one."""
    folder = os.path.dirname(bad)
    for entry in [entry for entry in os.scandir(folder) if not entry.name.endswith(HIDDEN)]:
        if entry.is_symlink():
            text = os.readlink(entry.path)
        elif entry.is_file() and 0 < entry.stat().st_size < _LONGEST_POINTER:
            with open(entry.path, errors="surrogateescape", newline="") as file:
                text = file.read()
        else:
            continue
        named = text.strip()
        if "\0" in named or bad not in (os.path.realpath(os.path.join(folder, named)), os.path.realpath(named)):
            continue
        if good is None:
            set_aside(entry.path, job)
            continue
        # Spelt as the script spelt it, relative or not.
        spelt = os.path.normpath(os.path.join(os.path.dirname(named), os.path.relpath(good, folder)))
        fresh = os.path.join(folder, f".{entry.name}{HIDDEN}")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(fresh)  # left by a try that failed
        if entry.is_symlink():
            os.symlink(spelt, fresh)
        else:
            with open(fresh, "w", errors="surrogateescape", newline="") as file:
                file.write(text.replace(named, spelt))
        move(fresh, entry.path)


@operation
def older_and_alike(path: str) -> list[tuple[str, str]]:
    """Return the files and backups beside this one that are named like it and no newer, newest first.

    Each comes with its own name, and the place where it is now.
    """
    folder = os.path.dirname(path)
    found = [(other, other) for other in glob.glob(os.path.join(glob.escape(folder), "*")) if other != path]
    for backup in glob.glob(os.path.join(glob.escape(folder), HIDDEN, "*", f"*{BACKUP_SUFFIX}")):
        found.append((os.path.join(folder, os.path.basename(backup).rsplit(".", 2)[0]), backup))
    alike = [(name, place) for name, place in found if pattern_of(name) == pattern_of(path) and is_file(place)]
    older = [(name, place) for name, place in alike if os.path.getmtime(place) <= os.path.getmtime(path)]
    return sorted(older, key=lambda pair: os.path.getmtime(pair[1]), reverse=True)
