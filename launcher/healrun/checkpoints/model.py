"""What is known of a checkpoint and its files. Any module may read these, and only the Catalog changes them."""

import os
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ..probe.protocol.files import pattern_of, size_of
from ..probe.protocol.messages import FrameworkSave
from ..probe.protocol.note import Note
from ..probe.protocol.objects import COPY


class State(Enum):
    """This says how far a file, or a whole checkpoint, has come on its way to being trusted."""

    WRITING = "writing"
    UNCHECKED = "unchecked"
    GOOD = "good"
    BAD = "bad"


class Origin(Enum):
    """This says how healrun came to know of a checkpoint."""

    SAVED = "saved"  # by this job
    LOADED = "loaded"  # by the script, of its own accord
    FOUND = "found"  # by healrun, on the disk


class FlawKind(Enum):
    """These are the reasons why a file or a checkpoint can be bad."""

    TORN = "torn"  # its save did not complete
    GONE = "gone"  # the script has changed or removed it
    UNREADABLE = "unreadable"  # its bytes may be sound
    DAMAGED = "damaged"
    NAN = "nan"
    ROLLED_BACK = "rolled_back"  # a remedy has ruled it out
    PASSED_OVER = "passed_over"  # it is sound, but a resume from it would not be right


class Flaw(NamedTuple):
    """This is what is wrong with a file or a checkpoint."""

    kind: FlawKind
    text: str  # to follow the word "it"


TORN = Flaw(FlawKind.TORN, "was only partly saved")
GONE = Flaw(FlawKind.GONE, "has been changed or removed since it was saved")


def passed_over(why: str) -> Flaw:
    return Flaw(FlawKind.PASSED_OVER, f"was passed over, since {why}")


Key = tuple[int, int, Origin]  # the step and the attempt too. It names a checkpoint on every node
Stamp = tuple[int, int]  # a file's size and mtime


@dataclass(eq=False)
class File:
    """This is one version of one file of a checkpoint."""

    path: str
    rank: int
    kinds: frozenset[str]  # of "weights", "optimizer", "place" and "extra", and COPY
    state: State = State.WRITING
    flaw: Flaw | None = None  # if it is BAD
    content_id: str | None = None  # None until its save has completed, or a sidecar has been read
    backup: str | None = None
    other_names: list[str] = field(default_factory=list)  # of copies, and from before a rename
    stamp: Stamp | None = None  # when it was checked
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
        """Tell whether it is a copy, or saved only at some steps, so that no checkpoint is incomplete without it."""
        return COPY in self.kinds or "best" in os.path.basename(self.path).lower()

    @property
    def sound(self) -> bool:
        """Tell whether it is complete, and not known to be bad."""
        return self.state in (State.UNCHECKED, State.GOOD)

    @property
    def was_sound(self) -> bool:
        """Tell whether nothing is wrong with it, except perhaps that it is out of reach now."""
        return self.sound or self.has_flaw(FlawKind.GONE, FlawKind.UNREADABLE)

    @property
    def is_unread_sidecar(self) -> bool:
        """Tell whether it is a sidecar that may still be open. Nothing says when the script closes one."""
        return self.sidecar and self.sound and self.content_id is None

    def has_flaw(self, *kinds: FlawKind) -> bool:
        return self.flaw is not None and self.flaw.kind in kinds


@dataclass(eq=False)
class SavedCheckpoint:
    """This is a checkpoint: the files that were saved at one step, by any ranks."""

    step: int
    attempt: int
    origin: Origin = Origin.SAVED
    world_size: int = 1
    files: list[File] = field(default_factory=list)
    sealed: bool = False  # training went on after it, so no rank has anything left to add
    background: bool = False  # written by a thread while training went on, so that steps do not seal it
    framework: FrameworkSave | None = None  # what an adapter said of it
    saves: dict[int, int] = field(default_factory=dict)  # by rank: one more as a framework's save begins, and ends
    folder: str | None = None  # if it has one to itself
    flaw: Flaw | None = None  # of the checkpoint as a whole
    note: Note | None = None  # of the training's state at the save, on rank 0
    after: tuple[Note, ...] = ()  # and before each of the next two updates, as far as they were reached
    work_after: tuple[str, ...] = ()  # what the script began between this save and its next step
    repeats: bool = False  # the script has only come back to where it was, so this is no progress
    stopped_there: bool = False  # the script saved it on a signal, and ended by itself

    @property
    def key(self) -> Key:
        return self.step, self.attempt, self.origin

    @property
    def own_files(self) -> list[File]:
        return [file for file in self.files if not file.owner]

    @property
    def has_unreadable_file(self) -> bool:
        return any(file.has_flaw(FlawKind.UNREADABLE) for file in self.files)

    @property
    def sound_files(self) -> list[File]:
        """Return the latest version of each file that is complete and not known to be bad."""
        return list({file.path: file for file in self.files if file.sound}.values())

    @property
    def resume_from(self) -> str | None:
        return self.framework.resume_from if self.framework else None

    @property
    def unfinished(self) -> bool:
        """Tell whether there is a rank on which the framework's save has not returned."""
        awaited = self._on_every_rank and 0 < len(self.saves) < self.world_size
        return awaited or any(count % 2 for count in self.saves.values())

    @property
    def finished_by_all(self) -> bool:
        return self._on_every_rank and bool(self.saves) and not self.unfinished

    @property
    def pretrained(self) -> bool:
        """Tell whether it was loaded to start from, not to resume: the script took no optimizer state out of it."""
        state_dropped = self.note is not None and self.note.stateful is False
        return self.origin is Origin.LOADED and (state_dropped or not self.holds("optimizer"))

    @property
    def _on_every_rank(self) -> bool:
        return self.framework is not None and self.framework.every_rank

    @property
    def by_framework(self) -> bool:
        """Tell whether a framework that owns the training loop saved it."""
        return bool(self.framework and self.framework.by)

    @property
    def latest_note(self) -> Note | None:
        """Return the note that the first update after a resume is compared with."""
        return self.after[0] if self.after else self.note

    @property
    def holds_all_state(self) -> bool:
        """Plain SGD has none but the weights and the place in the data."""
        note = self.note
        has_none = note is not None and note.stateful is False and not note.with_state
        with_place = any("place" in file.kinds and not file.optional for file in self.sound_files)
        return self.holds("optimizer") or (has_none and with_place)

    def holds(self, kind: str) -> bool:
        return any(kind in file.kinds for file in self.sound_files)

    def path_for(self, rank: int = 0) -> str:
        """Return what a rank is to resume from: a step's own folder, its own shard, or the main file."""
        if self.resume_from:
            return self.resume_from
        files = self.sound_files

        def order(f: File) -> tuple[bool, bool, bool, bool, int]:
            return "weights" not in f.kinds, "optimizer" not in f.kinds, f.optional, bool(f.owner), f.rank

        main = min(files, key=order)
        if self.folder and sum(os.path.dirname(file.path) == self.folder for file in files) > 1:
            return self.folder
        return next((file.path for file in reversed(files) if file.role == (rank, pattern_of(main.path))), main.path)
