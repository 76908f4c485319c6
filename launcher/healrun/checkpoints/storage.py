"""Everything that the supervisor does to checkpoint files. It deletes only its own backups."""

import contextlib
import glob
import itertools
import os
import shutil

from ..probe.protocol.files import BACKUP_SUFFIX, HIDDEN, PRIVATE, content_id_at, hidden_folder, pattern_of
from .catalog import File
from .formats import flaw_in, holds_optimizer

_LONGEST_POINTER = 4096


def locate(file: File) -> str | None:
    """Where this version's bytes are now."""
    places = (file.backup, *file.names)
    return next((path for path in places if file.content_id and content_id_at(path) == file.content_id), None)


def make_hidden(beside: str, job: str, name: str) -> str:
    hidden = hidden_folder(beside, job)
    for folder in hidden, os.path.join(hidden, name):
        os.makedirs(folder, PRIVATE, exist_ok=True)
    return os.path.join(hidden, name)


def set_aside(path: str, job: str) -> str:
    """Move a file or a step's folder out of the script's sight, and return where it went."""
    folder = make_hidden(path, job, "set-aside")
    name = os.path.basename(path)
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    target = next(os.path.join(folder, n) for n in names if not os.path.lexists(os.path.join(folder, n)))
    os.rename(path, target)
    return target


def put_back(source: str, path: str) -> None:
    """Give `path` the bytes and mtime of `source`, which stays."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        os.link(source, path)
    except OSError:
        partial = os.path.join(os.path.dirname(source), f"{os.path.basename(source)}.copy")
        shutil.copy2(source, partial)  # not straight to `path`, where a crash would leave it torn
        shutil.move(partial, path)


def free_space(path: str) -> float:
    try:
        return shutil.disk_usage(os.path.dirname(path)).free
    except OSError:
        return float("inf")


def backups_in(hidden: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(hidden), f"*{BACKUP_SUFFIX}"))


def release(backup: str) -> None:
    if backup.endswith(BACKUP_SUFFIX):  # a checkpoint that we found on the disk stands as its own backup
        with contextlib.suppress(OSError):
            os.unlink(backup)


def remove_if_empty(hidden: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(hidden)
        os.rmdir(os.path.dirname(hidden))


def repoint(bad: str, good: str | None, job: str) -> None:
    """Make `latest` links and one-line pointer files that name a bad checkpoint name the good one."""
    folder = os.path.dirname(bad)
    for entry in list(os.scandir(folder)):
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
        fresh = os.path.join(folder, f".{entry.name}.healrun")
        if entry.is_symlink():
            os.symlink(spelt, fresh)
        else:
            with open(fresh, "w", errors="surrogateescape", newline="") as file:
                file.write(text.replace(named, spelt))
        os.replace(fresh, entry.path)


def predecessor(damaged: str) -> tuple[str, str] | None:
    """An earlier job's intact checkpoint to take a damaged one's place: its own name, and where it is now."""
    if "rank" in os.path.basename(damaged).lower():
        return None  # a like name could be another rank's shard
    folder = os.path.dirname(damaged)
    found = [(path, path) for path in glob.glob(os.path.join(glob.escape(folder), "*")) if path != damaged]
    for backup in glob.glob(os.path.join(glob.escape(folder), HIDDEN, "*", f"*{BACKUP_SUFFIX}")):
        found.append((os.path.join(folder, os.path.basename(backup).rsplit(".", 2)[0]), backup))
    alike = [pair for pair in found if pattern_of(pair[0]) == pattern_of(damaged) and os.path.isfile(pair[1])]
    older = [pair for pair in alike if os.path.getmtime(pair[1]) <= os.path.getmtime(damaged)]
    for name, place in sorted(older, key=lambda pair: os.path.getmtime(pair[1]), reverse=True):
        if holds_optimizer(place) and not flaw_in(place, saved_whole=False):
            return name, place
    return None
