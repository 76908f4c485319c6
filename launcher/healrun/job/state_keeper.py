"""Keeps the job's state on the disk as it goes, for --continue and for a SLURM requeue."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from healrun_policies import Diagnosis

from ..checkpoints.model import Key
from ..checkpoints.tracker import Tracker
from ..cluster.cluster import Cluster
from ..node.current_job import CurrentJob
from ..node.requests import HOLD
from ..record.warnings import Warn
from ..system import threads
from ..system.event_loop import EventLoop
from ..system.signals import Signals
from ..watchers.watcher import AttemptContext, Watcher
from . import state_file
from .state_file import SavedJob

_WRITES_IN_A_BURST = 60  # a save takes about four
_SECONDS_PER_WRITE = 1.0  # once a burst is spent
_SECONDS_OF_A_WARM_START = 0.5
_SHARE_OF_THE_TIME = 0.05  # that the loop may spend on the state, if a checkpoint has thousands of files


class Allowance:
    """This lets a burst of writes through at once, and then one a second, as for a job that saves at every step."""

    def __init__(self) -> None:
        self._spent_until = float("-inf")

    def take(self, now: float) -> bool:
        spent_until = max(self._spent_until, now) + _SECONDS_PER_WRITE
        if spent_until > now + _WRITES_IN_A_BURST * _SECONDS_PER_WRITE:
            return False
        self._spent_until = spent_until
        return True

    def charge(self, seconds_of_work: float) -> None:
        self._spent_until += max(0, seconds_of_work / _SHARE_OF_THE_TIME - _SECONDS_PER_WRITE)


@dataclass(frozen=True)
class RequeuePlace:
    """This says where the state goes for a SLURM job's next allocation, and which allocation it comes from."""

    path: Path
    slurm_job: str
    restarts: int


class StateKeeper:
    """On the leader, the keeper writes the state from a thread, so that a slow disk cannot stall the loop."""

    def __init__(
        self,
        command: str | None,
        requeue: RequeuePlace | None,
        job: CurrentJob,
        tracker: Tracker,
        cluster: Cluster,
        loop: EventLoop,
        signals: Signals,
        redact: Callable[[Any], Any],
        warn: Warn,
    ) -> None:
        """`command` is the key under which --continue looks for the job, or None if it is not to find it."""
        self._command = command
        self._requeue = requeue
        self._job = job
        self._tracker = tracker
        self._cluster = cluster
        self._loop = loop
        self._signals = signals
        self._redact = redact
        self._warn = warn
        self._folder = os.getcwd()
        self._allowance = Allowance()
        self._busy = False
        self._problem: str | None = None  # with the last write
        self._version: object = None
        self._held: list[Key] = []
        self._diagnosis: Diagnosis | None = None
        self._fresh_budget = False
        self._succeeded = False

    def keep_current(self, now: float) -> None:
        """Call this again and again while an attempt runs, since a machine can go with no notice at all."""
        version = self._job.state, self._tracker.version
        if version == self._version or self._busy or not self._paths() or not self._allowance.take(now):
            return
        self._version = version
        self.note_end(None)
        # The state on the disk lags behind the job. The checkpoint that it names must outlast that.
        catalog = self._tracker.catalog
        best = [saved.key for saved in (catalog.good() or catalog.candidates())[:1]]
        self._hold([*self._held, *best])
        began = time.thread_time()
        self._write(hold=best)
        self._allowance.charge(time.thread_time() - began)

    def note_end(self, diagnosis: Diagnosis | None, fresh_budget: bool = False, succeeded: bool = False) -> None:
        """Say how the job has ended here, for the writes from now on."""
        self._diagnosis = diagnosis
        self._fresh_budget = fresh_budget
        self._succeeded = succeeded

    def flush(self, seconds: float) -> str | None:
        """Write the state and wait for that. Return why it is not on the disk, if it is not."""
        if not self._paths():
            return "it has no state"
        deadline = time.monotonic() + seconds
        if self._wait(deadline):
            self._write(hold=[])
        if not self._wait(deadline):
            self._note_problem(f"the disk of {self._folder} does not answer")
        return self._problem

    def _wait(self, deadline: float) -> bool:
        self._loop.run_until(lambda: not self._busy or self._signals.hurry, deadline - time.monotonic())
        return self._loop.run_until(lambda: not self._busy, 0.5)

    def _paths(self) -> list[Path]:
        paths = [self._requeue.path] if self._requeue else []
        record = self._job.reporter.folder
        if self._command and record and self._job.state.attempt:
            paths.append(record / state_file.name_for(self._command, self._cluster.me.name))
        return paths

    def _saved_job(self) -> SavedJob:
        snapshot = self._job.snapshot()
        state = snapshot.state
        if diagnosis := self._job.diagnosis:  # it may know a new option by which the script resumes
            state = replace(state, script=state.script | diagnosis.evidence.script)
        if self._fresh_budget:
            state = replace(state, history=state.history.after_progress())
        return SavedJob(
            replace(snapshot, state=state),
            self._diagnosis,
            self._succeeded,
            self._folder,
            slurm_job=self._requeue.slurm_job if self._requeue else "",
            restarts=self._requeue.restarts if self._requeue else 0,
        )

    def _write(self, hold: list[Key]) -> None:
        text = self._loop.guard(lambda: state_file.encode(self._saved_job(), self._redact))
        if not text:
            return self._note_problem("its state cannot be stored")
        self._busy = True
        threads.start(self._store, self._paths(), text, hold)

    def _store(self, paths: list[Path], text: str, hold: list[Key]) -> None:
        problem = None
        for path in paths:
            try:
                state_file.write(path, text)
            except OSError as error:
                problem = problem or f"its state cannot be written to {path.parent}: {error.strerror}"
        self._loop.call_soon(lambda: self._stored(problem, hold))

    def _stored(self, problem: str | None, hold: list[Key]) -> None:
        self._busy = False
        self._note_problem(problem)
        self._hold(self._held[:1] if problem and hold else hold)

    def _note_problem(self, problem: str | None) -> None:
        self._problem = problem
        if problem and not self._succeeded:
            loss = "a requeue would start this job afresh" if self._requeue else "--continue may not find this job"
            self._warn(f"{loss}, since {problem}")

    def _hold(self, keys: list[Key]) -> None:
        keys = list(dict.fromkeys(keys))
        if keys != self._held:
            self._held = keys
            self._cluster.broadcast(HOLD, keys, here_too=True)


class StateWatcher(Watcher):
    """The leader's watcher has the state written after each change."""

    watches_other_nodes = True

    def __init__(self, context: AttemptContext, keeper: StateKeeper) -> None:
        super().__init__(context)
        self._keeper = keeper
        self._began_at: float | None = None

    def poll(self, now: float) -> None:
        if self._began_at is None:
            self._began_at = now
        elif now < self._began_at + _SECONDS_OF_A_WARM_START and not self.probes.steps:
            return  # the ranks' loads change the catalog several times, and they wait for this loop
        self._keeper.keep_current(now)
