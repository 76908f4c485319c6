"""Ends an attempt on every node, and brings together what the nodes report of it."""

import time
from dataclasses import dataclass

from healrun_policies import Diagnosis
from healrun_policies.diagnosis.across import NodeEvidence

from ..checkpoints.model import Key
from ..checkpoints.sharing import Sharing
from ..cluster.cluster import Cluster
from ..node import requests
from ..node.current_job import CurrentJob
from ..node.requests import AttemptResult, AttemptStatus, NodeReport
from ..system.signals import Signals
from .requeue import Requeue

_SECONDS_TO_INSPECT = 30.0  # a node that takes longer does not keep the others' survivors running


@dataclass(frozen=True)
class Reports:
    """These are the reports of all nodes at the end of an attempt. Nodes are known by id."""

    attempt: int  # 0 before the first
    by_node: dict[str, NodeReport]
    readable: dict[str, list[Key]]  # the good checkpoints that each node can read
    step: int
    world_size: int

    @property
    def current(self) -> dict[str, NodeReport]:
        """Return the reports of the nodes that knew of this attempt."""
        return _about(self.attempt, self.by_node)

    @property
    def evidence(self) -> list[NodeEvidence]:
        return [report.node_evidence for report in self.current.values() if report.node_evidence]

    @property
    def signals(self) -> dict[str, int]:
        """Return the stop signal of each node that has had one."""
        return {node: report.signal for node, report in self.by_node.items() if report.signal}

    def result(self, diagnosis: Diagnosis | None) -> AttemptResult:
        return AttemptResult(self.step, self.world_size, diagnosis)


class ReportCollector:
    """The collector has all survivors inspected, then has them stopped, and leaves every node knowing the same."""

    def __init__(self, cluster: Cluster, job: CurrentJob, sharing: Sharing, requeue: Requeue, signals: Signals) -> None:
        self._cluster = cluster
        self._job = job
        self._sharing = sharing
        self._requeue = requeue
        self._signals = signals

    def inspect_survivors(self) -> None:
        """No node stops a rank until `stop_ranks`, so this is where anything can still be asked of one."""
        self._cluster.set_training(None)
        attempt = self._job.attempt
        why = self._why_ended()
        if attempt and not attempt.all_succeeded and not why.signal:
            deadline = time.monotonic() + _SECONDS_TO_INSPECT
            self._cluster.call(
                requests.INSPECT, why, give_up=lambda: self._signals.stopped_by or time.monotonic() > deadline
            )

    def stop_ranks(self) -> Reports:
        by_node = self._cluster.call(requests.STOP_RANKS, self._why_ended(), give_up=lambda: self._signals.hurry)
        self._catch_up(by_node)
        state = self._job.state
        current = _about(state.attempt, by_node)
        readable = self._pool_checkpoints(current, by_node) if state.attempt else {}
        steps = [report.node_evidence.evidence.step for report in current.values() if report.node_evidence]
        world_size = max((report.world_size for report in current.values()), default=0) or state.plan.world_size
        return Reports(state.attempt, by_node, readable, max(steps) if steps else self._job.best_step, world_size)

    def _why_ended(self) -> AttemptStatus:
        return self._job.attempt.why_ended if self._job.attempt else AttemptStatus()

    def _catch_up(self, by_node: dict[str, NodeReport]) -> None:
        """Bring every node as far as the one that is furthest on, or as the job's last allocation was."""
        cluster = self._cluster
        job = self._job
        furthest = max(by_node, key=lambda node: by_node[node].attempt)
        if by_node[furthest].attempt > job.state.attempt:
            for snapshot in cluster.call(requests.GET_SNAPSHOT, None, [furthest]).values():
                job.catch_up(snapshot)
        elif not job.state.attempt:
            self._requeue.take_over()
        if any(report.attempt < job.state.attempt for report in by_node.values()):
            cluster.broadcast(requests.SNAPSHOT, job.snapshot())

    def _pool_checkpoints(self, current: dict[str, NodeReport], by_node: dict[str, NodeReport]) -> dict[str, list[Key]]:
        cluster = self._cluster
        parts = {node: report.checkpoints for node, report in current.items()}
        by_name = {info.name: node for node, info in cluster.present.items() if node in by_node}
        names = {assignment.id: assignment.name for assignment in self._job.state.assignments}
        # A node's files go to its successor on the same host, since they may be on that host's own disk.
        gone = self._sharing.owners() - parts.keys()
        new_owners = {node: by_name.get(names.get(node, ""), cluster.me.id) for node in gone}
        if new_owners:
            parts |= cluster.call(requests.TAKE_OVER_FILES, new_owners, set(new_owners.values()))
        return {} if cluster.alone else cluster.call(requests.POOL_CHECKPOINTS, list(parts.values()), by_node)


def _about(attempt: int, by_node: dict[str, NodeReport]) -> dict[str, NodeReport]:
    return {node: report for node, report in by_node.items() if report.attempt == attempt}
