"""Tells which checkpoints are whole, and which of those is the best to resume from. It reads no file."""

import functools
import os
import re
from collections import Counter
from collections.abc import Sequence

from ..probe.protocol.files import is_step_folder
from ..probe.protocol.objects import COPY
from ..system.text import short
from .model import TORN, File, Flaw, FlawKind, Origin, SavedCheckpoint

_INCOMPLETE = Flaw(FlawKind.TORN, "lacks some of its files")
_TEMPORARY = re.compile(r"(^|[._-])(tmp|temp|part(ial)?|incomplete)([._-]|\d*$)|^tmp", re.IGNORECASE)
_SHARD = re.compile(r"rank[-_]?\d", re.IGNORECASE)


@functools.lru_cache(maxsize=1024)
def looks_temporary(path: str) -> bool:
    folder, name = os.path.split(path)
    return bool(_TEMPORARY.search(name) or (is_step_folder(folder) and _TEMPORARY.search(os.path.basename(folder))))


def flaw_of(saved: SavedCheckpoint, every: Sequence[SavedCheckpoint]) -> Flaw | None:
    """Return why a checkpoint cannot be resumed from, as far as is known."""
    sound = {file.path for file in saved.sound_files}
    for file in saved.files:
        missed = not (file.optional or file.path in sound)
        is_gone = missed and file.has_flaw(FlawKind.GONE)
        if is_gone and (_is_second_copy(file, saved.sound_files) or _was_uploaded(file, saved.sound_files)):
            continue
        if file.has_flaw(FlawKind.NAN) or missed or _is_torn_copy(file, saved):
            return file.flaw or TORN
    if not sound or saved.unfinished:
        return TORN
    return saved.flaw or (None if saved.sealed or _is_whole(saved, every) else _INCOMPLETE)


def candidates(every: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """Return the checkpoints that may be good, best first. `every` has them oldest first."""

    def merit(saved: SavedCheckpoint) -> tuple[bool, bool, bool, int, int]:
        final = not any(looks_temporary(file.path) for file in saved.sound_files)
        return saved.by_framework, saved.holds_all_state, final, saved.step, every.index(saved)

    whole = [s for s in every if (s.holds("weights") or s.holds("optimizer")) and not flaw_of(s, every)]
    return sorted((saved for saved in whole if not _is_starting_point(saved)), key=merit, reverse=True)


def work_cut_short(saved: SavedCheckpoint, every: Sequence[SavedCheckpoint]) -> str | None:
    """Return the work that the script does after saves like this one, if it may not have finished it this time."""
    note = saved.note
    if not note or saved.after or saved.sealed or saved.stopped_there or saved.by_framework:
        return None
    # What follows a later save may be the end of the script, unless training has gone on from there.
    alike = (s for s in every if s.note and s.note.site == note.site and (s.after or s.step <= saved.step))
    return next((work for other in alike for work in _work_after(other)), None)


def _work_after(saved: SavedCheckpoint) -> list[str]:
    own = {name for file in saved.files if not file.optional for name in file.names}
    work = [what for what in saved.work_after if what not in own and not looks_temporary(what)]
    if saved.note and saved.after:  # through a handle that it holds open
        work += [path for path, length in saved.after[0].lengths.items() if length != saved.note.lengths.get(path)]
    return [f"the work on {short(what)}" if os.path.isabs(what) else what for what in work]


def _is_starting_point(saved: SavedCheckpoint) -> bool:
    """What was saved before the first step is only where the script starts, as pretrained weights are."""
    before_training = saved.origin is Origin.SAVED and not saved.step and not _was_saved_again(saved)
    return before_training or saved.pretrained


def _was_saved_again(saved: SavedCheckpoint) -> bool:
    """Saves that come round again with no step between show a script that trains in a way that we cannot count."""
    roles = [file.role for file in saved.files if file.content_id and "weights" in file.kinds]
    return len(roles) > len(set(roles))


def _is_whole(saved: SavedCheckpoint, every: Sequence[SavedCheckpoint]) -> bool:
    """Tell whether an attempt's last checkpoint has every file that its like had before."""
    roles = Counter(file.role for file in saved.sound_files if not file.optional)
    earlier = ([f for f in s.files if not f.optional] for s in reversed(every) if s.sealed and s.origin is Origin.SAVED)
    missing = (_missing(files, roles) for files in earlier if any(file.role in roles for file in files))
    if (latest := next(missing, None)) is not None:
        return not (latest and latest.intersection(*missing))  # mostly the latest settles it
    sharded = any(_SHARD.search(os.path.basename(file.path)) for file in saved.sound_files)
    if not saved.stopped_there and any(looks_temporary(file.path) for file in saved.sound_files):
        return False  # it was yet to be renamed
    return saved.holds("weights") and not (sharded and len({rank for rank, _ in roles}) < saved.world_size)


def _missing(earlier: list[File], roles: Counter[tuple[int, str]]) -> set[tuple[int, str]]:
    """Return the roles of which an earlier checkpoint has more files, but for second copies such as latest.pt."""
    present = [file for file in earlier if file.role in roles]
    needed = {file.path: file.role for file in earlier if file.role in roles or not _is_second_copy(file, present)}
    return set(Counter(needed.values()) - roles)


def _is_second_copy(file: File, others: list[File]) -> bool:
    if "optimizer" not in file.kinds:
        return False
    twins = (other for other in others if (other.rank, other.kinds) == (file.rank, file.kinds))
    return any(twin.role != file.role and abs(twin.size - file.size) <= 0.001 * file.size + 2048 for twin in twins)


def _was_uploaded(file: File, others: list[File]) -> bool:
    return any((other.rank, other.kinds, other.size) == (file.rank, file.kinds | {COPY}, file.size) for other in others)


def lacks_none_of(saved: SavedCheckpoint, earlier: SavedCheckpoint) -> bool:
    """Tell whether it has a file for each of the earlier one's, second copies too, so that no more are to come."""
    return not Counter(file.role for file in earlier.sound_files) - Counter(file.role for file in saved.sound_files)


def _is_torn_copy(file: File, saved: SavedCheckpoint) -> bool:
    """Nodes with disks of their own save under the same name. A sound copy on one does not help another."""
    if file.optional or file.sidecar or file.sound or file.has_flaw(FlawKind.GONE):
        return False
    return not any((other.path, other.owner) == (file.path, file.owner) and other.sound for other in saved.files)
