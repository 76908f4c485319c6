"""Brings the nodes of a `healrun doctor` together, once each has checked itself, and has them compared."""

import contextlib
import secrets
import sys
import time
from collections.abc import Callable
from types import NoneType

from ..cluster.cluster import Cluster, LeadershipLost
from ..cluster.missing import who_is_missing, why_no_leader
from ..cluster.node_info import NodeInfo, host_name
from ..cluster.topics import Request
from ..preflight.rounds import Rounds
from ..preflight.tester import Setup, Tester
from ..settings import Rendezvous
from ..system.event_loop import EventLoop
from ..system.processes import Processes
from ..system.signals import Signals
from .across import check_nodes
from .checks import Check, State
from .workspace import STOP_SIGNALS

_OWN_CHECKS = Request("own_checks", NoneType, Check)
_CONCLUDE = Request("conclude", list[Check], NoneType)
_SECONDS_BEFORE_A_WORD = 10.0
_FIX = "give every node the same flags, and open the network between them; see docs/guides/clusters.md"


def examine_nodes(
    rendezvous: Rendezvous, own: Check, setup: Setup | str, say: Callable[[str], None]
) -> tuple[list[Check], bool]:
    """Return the lines about all nodes, and whether they were made on this one. A signal raises SystemExit."""
    loop = EventLoop(on_fault=say)
    signals = Signals(loop, STOP_SIGNALS)
    name = host_name()
    me = NodeInfo(secrets.token_hex(6), name, node_rank=rendezvous.node_rank, nodes=rendezvous.nodes, script="doctor")
    with contextlib.ExitStack() as stack:
        cluster = Cluster(loop, me, rendezvous, strict=False, warn=say)
        processes = Processes(loop, secrets.token_hex(12))
        stack.callback(processes.close)
        stack.callback(cluster.close)
        stack.callback(Tester(cluster, loop, signals, processes, lambda: setup).end_round)
        return _Meeting(cluster, rendezvous, signals, own, say).take_part()


class _Meeting:
    """This leads or follows, as the cluster says, until there is a result."""

    def __init__(
        self, cluster: Cluster, rendezvous: Rendezvous, signals: Signals, own: Check, say: Callable[[str], None]
    ) -> None:
        self._cluster = cluster
        self._rendezvous = rendezvous
        self._signals = signals
        self._say = say
        self._result: list[Check] = []
        self._join_by = time.monotonic() + rendezvous.join_timeout
        self._has_begun = False
        cluster.handle(_OWN_CHECKS, lambda _: self._begin(own))
        cluster.handle(_CONCLUDE, self._result.extend)

    def take_part(self) -> tuple[list[Check], bool]:
        cluster = self._cluster
        while not self._result:
            if self._signals.stopped_by:
                sys.exit(128 + self._signals.stopped_by)
            if cluster.refusal:
                raise cluster.refusal
            if cluster.leading:
                with contextlib.suppress(LeadershipLost):
                    self._lead()
            elif cluster.leader:
                if not cluster.serve():
                    self._signals.wait(until=lambda: cluster.has_request or cluster.refusal or not self._follows())
            elif problem := self._why_no_leader():
                return [Check("nodes", State.FAILED, problem, _FIX)], True
        return self._result, cluster.leading

    def _follows(self) -> bool:
        return bool(self._cluster.leader) and not self._cluster.leading

    def _begin(self, own: Check) -> Check:
        self._has_begun = True
        return own

    def _why_no_leader(self) -> str | None:
        cluster = self._cluster
        if self._has_begun:  # the nodes would wait in vain for it to come again
            return "the node that led the check was lost, or was stopped"
        if self._wait_to_join(lambda: cluster.leader or cluster.refusal, lambda: why_no_leader(cluster)):
            return None
        return f"after {self._rendezvous.join_timeout:g} s, {why_no_leader(cluster)}"

    def _lead(self) -> None:
        """The nodes that have come are compared, even if some are missing."""
        cluster = self._cluster
        missing = self._gather()
        infos = cluster.present
        own = cluster.call(_OWN_CHECKS, None, give_up=lambda: self._signals.stopped_by)
        findings = Rounds(cluster, self._signals, [infos[node] for node in own], on_gpus=True).run()
        if self._signals.stopped_by:
            return
        lines = [Check("nodes", State.FAILED, missing, _FIX)] if missing else []
        if lost := [info.name for info in infos.values() if not cluster.is_present(info.id)]:
            lines.append(Check("nodes", State.FAILED, f"{', '.join(lost)} was lost during the check", "see its log"))
        lines += check_nodes({infos[node].name: check for node, check in own.items()}, findings)
        cluster.call(_CONCLUDE, lines, give_up=lambda: self._signals.stopped_by)

    def _gather(self) -> str | None:
        """Wait as a job does, and return who is missing."""
        cluster = self._cluster
        rendezvous = self._rendezvous
        fewest, most = rendezvous.nodes
        needed = most if rendezvous.backend == "static" else fewest
        term = cluster.term

        def missing() -> str:
            return who_is_missing(cluster, needed, rendezvous.endpoint)

        if enough := self._wait_to_join(lambda: len(cluster.present) >= needed or cluster.term != term, missing):
            self._signals.wait(rendezvous.last_call, lambda: len(cluster.present) >= most or cluster.term != term)
        cluster.check_term(term)
        return None if enough else f"after {rendezvous.join_timeout:g} s, {missing()}"

    def _wait_to_join(self, done: Callable[[], object], explain: Callable[[], str]) -> bool:
        """Return False when the time to join is up."""
        self._signals.wait(min(_SECONDS_BEFORE_A_WORD, self._join_by - time.monotonic()), done)
        if not (done() or self._signals.stopped_by):
            self._say(f"waiting for the other nodes: {explain()}")
            self._signals.wait(self._join_by - time.monotonic(), done)
        return bool(done() or self._signals.stopped_by)
