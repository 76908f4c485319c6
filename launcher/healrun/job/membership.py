"""Waits for nodes, says who is missing and why, and settles whether those at hand may go on."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from healrun_policies import Stop
from healrun_policies.planning.nodes import may_go_on

from ..cluster.cluster import Cluster
from ..cluster.lease import Lease
from ..cluster.missing import who_is_missing, why_no_leader
from ..cluster.node_info import NodeInfo
from ..node.current_job import CurrentJob
from ..node.requests import SNAPSHOT
from ..node.state import JobState
from ..record.warnings import Warn
from ..settings import Rendezvous
from ..system.signals import Signals

_SECONDS_BEFORE_A_WARNING = 10.0
_MAJORITYS_LEAD = 5.0  # seconds by which the larger side of a split gets to the lease first
_FIX = "give every node the same command and endpoint, and open the network between them; see docs/guides/clusters.md"


class Membership:
    """This keeps the deadlines of the rendezvous, and sees to it that two sides of a split job never both go on."""

    def __init__(
        self,
        cluster: Cluster,
        job: CurrentJob,
        rendezvous: Rendezvous,
        lease: Lease,
        signals: Signals,
        warn: Warn,
        under_slurm: bool,
    ) -> None:
        self.nodes = rendezvous.nodes  # the fewest and the most
        self.holds_lease = False
        self._cluster = cluster
        self._job = job
        self._rendezvous = rendezvous
        self._lease = lease
        self._signals = signals
        self._warn = warn
        self._under_slurm = under_slurm
        self._began = time.monotonic()
        self._waiting_since: float | None = None

    @property
    def all_accounted_for(self) -> bool:
        """Tell whether every node that is missing has been proved gone."""
        return all(self._cluster.gone.values())

    def attempt_begins(self, state: JobState) -> None:
        self._waiting_since = None
        self.holds_lease = False
        self._cluster.set_training(state.nodes, state.attempt)

    def welcome(self, info: NodeInfo) -> None:
        state = self._job.state
        if state.attempt and info.id not in state.nodes:
            self._cluster.broadcast(SNAPSHOT, replace(self._job.snapshot(), only_for=info.id))

    def timer(self, seconds: float) -> Callable[[], bool]:
        deadline = time.monotonic() + seconds
        return lambda: time.monotonic() > deadline or self._signals.hurry

    def gather(self) -> Stop | None:
        """Wait for enough nodes at the start, and later until each node is here or lost."""
        cluster = self._cluster
        if self._job.state.attempt:
            self._wait(lambda: cluster.regrouped)
            return None
        needed = self._needed()
        most = self.nodes[1] + self._rendezvous.spares
        while self._wait_to_join(lambda: len(cluster.present) >= needed, self._who_is_missing):
            self._wait(lambda: not needed <= len(cluster.present) < most, self._rendezvous.last_call)
            if len(cluster.present) >= needed or self._signals.stopped_by:
                return None
        return self._overdue(f"the rendezvous did not form: {self._who_is_missing()}")

    def wait_for_change(self, lack: Stop, before: Collection[str]) -> Stop | None:
        if self._cluster.present.keys() != set(before):
            return None
        self._warn(f"{lack.reason}; waiting up to {self._rendezvous.join_timeout:g} s for nodes")
        if self._wait_to_join(lambda: self._cluster.present.keys() != set(before), explain=None):
            return None
        return Stop(self._overdue(lack.reason).reason, lack.fix)

    def leader_overdue(self) -> Stop | None:
        """On a node that does not lead, return why it should give up waiting for a leader, if it should."""
        cluster = self._cluster
        if cluster.leader:
            self._waiting_since = None
            if not self._job.state.attempt and time.monotonic() > self._began + _SECONDS_BEFORE_A_WARNING:
                self._warn("this node has joined, and waits for the others")
            return None
        problem = why_no_leader(cluster)
        if self._waited() > _SECONDS_BEFORE_A_WARNING and cluster.troubles:
            self._warn(f"waiting for the other nodes: {problem}")
        if self._waited() > self._rendezvous.join_timeout + (0 if cluster.troubles else _SECONDS_BEFORE_A_WARNING):
            return self._overdue(f"the rendezvous did not form: {problem}")
        return None

    def why_not_go_on(self) -> Stop | None:
        """Two sides of a split job must never both write checkpoints."""
        cluster = self._cluster
        job = self._job
        members = [node for node in job.state.nodes if node not in job.left]
        absent = [node for node in members if not cluster.is_present(node)]
        if not absent or (job.attempt is None and self._under_slurm):
            return None
        names = ", ".join(assignment.name for assignment in job.state.assignments if assignment.id in absent)
        if len(absent) == len(members):  # if they only cannot be reached, they have noticed nothing
            return Stop(f"{names} may still be training, and this node had no ranks", "start the job again")
        # Nodes that went while this one was paused may have finished the job first.
        proved_gone = [node for node in absent if cluster.gone.get(node) and not cluster.was_absent]
        is_sure = may_go_on(members, cluster.present, proved_gone)
        folder = self._lease.shared_with(absent)
        if folder is None:
            fix = "save checkpoints to a file system that the nodes share"
            return None if is_sure else Stop(f"{names} may still be training, and this side has no majority", fix)
        if not (self.holds_lease or is_sure):
            self._wait(lambda: False, _MAJORITYS_LEAD)
        self.holds_lease = self._lease.take(folder, job.state.leases, cluster.present)
        return None if self.holds_lease else Stop(f"the job goes on without this node, on the side of {names}")

    def _needed(self) -> int:
        fewest, most = self.nodes
        return most if self._rendezvous.backend == "static" else fewest

    def _waited(self) -> float:
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since

    def _wait(self, done: Callable[[], object], seconds: float = float("inf")) -> None:
        """A signal ends the wait too. Raise LeadershipLost if the leader has changed."""
        term = self._cluster.term
        if not done():
            self._signals.wait(seconds, until=lambda: done() or self._cluster.term != term)
        self._cluster.check_term(term)

    def _wait_to_join(self, done: Callable[[], object], explain: Callable[[], str] | None) -> bool:
        """Return False when the time to join is up."""
        while not (done() or self._signals.stopped_by):
            if explain and self._waited() > _SECONDS_BEFORE_A_WARNING:
                self._warn(f"waiting: {explain()}", once_for=f"waiting {self._cluster.troubles}")
            if self._waited() > self._rendezvous.join_timeout:
                return False
            self._wait(done, 0.1)
        return True

    def _overdue(self, what: str) -> Stop:
        return Stop(f"after {self._rendezvous.join_timeout:g} s, {what}", _FIX)

    def _who_is_missing(self) -> str:
        return who_is_missing(self._cluster, self._needed(), self._rendezvous.endpoint)
