"""Finds the jobs that have run in a folder, and tells whether one of them still does."""

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ..checkpoints.catalog import Catalog
from ..checkpoints.model import SavedCheckpoint
from ..probe.protocol.files import HIDDEN
from ..record import journal
from ..record.report import build_report
from ..slurm import commands
from ..system.errors import UsageError
from . import state_file
from .state_file import SavedJob

_MOST_READ = 50  # of the latest jobs, so that a folder with thousands does not slow each start
_WAITING_IN_SLURM = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "SUSPENDED")


class Life(Enum):
    """This says whether any node of a job still runs."""

    ENDED = "ended"
    UNSURE = "unsure"  # a node on another host gave a sign of life not long ago
    RUNNING = "running"


@dataclass(frozen=True)
class PastJob:
    """This is a job that has a record in the folder, with the state that it left."""

    record: Path
    saved: SavedJob | None = None  # None if it left none that can be read
    written: float = 0.0  # when
    damage: str = ""  # why its state cannot be read

    @property
    def id(self) -> str:
        return self.record.name

    @property
    def has_moved(self) -> bool:
        """Tell whether the folder was moved or copied, so that the state names the files of another."""
        with contextlib.suppress(OSError):
            return bool(self.saved and not os.path.samefile(self.saved.folder, self.record.parent.parent))
        return True

    @property
    def catalog(self) -> Catalog:
        catalog = Catalog()
        catalog.replace_all(self.saved.snapshot.checkpoints if self.saved else [])
        return catalog

    @property
    def best(self) -> SavedCheckpoint | None:
        """Return the checkpoint that it would go on from. A lost job may not have got round to checking any."""
        catalog = self.catalog
        return catalog.best() or catalog.best_candidate()


def latest(folder: Path, command: str = "*") -> Iterator[PastJob]:
    """Yield the jobs of this command that have left a state, the one that ran last first."""
    records = dict.fromkeys(path.parent for _, path in _newest_first(folder / HIDDEN, f"*/{_pattern(command)}"))
    return (read(record) for record in itertools.islice(records, _MOST_READ))


def every(folder: Path) -> list[PastJob]:
    """Return all jobs with a record here, the one that ran last first."""
    patterns = "*/journal-*.jsonl", f"*/{_pattern('*')}"
    records = {path.parent for pattern in patterns for _, path in _newest_first(folder / HIDDEN, pattern)}
    return sorted(map(read, records), key=lambda job: (job.written, job.id), reverse=True)


def read(record: Path) -> PastJob:
    """Each node that has led has left a file. One that was replaced while it slept may have written last."""
    found = []
    for written, path in _newest_first(record, _pattern("*")):
        try:
            found.append(PastJob(record, state_file.read(path), written))
        except (OSError, ValueError, RecursionError) as error:
            found.append(PastJob(record, None, written, f"{path} cannot be read: {error}"))

    def reach(job: PastJob) -> tuple[bool, int]:
        return (job.saved.succeeded, job.saved.snapshot.state.attempt) if job.saved else (False, 0)

    return max(found, key=reach, default=PastJob(record))


def life_of(job: PastJob) -> Life:
    lives = {_life_of_node(path) for path in job.record.glob("journal-*.jsonl")}
    if Life.RUNNING in lives or _waits_in_slurm(job):
        return Life.RUNNING
    return Life.UNSURE if Life.UNSURE in lives else Life.ENDED


def wait_until_sure(job: PastJob) -> Life:
    """A node on another host lives if its status file changes, and is dead once that is old enough."""
    deadline = time.monotonic() + journal.SECONDS_OF_SILENCE  # the file server's clock may be ahead
    first = _newest_first(job.record, "status-*.json")
    while (life := life_of(job)) is Life.UNSURE and time.monotonic() < deadline:
        if set(_newest_first(job.record, "status-*.json")) - set(first):
            return Life.RUNNING
        time.sleep(1)
    return Life.RUNNING if life is Life.RUNNING else Life.ENDED


def _life_of_node(path: Path) -> Life:
    host = socket.gethostname()
    signs = [_mtime(path), _mtime(journal.status_beside(path))]
    is_recent = time.time() - max(signs) < journal.SECONDS_OF_SILENCE
    if not is_recent and not path.name.startswith(f"journal-{host.partition('.')[0]}"):
        return Life.ENDED  # with no need to read it. One of this host may only be paused
    try:
        report = build_report(journal.read(path))
    except UsageError:  # a full disk may have left it empty
        return Life.UNSURE if is_recent else Life.ENDED
    if report["outcome"] != "running":
        return Life.ENDED
    if report["host"] == host:  # the report has looked for its process
        return Life.RUNNING
    return Life.UNSURE if is_recent else Life.ENDED


def _waits_in_slurm(job: PastJob) -> bool:
    if job.saved and job.saved.slurm_job and not job.saved.succeeded:
        with contextlib.suppress(commands.SlurmError):  # SLURM forgets a job soon after its end
            return commands.show(job.saved.slurm_job).get("JobState") in _WAITING_IN_SLURM
    return False


def _pattern(command: str) -> str:
    return f"state-{command}-*.json"


def _newest_first(folder: Path, pattern: str) -> list[tuple[float, Path]]:
    try:
        return sorted(((_mtime(path), path) for path in folder.glob(pattern)), reverse=True)
    except OSError:
        return []


def _mtime(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
