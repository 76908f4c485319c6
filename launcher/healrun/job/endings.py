"""The ways in which the leader ends a job, on every node."""

import contextlib
import signal
from collections.abc import Sequence
from dataclasses import replace

from healrun_policies import Cause, Diagnosis, Stop
from healrun_policies.model.facts import Facts

from ..cluster.cluster import LeadershipLost
from ..node.agent import NodeAgent
from ..node.requests import AttemptStatus, Ending
from ..slurm.allocation import AllocationEnd
from .analysis import FailureAnalysis
from .build import Node
from .membership import Membership
from .requeue import Requeue


class Endings:
    def __init__(self, node: Node, agent: NodeAgent, membership: Membership, requeue: Requeue) -> None:
        self._node, self._cluster, self._agent = node, node.cluster, agent
        self._membership, self._requeue = membership, requeue

    def do_without_nodes(
        self, diagnosis: Diagnosis, lack: Stop | None, analysis: FailureAnalysis, exclude: Sequence[str] = ()
    ) -> None:
        """The job cannot go on here and now: either SLURM is ending it, or it lacks nodes."""
        reason = lack.reason if lack else diagnosis.summary
        if self._requeue.allocation:
            outcome, words = self._requeue.go(diagnosis, exclude)
            code = 128 + signal.SIGTERM if outcome == "requeued" or diagnosis.cause == Cause.PREEMPTED else 1
            return self._end(self._ending(outcome, code, Stop(f"{reason}; {words}")))
        assert lack
        if overdue := self._membership.wait_for_change(lack, analysis.reports):
            self.fail(overdue)

    def stop(self, analysis: FailureAnalysis, fate: AllocationEnd | None) -> None:
        """On a signal. One node of several may leave, and the others go on."""
        remark = f"; {fate.reason}, so it is not requeued" if fate else ""
        signals, state = analysis.signals, self._agent.state
        staying = [
            assignment
            for assignment in state.assignments
            if assignment.id in analysis.reports and assignment.id not in signals
        ]
        for_all = signal.SIGINT in (n for node, n in signals.items() if state.assignment_of(node))
        number = signal.Signals(signal.SIGINT if for_all else next(iter(signals.values())))
        ending = self._ending("stopped", 128 + number, Stop(self._node.signals.reason or f"by {number.name}{remark}"))
        if (staying or not state.attempt) and not (for_all or self._cluster.alone or self._requeue.allocation):
            self._end(replace(ending, only=signals))
            for node in signals.keys() - {self._cluster.me.id}:
                self._cluster.forget(node)
            return
        preempted = Diagnosis(Cause.PREEMPTED, None, f"healrun got {number.name}", facts=Facts(stopped=True))
        analysis.conclude(None if number == signal.SIGINT or self._node.signals.reason else preempted)
        self._end(ending)

    def succeed(self) -> None:
        self._end(self._ending("succeeded", 0))

    def fail_alone(self, stop: Stop) -> None:
        """For a node that has found no leader. The job may be going on elsewhere."""
        self._agent.end(self._ending("failed", 1, stop, may_write=False))

    def fail(self, stop: Stop) -> None:
        self._end(self._ending("failed", 1, stop))

    def _ending(self, outcome: str, code: int, stop: Stop | None = None, may_write: bool = True) -> Ending:
        job, stop = self._agent.state.job, stop or Stop("")
        return Ending(outcome, code, job, stop.reason, stop.fix, may_write, self._membership.all_accounted_for)

    def _end(self, ending: Ending) -> None:
        if not ending.only and ending.outcome != "succeeded":
            ending = replace(ending, may_write=not self._membership.why_not_go_on())
        self._agent.finish(AttemptStatus())
        with contextlib.suppress(LeadershipLost):
            self._cluster.ask(self._agent.end, ending, give_up=self._membership.timer(30))
