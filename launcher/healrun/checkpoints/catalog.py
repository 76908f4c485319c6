"""Keeps the list of the job's checkpoints. Nothing here touches a file."""

import functools
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

from ..probe.protocol.files import is_step_folder, moved
from ..probe.protocol.messages import FrameworkSave
from ..probe.protocol.note import Note
from ..probe.protocol.objects import is_url
from . import ranking
from .model import TORN, File, Flaw, FlawKind, Origin, SavedCheckpoint, Stamp, State

BEST_KEPT = 2  # good checkpoints that are looked after: the one to resume from, and one to fall back on
_MOST_REMEMBERED = 50
_MOST_WORK_NOTED = 32

Method = TypeVar("Method", bound=Callable[..., Any])


def _changes(method: Method) -> Method:
    """Ranking the checkpoints is most of the supervisor's work, so it is done again only after such a method."""

    @functools.wraps(method)
    def changing(catalog: "Catalog", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(catalog, *args, **kwargs)
        finally:
            catalog._candidates = None
            catalog._good = None

    return cast(Method, changing)


class Catalog:
    """The catalog knows every checkpoint and its state. All changes to a checkpoint or a file go through it."""

    def __init__(self) -> None:
        self.checkpoints: list[SavedCheckpoint] = []  # oldest first
        self._candidates: list[SavedCheckpoint] | None = None  # these two last until the next change
        self._good: list[SavedCheckpoint] | None = None

    # Questions.

    def state(self, saved: SavedCheckpoint) -> State:
        if self.flaw_of(saved):
            writing = not saved.sealed and any(file.state is State.WRITING for file in saved.files)
            return State.WRITING if writing else State.BAD
        return State.GOOD if all(file.state is State.GOOD for file in saved.sound_files) else State.UNCHECKED

    def flaw_of(self, saved: SavedCheckpoint) -> Flaw | None:
        return ranking.flaw_of(saved, self.checkpoints)

    def candidates(self) -> list[SavedCheckpoint]:
        """Return the checkpoints that may be good, best first."""
        if self._candidates is None:
            self._candidates = ranking.candidates(self.checkpoints)
        return self._candidates

    def best_candidate(self) -> SavedCheckpoint | None:
        return next(iter(self.candidates()), None)

    def good(self) -> list[SavedCheckpoint]:
        """Return those that can be resumed from, best first."""
        if self._good is None:
            self._good = [saved for saved in self.candidates() if self.state(saved) is State.GOOD]
        return self._good

    def best(self) -> SavedCheckpoint | None:
        return next(iter(self.good()), None)

    @property
    def best_step(self) -> int:
        return best.step if (best := self.best()) else 0

    @property
    def progress(self) -> int:
        """Return the step of the best checkpoint that has taken the job further."""
        return next((saved.step for saved in self.good() if not saved.repeats), 0)

    def files(self) -> Iterator[File]:
        """Yield the files that this node looks after, newest first."""
        return (file for saved in reversed(self.checkpoints) for file in reversed(saved.own_files))

    def file_at(self, path: str) -> File | None:
        return next((file for file in self.files() if path in file.names), None)

    def checkpoint_with(self, content_id: str | None) -> SavedCheckpoint | None:
        found = (s for s in reversed(self.checkpoints) if any(file.content_id == content_id for file in s.files))
        return next(found, None) if content_id else None

    # Saves.

    @_changes
    def checkpoint_at(
        self, step: int, attempt: int, origin: Origin = Origin.SAVED, world_size: int | None = None
    ) -> SavedCheckpoint:
        """Return the checkpoint of this step, which is begun if there is none."""
        saved = next((saved for saved in self.checkpoints if saved.key == (step, attempt, origin)), None)
        if saved is None:
            self.seal(attempt, before=step, background_too=True)
            saved = SavedCheckpoint(step, attempt, origin, sealed=origin is not Origin.SAVED)
            self.checkpoints.append(saved)
        saved.world_size = world_size or saved.world_size
        return saved

    @_changes
    def add(self, saved: SavedCheckpoint, file: File, background: bool = False) -> None:
        if file.sidecar and any(other.path == file.path for other in saved.own_files):
            return
        # Opening a file for torch.save looks like a sidecar at first.
        saved.files = [other for other in saved.files if not (other.is_unread_sidecar and other.path == file.path)]
        saved.files.append(file)
        if file.optional and len(saved.files) > 1:
            self.note_work_after(saved, file.path)
        elif not file.sidecar:
            saved.work_after = ()  # it came before this file, so a resume does not skip it
        saved.background |= background
        if saved.origin is Origin.SAVED:
            self._note_folder(saved, file)

    @_changes
    def add_damaged(self, path: str, attempt: int, flaw: Flaw) -> None:
        """Take note of a bad file that this job did not save, so that it is set aside."""
        step = max((saved.step for saved in self.checkpoints), default=0)
        file = File(path, 0, frozenset(), State.BAD, flaw)
        self.checkpoints.append(SavedCheckpoint(step, attempt, Origin.FOUND, files=[file]))

    @_changes
    def set_note(self, saved: SavedCheckpoint, note: Note | None) -> None:
        saved.note = note

    @_changes
    def set_notes_after(self, saved: SavedCheckpoint, notes: tuple[Note, ...]) -> None:
        saved.after = notes

    @_changes
    def note_work_after(self, saved: SavedCheckpoint, what: str) -> None:
        saved.work_after = tuple(dict.fromkeys((*saved.work_after, what)))[:_MOST_WORK_NOTED]

    @_changes
    def note_repeat(self, saved: SavedCheckpoint) -> None:
        saved.repeats = True

    @_changes
    def note_stopped_there(self, saved: SavedCheckpoint) -> None:
        saved.stopped_there = True

    @_changes
    def end_save(self, file: File, content_id: str | None, backup: str | None) -> None:
        """With no content id, the save has failed."""
        file.content_id = content_id
        file.backup = backup
        if file.state is State.WRITING and content_id:
            file.state = State.UNCHECKED
        elif file.state is State.WRITING:
            self.reject_file(file, TORN)

    @_changes
    def note_framework_save(self, saved: SavedCheckpoint, rank: int, save: FrameworkSave) -> None:
        count = saved.saves.get(rank, 0)
        under_way = count % 2 == 1
        saved.saves[rank] = count + (1 if under_way == save.done else 2)  # else its other half was never told
        # Of two saves at one step, such as last.ckpt beside its epoch's file, the first names the checkpoint.
        if not saved.resume_from:
            saved.framework = save
        saved.sealed |= saved.finished_by_all
        shared = any(s.framework and s.framework.path == save.path for s in self.checkpoints if s is not saved)
        if save.path and not shared and not os.path.splitext(save.path)[1]:
            saved.folder = save.path

    @_changes
    def seal(self, attempt: int, before: float, background_too: bool = False) -> None:
        for saved in self.checkpoints:
            if saved.attempt == attempt and saved.step < before and (background_too or not saved.background):
                saved.sealed = True

    # What the script does to a file afterwards.

    @_changes
    def move(self, source: str, target: str) -> None:
        renamed = self.file_at(source)
        if renamed and renamed.path == source:
            names = (*renamed.other_names, source)
            renamed.path = target
            renamed.other_names = [name for name in names if name != target and not ranking.looks_temporary(name)]
        elif renamed:
            renamed.other_names = [moved(name, source, target) for name in renamed.other_names]
        for file in self.files():
            if not renamed:  # a folder
                file.path, *file.other_names = (moved(name, source, target) for name in file.names)
            file.backup = file.backup and moved(file.backup, source, target)
        for saved in self.checkpoints:
            self.move_names(saved, source, target)

    @_changes
    def rename_object(self, file: File, copy: File) -> None:
        """The copy stands for the file from now on. It may have another ETag."""
        file.path = copy.path
        file.content_id = copy.content_id
        file.stamp = copy.stamp
        if file.sound:
            file.state = copy.state
            file.flaw = copy.flaw

    @_changes
    def move_names(self, saved: SavedCheckpoint, source: str, target: str) -> None:
        saved.folder = saved.folder and moved(saved.folder, source, target)
        if saved.framework and saved.resume_from:
            saved.framework = saved.framework._replace(resume_from=moved(saved.resume_from, source, target))

    @_changes
    def copy(self, source: str, target: str) -> None:
        if (file := self.file_at(source)) and target not in file.names:
            file.other_names.append(target)

    @_changes
    def note_replaced(self, file: File, replaced: bool = True) -> None:
        file.replaced = replaced

    @_changes
    def set_backup(self, file: File, backup: str | None) -> None:
        file.backup = backup

    # Verdicts.

    @_changes
    def identify(self, file: File, content_id: str | None, stamp: Stamp | None) -> None:
        """This is for a sidecar or an object, which the probe cannot identify."""
        file.content_id = content_id
        file.stamp = stamp

    @_changes
    def accept_file(self, file: File, stamp: Stamp | None) -> None:
        if file.state is State.UNCHECKED:
            file.state = State.GOOD
            file.stamp = stamp

    @_changes
    def reject_file(self, file: File, flaw: Flaw) -> None:
        file.state = State.BAD
        file.flaw = flaw

    @_changes
    def check_again(self, file: File) -> None:
        file.state = State.UNCHECKED
        file.flaw = None

    @_changes
    def reject(self, saved: SavedCheckpoint, flaw: Flaw) -> None:
        saved.flaw = flaw

    @_changes
    def take_back_passed_over(self) -> None:
        for saved in self.checkpoints:
            if saved.flaw and saved.flaw.kind is FlawKind.PASSED_OVER:
                saved.flaw = None

    @_changes
    def accept(self, saved: SavedCheckpoint) -> None:
        """Take another node's word that the checkpoint is whole."""
        saved.flaw = None
        saved.sealed = True

    # Other nodes.

    @_changes
    def merge(self, theirs: SavedCheckpoint, owner: str) -> None:
        """Take in another node's part of a checkpoint, in place of what it said of that before."""
        ours = next((saved for saved in self.checkpoints if saved.key == theirs.key), None)
        if ours is None:
            ours = SavedCheckpoint(*theirs.key)
            earlier = [n for n, s in enumerate(self.checkpoints) if (s.attempt, s.step) <= (ours.attempt, ours.step)]
            self.checkpoints.insert(earlier[-1] + 1 if earlier else 0, ours)
        ours.files = [*theirs.files, *(file for file in ours.files if file.owner != owner)]
        ours.world_size = max(ours.world_size, theirs.world_size)
        ours.saves = {n: max(ours.saves.get(n, 0), theirs.saves.get(n, 0)) for n in ours.saves | theirs.saves}
        ours.background |= theirs.background
        ours.flaw = ours.flaw or theirs.flaw
        ours.note = theirs.note or ours.note
        ours.after = max(ours.after, theirs.after, key=len)
        ours.work_after = theirs.work_after or ours.work_after
        ours.repeats |= theirs.repeats
        ours.stopped_there |= theirs.stopped_there
        if not ours.own_files or not ours.resume_from:
            ours.framework = theirs.framework if theirs.resume_from else ours.framework or theirs.framework
        ours.folder = (ours.folder or theirs.folder) if ours.own_files else theirs.folder
        ours.sealed |= theirs.sealed or ours.finished_by_all

    @_changes
    def take_over(self, owners: Collection[str]) -> None:
        """Look after the files of these nodes from now on."""
        for file in (file for saved in self.checkpoints for file in saved.files if file.owner in owners):
            file.owner = ""

    @_changes
    def replace_all(self, checkpoints: Collection[SavedCheckpoint]) -> None:
        self.checkpoints = list(checkpoints)

    # Forgetting.

    @_changes
    def forget(self, checkpoints: Collection[SavedCheckpoint]) -> None:
        self.checkpoints = [saved for saved in self.checkpoints if saved not in checkpoints]

    @_changes
    def forget_files(self, saved: SavedCheckpoint, unwanted: Callable[[File], bool]) -> None:
        saved.files = [file for file in saved.files if not unwanted(file)]

    @_changes
    def forget_unfinished(self, saved: SavedCheckpoint) -> None:
        """The checkpoint was whole before these further saves began, and an upload that is cut off changes nothing."""
        self.forget_files(saved, lambda file: is_url(file.path) and not file.owner and not file.content_id)
        saved.saves = {rank: count + count % 2 for rank, count in saved.saves.items()}

    def forget_old(self) -> None:
        """Bad checkpoints after the last good one are kept however many, since each has to be set aside."""
        kept = self.candidates()[:BEST_KEPT]
        last_good = self.checkpoints.index(kept[0]) if kept else 0
        old = [s for n, s in enumerate(self.checkpoints[:-_MOST_REMEMBERED]) if n < last_good or not self.flaw_of(s)]
        if unneeded := [s for s in old if s not in kept and not any(file.backup for file in s.own_files)]:
            self.forget(unneeded)

    def _note_folder(self, saved: SavedCheckpoint, file: File) -> None:
        """A name such as runs/42 could be a step's or a whole run's. A second step in it settles that."""
        folder = os.path.dirname(file.path)
        others = (other for other in self.checkpoints if other.step != saved.step)
        sharing = [other for other in others if any(os.path.dirname(f.path) == folder for f in other.files)]
        for other in sharing:
            if other.folder == folder:
                other.folder = None
        named_for_a_step = is_step_folder(folder) or os.path.basename(folder) == str(saved.step)
        if named_for_a_step and not sharing and not file.sidecar:
            saved.folder = folder
