"""Waits for nodes, says who is missing and why, and settles whether those at hand may go on."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from healrun_policies import Stop
from healrun_policies.planning.nodes import may_go_on
from healrun_policies.units import plural

from ..cluster.node_info import NodeInfo
from ..node.agent import NodeAgent
from ..node.requests import JobState
from ..settings import Rendezvous
from .build import Node

_SECONDS_BEFORE_A_WORD = 10.0
_MAJORITYS_LEAD = 5.0  # seconds by which the larger side of a split gets to the lease first
_FIX = "give every node the same command and endpoint, and open the network between them; see docs/clusters.md"


class Membership:
    def __init__(self, node: Node, agent: NodeAgent) -> None:
        self._node, self._cluster, self._agent = node, node.cluster, agent
        self._rendezvous = node.settings.rendezvous or Rendezvous()
        self.nodes = self._rendezvous.nodes
        self.holds_lease = False
        self._since: float | None = None  # when the wait under way began
        self._cluster.on_join = self._welcome

    @property
    def all_accounted_for(self) -> bool:
        return all(self._cluster.gone.values())

    def attempt_begins(self, state: JobState) -> None:
        self._since, self.holds_lease = None, False
        self._cluster.set_training([assignment.id for assignment in state.assignments])

    def timer(self, seconds: float) -> Callable[[], bool]:
        deadline = time.monotonic() + seconds
        return lambda: time.monotonic() > deadline or self._node.signals.hurry

    def gather(self) -> Stop | None:
        """At the start, until there are enough nodes. Later, until each is here or lost."""
        cluster, state = self._cluster, self._agent.state
        if state.attempt:
            self._wait(lambda: cluster.regrouped, None)
            return None
        least, most = self.nodes
        least = most if self._rendezvous.backend == "static" else least
        while self._wait(lambda: len(cluster.present) >= least, self._who_is_missing):
            last_call = self.timer(self._rendezvous.last_call)
            self._wait(lambda: not least <= len(cluster.present) < most or last_call(), None)  # noqa: B023
            if len(cluster.present) >= least or self._node.signals.stopped_by:
                return None
        return self._overdue(f"the rendezvous did not form: {self._who_is_missing()}")

    def wait_for_change(self, lack: Stop, before: Collection[str]) -> Stop | None:
        if self._cluster.present.keys() != set(before):
            return None
        self._node.warn(f"{lack.reason}; waiting up to {self._rendezvous.join_timeout:g} s for nodes")
        if self._wait(lambda: self._cluster.present.keys() != set(before), lambda: ""):
            return None
        return Stop(self._overdue(lack.reason).reason, lack.fix)

    def leader_overdue(self) -> Stop | None:
        """For a node that follows."""
        cluster = self._cluster
        if cluster.leader:
            self._since = None
            if not self._agent.state.attempt and self._node.age > _SECONDS_BEFORE_A_WORD:
                self._node.warn("this node has joined, and waits for the others")
            return None
        problem = "; ".join(cluster.troubles.values()) or "no node answers"
        if self._waited() > _SECONDS_BEFORE_A_WORD and cluster.troubles:
            self._node.warn(f"waiting for the other nodes: {problem}")
        if self._waited() > self._rendezvous.join_timeout + (0 if cluster.troubles else _SECONDS_BEFORE_A_WORD):
            return self._overdue(f"the rendezvous did not form: {problem}")
        return None

    def why_not_go_on(self) -> Stop | None:
        """Two sides of a split job must never both write checkpoints."""
        cluster, agent, state = self._cluster, self._agent, self._agent.state
        assigned = [assignment.id for assignment in state.assignments if assignment.id not in agent.left]
        absent = [id for id in assigned if not cluster.is_present(id)]
        if not absent or (agent.attempt is None and self._node.allocation):
            return None
        proved = [id for id in absent if cluster.gone.get(id)]
        names = ", ".join(assignment.name for assignment in state.assignments if assignment.id in absent)
        unsure = f"{names} may still be training"
        if len(absent) == len(assigned):  # if they only cannot be reached, they have noticed nothing
            return Stop(f"{unsure}, and this node had no ranks", "start the job again")
        folder = self._node.lease.shared_with(absent)
        if folder is None:
            fix = "save checkpoints to a file system that the nodes share"
            return (
                None
                if may_go_on(assigned, cluster.present, proved)
                else Stop(f"{unsure}, and this side has no majority", fix)
            )
        if not (self.holds_lease or may_go_on(assigned, cluster.present, proved)):
            self._wait(self.timer(_MAJORITYS_LEAD), None)
        self.holds_lease = self._node.lease.take(folder, state.leases, cluster.present)
        return None if self.holds_lease else Stop(f"the job goes on without this node, on the side of {names}")

    def _welcome(self, info: NodeInfo) -> None:
        agent = self._agent
        if agent.state.attempt and not agent.state.assignment_of(info.id):
            self._cluster.tell(agent.brief, replace(agent.snapshot(), only_for=info.id))

    def _waited(self) -> float:
        self._since = self._since or time.monotonic()
        return time.monotonic() - self._since

    def _wait(self, done: Callable[[], object], explain: Callable[[], str] | None) -> bool:
        """False when the time to join is up. A wait with nothing to explain ends by itself."""
        node, term = self._node, self._cluster.term

        def over() -> object:
            if explain and self._waited() > _SECONDS_BEFORE_A_WORD and (words := explain()):
                node.warn(f"waiting: {words}", once_for=f"waiting {self._cluster.troubles}")
            late = explain and self._waited() > self._rendezvous.join_timeout
            return done() or late or node.signals.stopped_by or self._cluster.term != term

        if not done():
            node.loop.run_until(over, tick=0.1)
        self._cluster.check_term(term)
        return bool(done() or node.signals.stopped_by)

    def _overdue(self, what: str) -> Stop:
        return Stop(f"after {self._rendezvous.join_timeout:g} s, {what}", _FIX)

    def _who_is_missing(self) -> str:
        infos = list(self._cluster.present.values())
        needed = self.nodes[1] if self._rendezvous.backend == "static" else self.nodes[0]
        names = ", ".join(info.name for info in infos[:8]) + " and more" * (len(infos) > 8)
        parts = [f"{len(infos)} of {plural(needed, 'node')} came ({names})"]
        ranks = {info.node_rank for info in infos}
        if None not in ranks and (absent := [str(n) for n in range(needed) if n not in ranks]):
            parts.append(f"node rank {', '.join(absent[:16])} did not")
        troubles = [text for topic, text in self._cluster.troubles.items() if topic != "endpoint"]
        return "; ".join(
            [*parts, *(troubles or [f"the others' logs say what keeps them from {self._rendezvous.endpoint}"])]
        )
