"""Lets a job that runs on fewer nodes than it may have grow again."""

from healrun_policies import Cause, Diagnosis
from healrun_policies.model.facts import Facts
from healrun_policies.planning.nodes import Assignment

from ..checkpoints.catalog import Catalog
from ..cluster.cluster import Cluster
from ..cluster.node_info import NodeInfo
from ..node.current_job import CurrentJob
from ..node.requests import READABLE
from ..watchers.watcher import AttemptContext, Watcher
from .placement import Placer


class NewcomerWatcher(Watcher):
    """The leader's watcher ends a healthy attempt for the sake of new nodes, at a moment when that costs no work."""

    watches_other_nodes = True

    def __init__(
        self,
        context: AttemptContext,
        cluster: Cluster,
        job: CurrentJob,
        catalog: Catalog,
        placer: Placer,
        best_at_arrival: dict[str, int],
    ) -> None:
        """`best_at_arrival` lasts for the job, and gets the best checkpoint's step as each node is first seen."""
        super().__init__(context)
        self._cluster = cluster
        self._job = job
        self._catalog = catalog
        self._placer = placer
        self._best_at_arrival = best_at_arrival
        self._weighed: object = None

    def poll(self, now: float) -> Diagnosis | None:
        state = self._job.state
        _, most = self._cluster.me.nodes
        if len(state.assignments) >= most or not self.context.may_intervene:
            return None
        waiting = [info for info in self._cluster.present.values() if info.id not in state.nodes]
        if not waiting:
            return None
        best = self._catalog.best()
        for info in waiting:
            self._best_at_arrival.setdefault(info.id, best.step if best else 0)
        if not (best and best.sealed):
            return None
        readable = self._cluster.published(READABLE)
        ready = [n for n in waiting if best.step > self._best_at_arrival[n.id] and best.key in readable.get(n.id, ())]
        if not ready or self._weighed == (best, ready):
            return None
        self._weighed = best, ready
        return self._let_in(ready)

    def _let_in(self, ready: list[NodeInfo]) -> Diagnosis | None:
        state = self._job.state
        names = ", ".join(info.name for info in ready)
        offers = [*state.assignments, *(Assignment(info.id, info.name, info.ranks) for info in ready)]
        placement = self._placer.arrange(offers, state.plan, state.script | self.probes.script(), state.history, True)
        if isinstance(placement, str) or len(placement.assignments) <= len(state.assignments):
            why = placement if isinstance(placement, str) else "no more ranks would fit"
            self.context.warn(f"{names} stays a spare: {why}")
            return None
        facts = Facts(planned=True, newcomers=[info.id for info in ready])
        return Diagnosis(Cause.RENDEZVOUS, None, f"{names} can join, now that a checkpoint is saved", facts=facts)
