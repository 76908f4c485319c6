"""Follows the job's checkpoints while an attempt runs."""

import time
from collections.abc import Callable

from ..probe.protocol.note import Note
from ..record.bounds import Pace
from ..stores.buckets import BUCKETS
from .backups import Backups
from .catalog import Catalog
from .checker import Checker
from .model import Origin, SavedCheckpoint

SECONDS_BETWEEN_ENTRIES = 60.0  # in the record, for a long job that saves more often than that
_MOST_NOTES = 64  # a save in the background may be heard of many steps later
_NEWEST = 4


class Tracker:
    """After each change to the catalog, the tracker has new files checked, prunes the backups and records the best."""

    def __init__(
        self,
        catalog: Catalog,
        backups: Backups,
        call_soon: Callable[[Callable[[], None]], None],
        write: Callable[..., None],
    ) -> None:
        self.catalog = catalog
        self.backups = backups
        self.checker = Checker(catalog, call_soon, self.refresh)
        self.attempt = 1
        self.chosen: SavedCheckpoint | None = None  # for this attempt to resume from
        self.base_step = 0  # of the checkpoint that it did load
        self.first_note: Note | None = None  # from before the job's first update
        self.takes_notes = False  # rank 0 is on this node
        self.training_since = float("inf")  # by the clock that stamps files
        self.version = 0  # rises whenever the catalog may have changed
        self._write = write
        self._notes: dict[int, Note] = {}  # of this attempt, by the step that they came before
        self._resumed_note: Note | None = None
        self._best: SavedCheckpoint | None = None  # of those that this job saved and has trained on from
        self._recorded: SavedCheckpoint | None = None
        self._pace: Pace | None = None  # of the record's entries, while an attempt runs

    @property
    def settled_best(self) -> SavedCheckpoint | None:
        """Return the best checkpoint, if this job has saved it and has trained on."""
        return self._best

    def begin_attempt(self, number: int) -> None:
        BUCKETS.wait_out_outages(False)
        self.attempt = number
        self.base_step = 0
        self.takes_notes = False
        self._notes = {}
        self._resumed_note = None
        self._pace = Pace(time.monotonic(), SECONDS_BETWEEN_ENTRIES)
        self.backups.before_leap = None
        self.checker.begin_attempt()

    def refresh(self) -> None:
        """Call this after any change to the catalog."""
        self.version += 1
        for saved in self.catalog.checkpoints[-_NEWEST:]:
            if saved.attempt == self.attempt and saved.step + 1 in self._notes:
                notes = tuple(filter(None, (self._notes.get(saved.step + number) for number in (1, 2))))
                if len(notes) > len(saved.after):  # each change has the checkpoints ranked again
                    self.catalog.set_notes_after(saved, notes)
        self.backups.prune()
        best = self.catalog.best()
        self._best = best if best and best.sealed and best.origin is Origin.SAVED else None
        self._record_best(time.monotonic())
        self.checker.check_next()
        self.catalog.forget_old()

    def poll(self, steps: int, now: float) -> None:
        self._record_best(now)
        if self.backups.all_nodes_know_best(steps, now):
            self.refresh()

    def note_resume(self, source: SavedCheckpoint) -> None:
        self.base_step = source.step
        self._resumed_note = source.latest_note

    def in_the_job(self, note: Note, later_process: bool) -> Note:
        """Return rank 0's note with its run counted from the start of the job, and not of its process."""
        self.takes_notes = True
        resumed = self._resumed_note or Note()
        first_labels = resumed.first_labels or (self.first_note or note).labels
        labels = {name: value for name, value in note.labels.items() if not (later_process and name == "optimizer")}
        return note._replace(run=resumed.run + later_process + note.run, labels=labels, first_labels=first_labels)

    def note_step(self, step: int, note: Note | None) -> None:
        """A rank is about to make this step, so what it saved before is complete. Only rank 0 has a note."""
        self.training_since = min(self.training_since, time.time())
        if note:
            self._notes = dict([*self._notes.items(), (step, note)][-_MOST_NOTES:])
            self.first_note = self.first_note or (note if step == 1 else None)
        self.catalog.seal(self.attempt, before=step)

    def seal_all(self) -> None:
        """Every rank of the job has come to its end, so none has anything left to add."""
        self.catalog.seal(self.attempt, before=float("inf"), background_too=True)

    def end_attempt(self, job: str, failed: bool) -> None:
        """Start the last checks. They are over when the checker is no longer busy."""
        self._pace = None
        BUCKETS.wait_out_outages(failed)
        self.backups.find_unreported(job)
        self.checker.end_attempt(patient=failed)
        self.refresh()

    def _record_best(self, now: float) -> None:
        if self._best and self._best is not self._recorded and (not self._pace or self._pace.take(now)):
            self._recorded = self._best
            self._write("checkpoint", path=self._best.path_for(), step=self._best.step)
