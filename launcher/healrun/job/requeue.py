"""Takes a job from one SLURM allocation to the next: when to ask for that, and what is carried over."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from healrun_policies import Cause, Diagnosis
from healrun_policies.model.facts import Facts

from ..node.agent import NodeAgent
from ..node.requests import NodeReport
from ..slurm.allocation import AllocationEnd
from ..slurm.commands import SlurmError
from ..system.errors import UsageError
from .build import Node
from .requeue_file import RequeueFile, RequeueState, path_for

_SECONDS_TO_NOTICE = 1200.0  # SLURM's default is 300
_TIME_LIMIT = "its time limit is near"


class Requeue:
    """Outside SLURM it does nothing."""

    def __init__(self, node: Node, agent: NodeAgent) -> None:
        self.allocation = node.allocation
        self.carried: Diagnosis | None = None  # why the last allocation ended, until the first attempt of this one
        self.done_before = False  # a requeue runs the whole batch script again
        self._node, self._agent = node, agent
        self._saved: object = None
        self._near_limit = False
        self._overdue: AllocationEnd | None = None
        path = path_for(self.allocation.id if self.allocation else "", node.settings, os.environ)
        self._file = RequeueFile(path, node.journal.redact)

    def take_over(self) -> None:
        """Picks the job up where the last allocation left it."""
        if not (self.allocation and self.allocation.restarts):
            return
        try:
            carry = self._file.read()
        except FileNotFoundError:
            self._node.warn(
                f"SLURM has requeued this job, but {self._file.path.parent} has no record of an earlier run"
            )
            return
        except Exception as error:  # to start from zero could overwrite the checkpoints
            raise UsageError(
                f"cannot carry the job over from {self._file.path}: {error}; remove it to start afresh"
            ) from None
        if carry.restarts < self.allocation.restarts and carry.snapshot.state.attempt:
            self._agent.brief(carry.snapshot)
            if carry.succeeded:
                self.done_before = True
                self._node.warn("this command succeeded before the requeue, and is not run again")
            self.carried = carry.diagnosis or Diagnosis(Cause.PREEMPTED, None, "its SLURM allocation ended")

    def attempt_begins(self) -> None:
        self.carried = None
        if self.allocation:
            self.allocation.watch()

    def look_out(self) -> Diagnosis | None:
        if not self.allocation:
            return None
        # An allocation can end with no notice at all.
        state = self._agent.state
        if self._saved != (latest := (state.attempt, state.script, self._node.checkpoints.version)):
            self._saved = latest
            self._save(None)
        self._near_limit = self.allocation.ends_soon()
        return Diagnosis(Cause.PREEMPTED, None, _TIME_LIMIT, facts=Facts(planned=True)) if self._near_limit else None

    def hurry_if_overdue(self, worth_it: Callable[[Diagnosis], bool]) -> None:
        """Past the time limit, SIGKILL may come before the ranks have ended."""
        if not (self.allocation and self._node.signals.stopped_by and self._agent.attempt):
            return
        fate = self.allocation.fate()
        if not (fate and fate.overdue) or self.allocation.why_not_requeued():
            return
        if worth_it(Diagnosis(Cause.PREEMPTED, None, fate.reason)):
            self._overdue = fate
            with contextlib.suppress(SlurmError):
                self.allocation.requeue()

    def fate(self, reports: Mapping[str, NodeReport]) -> AllocationEnd | None:
        """Why the allocation ends, if it does."""
        if not self.allocation:
            return None
        if any(report.signal for report in reports.values()):
            return self._overdue or self.allocation.fate()
        if self._near_limit:
            return AllocationEnd(_TIME_LIMIT, wants_requeue=True)
        if any(report.ended_on_warning for report in reports.values()) and self.allocation.was_warned():
            return AllocationEnd("the script ended on SLURM's warning", wants_requeue=True)
        return None

    def can_exclude(self, node: str) -> bool:
        return bool(self.allocation and not self.carried and self.allocation.can_exclude(node))

    def go(self, diagnosis: Diagnosis, exclude: Sequence[str]) -> tuple[str, str]:
        """Asks for the next allocation. Returns the job's outcome in this one, and words for the log."""
        assert self.allocation
        lost_again = self.carried and not self._node.signals.stopped_by
        self.allocation.fate()
        why_not = "this allocation has not run at all" if lost_again else self.allocation.why_not_requeued()
        why_not = why_not or self._save(diagnosis)
        if not why_not:
            self._wait_until_noticed(diagnosis.known.lost)
        if (fate := self.allocation.fate()) and not (fate.wants_requeue or fate.requeued):
            why_not = fate.reason
        try:
            excluded = [] if why_not else self.allocation.requeue(exclude)
        except SlurmError as error:
            why_not = str(error)
        if why_not:
            return "failed", f"it is not requeued: {why_not}"
        return "requeued", "it is requeued" + (f", without {', '.join(excluded)}" if excluded else "")

    def succeed(self) -> None:
        if self.allocation:
            self._save(None, succeeded=True)

    def give_up(self, diagnosis: Diagnosis | None) -> None:
        """With a diagnosis, the job stops again should SLURM requeue it. Without, its owner may, with a new budget."""
        if self.allocation:
            self._node.warn("the job is not requeued, since another allocation would not help it")
            self._save(diagnosis, fresh_budget=diagnosis is None)

    def _wait_until_noticed(self, lost: Sequence[str]) -> None:
        """No time is lost, since a job cannot leave a dead node before SLURM marks it down.

        And SLURM 22.05 starts a job that was requeued before that moment without its GPUs.
        """
        assert self.allocation
        node, deadline = self._node, time.monotonic() + _SECONDS_TO_NOTICE
        while not node.signals.stopped_by and time.monotonic() < deadline:
            if not (dead := [name for name in lost if self.allocation.is_unnoticed_loss(name)]):
                return
            node.warn(f"waiting for SLURM to notice the loss of {', '.join(dead)}")
            node.loop.run_until(lambda: node.signals.stopped_by, 5)

    def _save(self, diagnosis: Diagnosis | None, fresh_budget: bool = False, succeeded: bool = False) -> str | None:
        """Returns what went wrong."""
        assert self.allocation
        snapshot = self._agent.snapshot()
        if fresh_budget:
            state = replace(snapshot.state, history=snapshot.state.history.after_progress())
            snapshot = replace(snapshot, state=state)
        try:
            self._file.write(RequeueState(self.allocation.restarts, snapshot, diagnosis, succeeded))
        except OSError as error:
            problem = f"its state cannot be written to {self._file.path.parent}: {error.strerror}"
            self._node.warn(f"a requeue would start this job afresh, since {problem}")
            return problem
        return None
