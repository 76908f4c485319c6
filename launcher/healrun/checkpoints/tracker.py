"""Follows the job's checkpoints while an attempt runs."""

import time
from collections.abc import Callable

from ..record.bounds import Pace
from .backups import Backups
from .catalog import Catalog
from .checker import Checker
from .model import Origin, SavedCheckpoint

SECONDS_BETWEEN_ENTRIES = 60.0  # in the record, for a long job that saves more often than that
_MOST_LEARNING_RATES = 200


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
        self.learning_rates: dict[int, float] = {}  # by step: the job's first, and those just after each save
        self.training_since = float("inf")  # by the clock that stamps files
        self.version = 0  # rises whenever the catalog may have changed
        self._write = write
        self._best: SavedCheckpoint | None = None  # of those that this job saved and has trained on from
        self._recorded: SavedCheckpoint | None = None
        self._pace: Pace | None = None  # of the record's entries, while an attempt runs

    def begin_attempt(self, number: int) -> None:
        self.attempt = number
        self.base_step = 0
        self._pace = Pace(time.monotonic(), SECONDS_BETWEEN_ENTRIES)
        self.checker.begin_attempt()

    def refresh(self) -> None:
        """Call this after any change to the catalog."""
        self.version += 1
        with self.catalog.unchanging():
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

    def note_step(self, step: int) -> None:
        """A rank is about to make this step, so what it saved before is complete."""
        self.training_since = min(self.training_since, time.time())
        if not all(saved.sealed for saved in self.catalog.checkpoints):
            self.catalog.seal(self.attempt, before=step)
            self.refresh()

    def note_learning_rate(self, step: int, rate: float) -> None:
        self.learning_rates.setdefault(step, rate)
        if len(self.learning_rates) > _MOST_LEARNING_RATES:
            del self.learning_rates[next(old for old in self.learning_rates if old != 1)]

    def seal_all(self) -> None:
        """Every rank of the job has come to its end, so none has anything left to add."""
        self.catalog.seal(self.attempt, before=float("inf"), background_too=True)

    def end_attempt(self, job: str, failed: bool) -> None:
        """Start the last checks. They are over when the checker is no longer busy."""
        self._pace = None
        self.backups.find_unreported(job)
        self.checker.end_attempt(patient=failed)
        self.refresh()

    def _record_best(self, now: float) -> None:
        if self._best and self._best is not self._recorded and (not self._pace or self._pace.take(now)):
            self._recorded = self._best
            self._write("checkpoint", path=self._best.path_for(), step=self._best.step)
