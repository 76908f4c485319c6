"""Which checkpoints exist and which are good. Bookkeeping only: nothing here touches a file."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..probe.files import is_step_folder, moved, size_of

TORN = "was only partly saved"
GONE = "has been changed or removed since it was saved"
SPARES_KEPT = 2  # good checkpoints with spares: the one to resume from, and one to fall back on
_UNCHECKED_KEPT = 2  # when saves outrun the checks, older ones lose their spares unchecked
_MOST_REMEMBERED = 50

_TEMPORARY = re.compile(r"(^|[._-])(tmp|temp|part(ial)?|incomplete)([._-]|\d*$)|^tmp", re.IGNORECASE)
_SHARD = re.compile(r"rank[-_]?\d", re.IGNORECASE)


def pattern_of(path: str) -> str:
    """A name with its numbers taken out, which is what one step's file shares with another's."""
    return re.sub(r"\d+(\.\d+)?", "#", os.path.basename(path))


def looks_temporary(path: str) -> bool:
    folder, name = os.path.split(path)
    return bool(_TEMPORARY.search(name) or (is_step_folder(folder) and _TEMPORARY.search(os.path.basename(folder))))


@dataclass(eq=False)
class File:
    """One version of one file."""

    path: str
    rank: int
    kinds: frozenset[str]  # of "weights", "optimizer", "extra"
    mark: str | None = None  # None until its save has completed
    spare: str | None = None
    other_names: list[str] = field(default_factory=list)  # of copies, and from before a rename
    flaw: str | None = None
    checked: bool = False
    stamp: tuple[int, int] | None = None  # size and mtime when it was checked

    @property
    def names(self) -> list[str]:
        return [self.path, *self.other_names]

    @property
    def size(self) -> int:
        return size_of(self.mark) if self.mark else 0

    @property
    def role(self) -> tuple[int, str]:
        return self.rank, pattern_of(self.path)

    @property
    def optional(self) -> bool:
        """Saved at some steps and not at others, so that no checkpoint is incomplete without it."""
        return "best" in os.path.basename(self.path).lower()


@dataclass(eq=False)
class FileSet:
    """A checkpoint: the files saved at one step, by any ranks."""

    step: int
    attempt: int
    origin: str = "saved"  # or "loaded", by the script of its own accord; or "found", by us on the disk
    world_size: int = 1
    files: list[File] = field(default_factory=list)
    sealed: bool = False  # training went on after it, so no rank has anything left to add
    flaw: str | None = None  # of the set as a whole
    optimizer: dict[str, Any] = field(default_factory=dict)  # the live optimizer, as the probe saw it

    @property
    def sound_files(self) -> list[File]:
        """The latest version of each file that is complete and not known to be bad."""
        return list({file.path: file for file in self.files if file.mark and not file.flaw}.values())

    @property
    def pretrained(self) -> bool:
        """Loaded to start from, not to resume: the script took no optimizer state out of it."""
        return self.origin == "loaded" and not (self.holds("optimizer") and self.optimizer.get("stateful", True))

    def holds(self, kind: str) -> bool:
        return any(kind in file.kinds for file in self.sound_files)

    def path_for(self, rank: int = 0) -> str:
        """What to tell a rank to resume from: a step's own folder, its own shard, or the main file."""
        files = self.sound_files
        main = min(files, key=lambda f: ("weights" not in f.kinds, "optimizer" not in f.kinds, f.optional, f.rank))
        folder = os.path.dirname(main.path)
        if is_step_folder(folder) and sum(os.path.dirname(file.path) == folder for file in files) > 1:
            return folder
        return next((file.path for file in files if file.role == (rank, pattern_of(main.path))), main.path)


class Catalog:
    def __init__(self) -> None:
        self.sets: list[FileSet] = []  # oldest first

    def files(self) -> Iterator[File]:
        """Newest first."""
        return (file for saved in reversed(self.sets) for file in reversed(saved.files))

    def set_at(self, step: int, attempt: int, origin: str = "saved") -> FileSet:
        for saved in self.sets:
            if (saved.step, saved.attempt, saved.origin) == (step, attempt, origin):
                return saved
        self.seal(attempt, before=step)
        self.sets.append(FileSet(step, attempt, origin, sealed=origin != "saved"))
        return self.sets[-1]

    def seal(self, attempt: int, before: float) -> None:
        for saved in self.sets:
            saved.sealed |= saved.attempt == attempt and saved.step < before

    def set_with(self, mark: str | None) -> FileSet | None:
        return next((s for s in reversed(self.sets) if mark and any(f.mark == mark for f in s.files)), None)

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
            file.spare = file.spare and moved(file.spare, source, target)

    def flaw_of(self, saved: FileSet) -> str | None:
        """Why a checkpoint cannot be resumed from, as far as is known without reading it."""
        sound = {file.path for file in saved.sound_files}
        for file in saved.files:
            poisoned = file.flaw is not None and "NaN" in file.flaw
            if poisoned or (file.path not in sound and not file.optional):
                return file.flaw or TORN
        if not sound:
            return TORN
        return saved.flaw or (None if saved.sealed or self._is_whole(saved) else "lacks some of its files")

    def candidates(self) -> list[FileSet]:
        """The checkpoints that may be good, best first."""

        def merit(saved: FileSet) -> tuple[bool, bool, int, int]:
            final = not any(looks_temporary(file.path) for file in saved.sound_files)
            return saved.holds("optimizer"), final, saved.step, self.sets.index(saved)

        found = [s for s in self.sets if (s.holds("weights") or s.holds("optimizer")) and not self.flaw_of(s)]
        # What was saved before the first step is only the script's own starting point, like pretrained weights.
        found = [s for s in found if (s.step or s.origin != "saved") and not s.pretrained]
        return sorted(found, key=merit, reverse=True)

    def good(self) -> list[FileSet]:
        return [saved for saved in self.candidates() if all(file.checked for file in saved.sound_files)]

    def next_to_check(self) -> File | None:
        wanted = [*self.candidates()[:SPARES_KEPT], *reversed(self.sets[-_UNCHECKED_KEPT:])]
        return next((file for saved in wanted for file in saved.sound_files if not file.checked), None)

    def needs_spare(self, spares: int = SPARES_KEPT) -> set[File]:
        kept = [*self.good()[:spares], *self.candidates()[: min(spares, _UNCHECKED_KEPT)], *self.sets[-1:]]
        needed = {file for saved in kept for file in saved.files if not file.flaw}
        # A file that is being overwritten keeps its spare until its successor has proved good.
        settled: set[str] = set()
        overwritten: set[str] = set()
        for file in self.files():
            if file.checked and not file.flaw:
                if file.path in overwritten - settled:
                    needed.add(file)
                settled.add(file.path)
            overwritten.add(file.path)
        return needed

    def forget_old(self) -> None:
        """Flawed sets after the last good one are kept however many: each has to be set aside."""
        kept = self.candidates()[:SPARES_KEPT]
        last_good = self.sets.index(kept[0]) if kept else 0
        old = [s for n, s in enumerate(self.sets[:-_MOST_REMEMBERED]) if n < last_good or not self.flaw_of(s)]
        self.sets = [s for s in self.sets if s not in old or s in kept or any(f.spare for f in s.files)]

    def _is_whole(self, saved: FileSet) -> bool:
        """Whether an attempt's last set has every file that such sets had before."""
        roles = {file.role for file in saved.sound_files if not file.optional}
        earlier = [{f.role for f in s.files if not f.optional} for s in self.sets if s.sealed and s.origin == "saved"]
        if alike := [theirs for theirs in earlier if theirs & roles]:
            return set.intersection(*alike) <= roles
        sharded = any(_SHARD.search(os.path.basename(file.path)) for file in saved.sound_files)
        return saved.holds("weights") and not (sharded and len({rank for rank, _ in roles}) < saved.world_size)
