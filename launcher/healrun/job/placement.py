"""The leader's choice of nodes for the next attempt."""

from dataclasses import replace

from healrun_policies import Cause, Diagnosis, History, Plan, Remedy, Script, Stop
from healrun_policies.model.facts import Facts
from healrun_policies.model.policy import resume
from healrun_policies.planning.decide import RESTART, Decision
from healrun_policies.planning.nodes import (
    BLAMES_TO_LEAVE_OUT,
    Assignment,
    Placement,
    blamed_node,
    exclude_node,
    in_their_old_places,
    place,
)

from ..checkpoints.catalog import Key
from ..node.agent import NodeAgent
from .analysis import FailureAnalysis
from .build import Node
from .membership import Membership
from .requeue import Requeue

_FIX = "start healrun on another node with the same command, or lower MIN in --nnodes MIN:MAX"


class Placer:
    def __init__(self, node: Node, agent: NodeAgent, membership: Membership, requeue: Requeue) -> None:
        self.node_remedies: dict[str, tuple[Remedy, ...]] = {}  # these two as in the next attempt's Standing
        self.left_out: tuple[str, ...] = ()
        self.to_exclude: list[str] = []  # from the next allocation
        self._node, self._cluster, self._agent = node, node.cluster, agent
        self._membership, self._requeue = membership, requeue
        self._best_at_arrival: dict[str, int] = {}
        self._weighed: object = None

    def after(
        self, diagnosis: Diagnosis, decision: Decision, analysis: FailureAnalysis, history: History
    ) -> tuple[Decision, Placement | Stop]:
        """The decision with what the nodes call for; and the seats, or why there are none."""
        state, infos = self._agent.state, self._cluster.present
        culprit = diagnosis.known.node or self._cluster.me.name
        self.left_out, self.to_exclude = state.left_out, list(diagnosis.known.lost)
        self.node_remedies = {
            info.name: analysis.reports[id].node_remedies for id, info in infos.items() if id in analysis.reports
        }
        offers = [
            Assignment(id, info.name, analysis.reports[id].fit_ranks)
            for id, info in infos.items()
            if id in analysis.reports
        ]

        why = self._why_leave_out(diagnosis, decision, history)
        limits = self._node.settings.limits
        start = resume() if diagnosis.evidence.checkpoints else RESTART
        if why and not limits.spent(history) and not limits.forbid([exclude_node(culprit, why), start]):
            without = Decision((exclude_node(culprit, why), start), warnings=decision.warnings)
            placement = self._place([o for o in offers if o.name != culprit], state.plan, diagnosis, history)
            # A spare node is better than a smaller job, and a smaller job is better than none.
            cheaper = isinstance(placement, Placement) and not any(r.switches.world_size for r in placement.remedies)
            if cheaper or not any(remedy.switches.world_size for remedy in decision.remedies):
                if isinstance(placement, Placement):
                    self.left_out += (culprit,)
                    return self._with_placement(without, placement)
                if self._requeue.can_exclude(culprit):
                    self.to_exclude = [culprit]
                    return without, Stop(f"{culprit} is at fault: {why}")
        if decision.stop:
            return decision, decision.stop

        for remedy in (remedy for remedy in decision.remedies if remedy.switches.devices):
            self.node_remedies[culprit] = Plan(0, remedies=self.node_remedies.get(culprit, ())).apply([remedy]).remedies
            fit = len(remedy.switches.devices)
            offers = [replace(o, ranks=min(o.ranks, fit)) if o.name == culprit else o for o in offers]
        placement = self._place(offers, state.plan.apply(decision.remedies), diagnosis, history)
        return self._with_placement(decision, placement) if isinstance(placement, Placement) else (decision, placement)

    def look_out(self) -> Diagnosis | None:
        """Ends a healthy attempt for the sake of newcomers, at a moment when that costs no work."""
        state, cluster, checkpoints = self._agent.state, self._cluster, self._node.checkpoints
        if len(state.assignments) >= self._membership.nodes[1]:
            return None
        waiting = [info for info in cluster.present.values() if not state.assignment_of(info.id)]
        if not waiting:
            return None
        best = next(iter(checkpoints.catalog.good()), None)
        arrived_at = {c.id: self._best_at_arrival.setdefault(c.id, best.step if best else 0) for c in waiting}
        reads = cluster.notes("reads", list[Key])
        ready = [c for c in waiting if best and best.step > arrived_at[c.id] and best.key in reads.get(c.id, ())]
        if not (best and best.sealed and ready) or self._weighed == (best, ready):
            return None
        self._weighed = best, ready
        assert self._agent.attempt
        if self._node.settings.limits.spent(state.history.after_progress()):
            return None
        names = ", ".join(info.name for info in ready)
        script = state.script | self._agent.attempt.script
        facts = Facts(planned=True, newcomers=[info.id for info in ready])
        found = Diagnosis(Cause.RENDEZVOUS, None, f"{names} can join, now that a checkpoint is saved", facts=facts)
        offers = [*state.assignments, *(Assignment(info.id, info.name, info.ranks) for info in ready)]
        placement = self._plan_placement(offers, state.plan, script, state.history, grow=True)
        if isinstance(placement, Placement) and len(placement.assignments) > len(state.assignments):
            return found
        self._node.warn(
            f"{names} stays a spare: {placement if isinstance(placement, str) else 'no more ranks would fit'}"
        )
        return None

    def _why_leave_out(self, diagnosis: Diagnosis, decision: Decision, history: History) -> str | None:
        if diagnosis.cause == Cause.GPU_FAULT and diagnosis.known.proof:
            spare_gpu = not decision.stop and diagnosis.evidence.spare_gpus
            return None if spare_gpu else "it has a bad GPU, and no spare"
        if blamed_node(diagnosis, history) and not diagnosis.known.lost:
            return f"it was at fault in {BLAMES_TO_LEAVE_OUT} failures in a row"
        return None

    def _place(self, offers: list[Assignment], plan: Plan, diagnosis: Diagnosis, history: History) -> Placement | Stop:
        state, newcomers = self._agent.state, diagnosis.known.newcomers
        if newcomers:
            offers = [offer for offer in offers if state.assignment_of(offer.id) or offer.id in newcomers]
        placement = self._plan_placement(offers, plan, diagnosis.evidence.script, history, grow=bool(newcomers))
        if isinstance(placement, str) and newcomers:
            placement = self._plan_placement(offers, plan, diagnosis.evidence.script, history, grow=False)
        if isinstance(placement, str):
            return Stop(placement, _FIX)
        return self._membership.why_not_go_on() or placement

    def _plan_placement(
        self, offers: list[Assignment], plan: Plan, script: Script, history: History, grow: bool
    ) -> Placement | str:
        state = self._agent.state
        offers = [offer for offer in offers if offer.name not in state.left_out]
        # A node that has been started again takes its own seat, if it still has the GPUs for it.
        before = [
            replace(
                assignment,
                id=next(
                    (o.id for o in offers if o.name == assignment.name and o.ranks >= assignment.ranks), assignment.id
                ),
            )
            for assignment in state.assignments
        ]
        if self._cluster.me.node_rank is None:
            offers = in_their_old_places(before, offers)
        return place(before, offers, self._membership.nodes, plan, script, history, self._node.settings.limits, grow)

    def _with_placement(self, decision: Decision, placement: Placement) -> tuple[Decision, Placement]:
        *cures, start = decision.remedies
        return replace(decision, remedies=(*cures, *placement.remedies, start)), placement
