"""Keeps a file from before this attempt when the script is about to overwrite or remove it, whatever its format.

These are the files that earlier attempts, or an unfinished job, left behind. In a drill they are also all older ones.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
import zlib
from typing import Any

from ..protocol.files import PRIVATE, folders_above, hidden_folder, is_best_model, is_unsupported
from ..protocol.messages import KeptOriginal, Unprotected
from ..runtime import channel, events
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN
from ..training import outputs
from . import backups, kept_copies, loads, own_work

_NOT_WORTH_KEEPING = re.compile(r"^/(dev|proc|sys)/|/(__pycache__|\.cache|\.healrun)/|\.lock$")
_OF_A_BAD_PATH = (errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP)
_DRILL = PLAN.at_import["drill"]


def install() -> None:
    events.before_overwrite.subscribe(_overwriting, keep_on=True)
    on_audit("os.remove", _removing, keep_on=True)
    on_audit("os.rename", _renaming, keep_on=True)


def _overwriting(path: str) -> None:
    _keep(path, replaced=True, in_place=True)


def _removing(path: Any, folder: int = -1) -> None:
    _keep(backups.entry_of(path, folder))


def _renaming(source: Any, target: Any, source_folder: int = -1, target_folder: int = -1) -> None:
    _keep(backups.entry_of(target, target_folder), replaced=True)
    if _DRILL and not own_work.under_way():  # which also has to undo the rename
        source = backups.entry_of(source, source_folder)
        for path in [source, *(os.path.join(folder, name) for folder, _, names in os.walk(source) for name in names)]:
            _keep(path)


def _keep(path: str, replaced: bool = False, in_place: bool = False) -> None:
    if own_work.under_way() or not PLAN.is_ready or _NOT_WORTH_KEEPING.search(path):
        return
    status = None
    try:
        status = os.lstat(path)
        for_drill = _DRILL is not None and status.st_mtime < _DRILL["began"]
        # Not beside the file, since the script may be about to remove that whole folder.
        kept = _DRILL["folder"] + path if _DRILL and for_drill else _place_for(path, status, replaced)
        if kept and not stat.S_ISDIR(status.st_mode) and not os.path.lexists(kept):
            with own_work.doing():
                os.makedirs(os.path.dirname(kept), exist_ok=True)
                # Before an overwrite in place, `backups` parts the file from the links in a hidden folder above it.
                _copy(path, kept, may_link=not (in_place and for_drill))
                kept_copies.remember(status, kept)
            channel.send(KeptOriginal(path=path, kept=kept, for_drill=for_drill))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        may_be_left = _DRILL or PLAN.late["is_restart"] or path in PLAN.late["left_behind"]["of_other_jobs"]
        if status is None and (error.errno in _OF_A_BAD_PATH or not may_be_left):
            return  # the script meets the same error, or no file is at stake
        channel.send(Unprotected(path=path, error=error.strerror))
        if _DRILL or not PLAN.late["resuming"]:
            os._exit(1)  # the job ends rather than lose the user's file


def _place_for(path: str, status: os.stat_result, replaced: bool) -> str | None:
    """Return where a file is to be kept, or None if it was not left behind, or is not worth keeping."""
    left = PLAN.late["left_behind"]
    is_of_a_job = left["since"] <= status.st_mtime or path in left["of_other_jobs"]
    if not (is_of_a_job and status.st_mtime < left["until"] and stat.S_ISREG(status.st_mode)):
        return None
    name = os.path.basename(path)
    # A resumed script goes on to replace what it has loaded, and to rotate old checkpoints away.
    in_due_course = PLAN.late["resuming"] and not is_best_model(path)
    if not status.st_size or outputs.is_scratch(path) or (in_due_course and (not replaced or loads.was_loaded(path))):
        return None
    folder = left["folder"]
    is_above = os.path.dirname(os.path.dirname(folder)) in folders_above(path)
    if not (is_above and os.access(folder, os.W_OK)) or os.stat(folder).st_dev != status.st_dev:
        folder = hidden_folder(path, PLAN.at_import["job"])
        os.makedirs(folder, PRIVATE, exist_ok=True)
    # Each version of a file has a place, but of those replaced in due course only the first, or they would pile up.
    version = "" if in_due_course else status.st_mtime_ns
    key = f"{zlib.crc32(os.fsencode(f'{path}{version}')):08x}"
    return os.path.join(folder, "set-aside", key, name)


def _copy(path: str, kept: str, may_link: bool) -> None:
    with contextlib.suppress(OSError):
        if may_link:
            return os.link(path, kept, follow_symlinks=False)
    partial = f"{kept}.{os.getpid()}"
    try:
        shutil.copy2(path, partial, follow_symlinks=False)
        if not os.path.lexists(kept):  # else another rank was first, and may have begun to overwrite what we read
            os.replace(partial, kept)
    except OSError as error:
        if not is_unsupported(error):
            raise
        shutil.copyfile(path, kept, follow_symlinks=False)  # a mounted bucket shows a file only once it is whole
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
