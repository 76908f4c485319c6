"""What a node does while another one leads."""

import time

from ..cluster.cluster import Cluster
from ..system.event_loop import EventLoop
from ..system.signals import Signals
from ..watchers.hangs import DESCRIBE_RANKS
from .current_job import CurrentJob
from .ending import NodeEnder
from .requests import AttemptStatus

_SECONDS_TO_WIND_UP = 15.0  # on top of the ranks' grace time, for the leader to end the job


class NodeAgent:
    """The agent serves the leader's requests on a node that does not lead, and looks after it when none come."""

    def __init__(
        self, cluster: Cluster, job: CurrentJob, ender: NodeEnder, loop: EventLoop, signals: Signals, grace: float
    ) -> None:
        self._cluster = cluster
        self._job = job
        self._ender = ender
        self._loop = loop
        self._signals = signals
        self._grace = grace  # the ranks' time after a stop signal
        self._inspected_in_term: int | None = None
        self._leave_by = float("inf")

    def follow(self) -> None:
        """Do the next thing that the leader asks."""
        cluster = self._cluster
        signals = self._signals
        if cluster.is_asked_for(DESCRIBE_RANKS):
            cluster.drop_request()  # it is for an attempt that is over here
        if cluster.serve():
            return
        if signals.stopped_by:
            patience = self._grace + _SECONDS_TO_WIND_UP if self._job.attempt else 0
            self._leave_by = min(self._leave_by, time.monotonic() + patience)
        if not self._survivors_await_the_leader():
            self._job.stop_ranks(AttemptStatus())
        if signals.hurry or time.monotonic() >= self._leave_by:
            self._ender.leave()
        else:
            self._loop.run_until(lambda: cluster.has_request or cluster.leading, 0.2)

    def inspect(self, why: AttemptStatus) -> None:
        """Answer INSPECT. The survivors then run on until this same leader has them stopped, or is lost."""
        self._inspected_in_term = self._cluster.term
        if self._job.attempt:
            self._job.attempt.inspect(why)

    def _survivors_await_the_leader(self) -> bool:
        return self._inspected_in_term == self._cluster.term and not (self._signals.stopped_by or self._job.is_behind)
