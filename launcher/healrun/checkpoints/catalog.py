"""Which checkpoints exist and which are good. Bookkeeping only: nothing here touches a file."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..probe.protocol.files import is_step_folder, moved, pattern_of, size_of

TORN = "was only partly saved"
GONE = "has been changed or removed since it was saved"
UNREAD = "0-unread"  # the content id of a sidecar file that may still be open
BACKUPS_KEPT = 2  # good checkpoints with backups: the one to resume from, and one to fall back on
_UNCHECKED_KEPT = 2  # when saves outrun the checks, older ones lose their backups unchecked
_MOST_REMEMBERED = 50

Key = tuple[int, int, str]  # names a FileSet on every node

_TEMPORARY = re.compile(r"(^|[._-])(tmp|temp|part(ial)?|incomplete)([._-]|\d*$)|^tmp", re.IGNORECASE)
_SHARD = re.compile(r"rank[-_]?\d", re.IGNORECASE)


def looks_temporary(path: str) -> bool:
    folder, name = os.path.split(path)
    return bool(_TEMPORARY.search(name) or (is_step_folder(folder) and _TEMPORARY.search(os.path.basename(folder))))


@dataclass(eq=False)
class File:
    """One version of one file."""

    path: str
    rank: int
    kinds: frozenset[str]  # of "weights", "optimizer", "extra"
    content_id: str | None = None  # None until its save has completed
    backup: str | None = None
    other_names: list[str] = field(default_factory=list)  # of copies, and from before a rename
    flaw: str | None = None
    checked: bool = False
    stamp: tuple[int, int] | None = None  # size and mtime when it was checked
    sidecar: bool = False  # written without torch.save
    replaced: bool = False  # the script has begun to put another file in its place
    owner: str = ""  # the node that looks after it, if that is another

    @property
    def names(self) -> list[str]:
        return [self.path, *self.other_names]

    @property
    def size(self) -> int:
        return size_of(self.content_id) if self.content_id else 0

    @property
    def role(self) -> tuple[int, str]:
        return self.rank, pattern_of(self.path)

    @property
    def optional(self) -> bool:
        """Saved at some steps and not at others, so that no checkpoint is incomplete without it."""
        return "best" in os.path.basename(self.path).lower()


@dataclass(eq=False)
class SavedCheckpoint:
    """A checkpoint: the files saved at one step, by any ranks."""

    step: int
    attempt: int
    origin: str = "saved"  # or "loaded", by the script of its own accord; or "found", by us on the disk
    world_size: int = 1
    files: list[File] = field(default_factory=list)
    sealed: bool = False  # training went on after it, so no rank has anything left to add
    background: bool = False  # written by a thread while training went on, so that steps do not seal it
    framework: dict[str, Any] = field(default_factory=dict)  # what an adapter said of it
    saves: dict[int, int] = field(default_factory=dict)  # by rank: one more as a framework's save begins, and ends
    folder: str | None = None  # if it has one to itself
    flaw: str | None = None  # of the set as a whole
    optimizer: dict[str, Any] = field(default_factory=dict)  # the live optimizer, as the probe saw it

    @property
    def key(self) -> Key:
        return self.step, self.attempt, self.origin

    @property
    def own_files(self) -> list[File]:
        return [file for file in self.files if not file.owner]

    @property
    def unfinished(self) -> bool:
        """Whether there is a rank on which the framework's save has not returned."""
        awaited = self.framework.get("every_rank") and 0 < len(self.saves) < self.world_size
        return bool(awaited) or any(count % 2 for count in self.saves.values())

    @property
    def finished_by_all(self) -> bool:
        return bool(self.framework.get("every_rank") and self.saves) and not self.unfinished

    @property
    def sound_files(self) -> list[File]:
        """The latest version of each file that is complete and not known to be bad."""
        return list({file.path: file for file in self.files if file.content_id and not file.flaw}.values())

    @property
    def pretrained(self) -> bool:
        """Loaded to start from, not to resume: the script took no optimizer state out of it."""
        return self.origin == "loaded" and not (self.holds("optimizer") and self.optimizer.get("stateful", True))

    def holds(self, kind: str) -> bool:
        return any(kind in file.kinds for file in self.sound_files)

    def path_for(self, rank: int = 0) -> str:
        """What to tell a rank to resume from: a step's own folder, its own shard, or the main file."""
        if self.framework.get("resume_from"):
            return str(self.framework["resume_from"])
        files = self.sound_files

        def order(f: File) -> tuple[bool, bool, bool, bool, int]:
            return "weights" not in f.kinds, "optimizer" not in f.kinds, f.optional, bool(f.owner), f.rank

        main = min(files, key=order)
        if self.folder and sum(os.path.dirname(file.path) == self.folder for file in files) > 1:
            return self.folder
        return next((file.path for file in reversed(files) if file.role == (rank, pattern_of(main.path))), main.path)


class Catalog:
    def __init__(self) -> None:
        self.sets: list[SavedCheckpoint] = []  # oldest first
        self._candidates: list[SavedCheckpoint] | None = None

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """For a run of questions with no news in between, which then share the work of ranking the checkpoints."""
        self._candidates = self.candidates()
        try:
            yield
        finally:
            self._candidates = None

    def files(self) -> Iterator[File]:
        """Those that this node looks after, newest first."""
        return (file for saved in reversed(self.sets) for file in reversed(saved.own_files))

    def set_at(self, step: int, attempt: int, origin: str = "saved") -> SavedCheckpoint:
        for saved in self.sets:
            if saved.key == (step, attempt, origin):
                return saved
        self.seal(attempt, before=step, background_too=True)
        self.sets.append(SavedCheckpoint(step, attempt, origin, sealed=origin != "saved"))
        return self.sets[-1]

    def add(self, saved: SavedCheckpoint, file: File) -> None:
        if file.sidecar and any(other.path == file.path for other in saved.own_files):
            return
        # Opening a file for torch.save looks like a sidecar at first.
        saved.files = [other for other in saved.files if not (other.content_id == UNREAD and other.path == file.path)]
        saved.files.append(file)
        self._note_folder(saved, file)

    def note_framework_save(self, saved: SavedCheckpoint, rank: int, facts: dict[str, Any]) -> None:
        count = saved.saves.get(rank, 0)
        saved.saves[rank] = count + 1 + (count % 2 != facts["done"])
        # Of two saves at one step, such as last.ckpt beside its epoch's file, the first names the checkpoint.
        if not saved.framework.get("resume_from"):
            saved.framework = facts
        saved.sealed |= saved.finished_by_all
        shared = any(other.framework.get("path") == facts["path"] for other in self.sets if other is not saved)
        if facts["path"] and not shared and not os.path.splitext(facts["path"])[1]:
            saved.folder = facts["path"]

    def seal(self, attempt: int, before: float, background_too: bool = False) -> None:
        for saved in self.sets:
            saved.sealed |= (
                saved.attempt == attempt and saved.step < before and (background_too or not saved.background)
            )

    def _note_folder(self, saved: SavedCheckpoint, file: File) -> None:
        """A name such as runs/42 could be a step's or a whole run's. A second step in it settles that."""
        folder = os.path.dirname(file.path)
        sharing = [
            s for s in self.sets if s.step != saved.step and any(os.path.dirname(f.path) == folder for f in s.files)
        ]
        for other in sharing:
            other.folder = None if other.folder == folder else other.folder
        if not sharing and not file.sidecar and (is_step_folder(folder) or os.path.basename(folder) == str(saved.step)):
            saved.folder = folder

    def set_with(self, content_id: str | None) -> SavedCheckpoint | None:
        return next(
            (s for s in reversed(self.sets) if content_id and any(f.content_id == content_id for f in s.files)), None
        )

    def file_at(self, path: str) -> File | None:
        return next((file for file in self.files() if path in file.names), None)

    def move(self, source: str, target: str) -> None:
        renamed = self.file_at(source)
        if renamed and renamed.path == source:
            renamed.path = target
            renamed.other_names = [n for n in (*renamed.other_names, source) if n != target and not looks_temporary(n)]
        elif renamed:
            renamed.other_names = [moved(name, source, target) for name in renamed.other_names]
        for file in self.files():
            if not renamed:  # a folder
                file.path, *file.other_names = (moved(name, source, target) for name in file.names)
            file.backup = file.backup and moved(file.backup, source, target)
        for saved in self.sets:
            saved.folder = saved.folder and moved(saved.folder, source, target)
            if saved.framework.get("resume_from"):
                saved.framework["resume_from"] = moved(saved.framework["resume_from"], source, target)

    def flaw_of(self, saved: SavedCheckpoint) -> str | None:
        """Why a checkpoint cannot be resumed from, as far as is known without reading it."""
        sound = {file.path for file in saved.sound_files}
        for file in saved.files:
            poisoned = file.flaw is not None and "NaN" in file.flaw
            if poisoned or not (file.optional or file.path in sound) or _torn_copy(file, saved):
                return file.flaw or TORN
        if not sound or saved.unfinished:
            return TORN
        return saved.flaw or (None if saved.sealed or self._is_whole(saved) else "lacks some of its files")

    def candidates(self) -> list[SavedCheckpoint]:
        """The checkpoints that may be good, best first."""
        if self._candidates is not None:
            return self._candidates

        def merit(saved: SavedCheckpoint) -> tuple[bool, bool, bool, int, int]:
            final = not any(looks_temporary(file.path) for file in saved.sound_files)
            return bool(saved.framework.get("by")), saved.holds("optimizer"), final, saved.step, self.sets.index(saved)

        found = [s for s in self.sets if (s.holds("weights") or s.holds("optimizer")) and not self.flaw_of(s)]
        # What was saved before the first step is only the script's own starting point, like pretrained weights.
        found = [s for s in found if (s.step or s.origin != "saved" or _saved_again(s)) and not s.pretrained]
        return sorted(found, key=merit, reverse=True)

    def good(self) -> list[SavedCheckpoint]:
        return [saved for saved in self.candidates() if all(file.checked for file in saved.sound_files)]

    def next_to_check(self) -> File | None:
        wanted = [*self.candidates()[:BACKUPS_KEPT], *reversed(self.sets[-_UNCHECKED_KEPT:])]
        return next((file for saved in wanted for file in saved.sound_files if not (file.checked or file.owner)), None)

    def needs_backup(self, backups: int = BACKUPS_KEPT) -> set[File]:
        kept = [*self.good()[:backups], *self.candidates()[: min(backups, _UNCHECKED_KEPT)], *self.sets[-1:]]
        needed = {file for saved in kept for file in saved.files if not file.flaw}
        # A file that is being overwritten keeps its backup until its successor has proved good.
        settled: set[str] = set()
        overwritten: set[str] = set()
        for file in self.files():
            if file.checked and not file.flaw:
                if file.path not in settled and (file.replaced or file.path in overwritten):
                    needed.add(file)
                settled.add(file.path)
            overwritten.add(file.path)
        return needed

    def forget_old(self) -> None:
        """Flawed sets after the last good one are kept however many: each has to be set aside."""
        kept = self.candidates()[:BACKUPS_KEPT]
        last_good = self.sets.index(kept[0]) if kept else 0
        old = [s for n, s in enumerate(self.sets[:-_MOST_REMEMBERED]) if n < last_good or not self.flaw_of(s)]
        self.sets = [s for s in self.sets if s not in old or s in kept or any(f.backup for f in s.own_files)]

    def _is_whole(self, saved: SavedCheckpoint) -> bool:
        """Whether an attempt's last set has every file that such sets had before."""
        roles = {file.role for file in saved.sound_files if not file.optional}
        earlier = [[f for f in s.files if not f.optional] for s in self.sets if s.sealed and s.origin == "saved"]
        if alike := [files for files in earlier if any(file.role in roles for file in files)]:
            return not set.intersection(*(_missing(files, roles) for files in alike))
        sharded = any(_SHARD.search(os.path.basename(file.path)) for file in saved.sound_files)
        return saved.holds("weights") and not (sharded and len({rank for rank, _ in roles}) < saved.world_size)


def _missing(earlier: list[File], roles: set[tuple[int, str]]) -> set[tuple[int, str]]:
    """The roles of an earlier set that are not among these, leaving out second copies such as latest.pt."""
    present = [file for file in earlier if file.role in roles and "optimizer" in file.kinds]

    def is_copy(file: File) -> bool:
        twins = (other for other in present if (other.rank, other.kinds) == (file.rank, file.kinds))
        return any(abs(twin.size - file.size) <= 0.001 * file.size + 2048 for twin in twins)

    return {file.role for file in earlier if file.role not in roles and not is_copy(file)}


def _torn_copy(file: File, saved: SavedCheckpoint) -> bool:
    """Nodes with disks of their own save under the same name. A sound copy on one does not help another."""
    if file.optional or file.sidecar or (file.content_id and file.flaw in (None, GONE)):
        return False
    return not any((f.path, f.owner) == (file.path, file.owner) and f.content_id and not f.flaw for f in saved.files)


def _saved_again(saved: SavedCheckpoint) -> bool:
    """Saves that come round again with no step between: the script trains in a way that we cannot count."""
    roles = [file.role for file in saved.files if file.content_id and "weights" in file.kinds]
    return len(roles) > len(set(roles))
