"""The leader's choice of nodes for the next attempt."""

from dataclasses import replace

from healrun_policies import Cause, Diagnosis, History, Plan, Remedy, Script, Stop
from healrun_policies.model.policy import resume
from healrun_policies.planning.decide import RESTART, Decision
from healrun_policies.planning.nodes import (
    BLAMES_TO_LEAVE_OUT,
    Assignment,
    Placement,
    blamed_node,
    exclude_node,
    in_their_old_places,
    reseat,
)

from ..checkpoints.catalog import Key
from ..node.agent import NodeAgent
from .analysis import FailureAnalysis
from .build import Node
from .membership import Membership
from .requeue import Requeue

_FIX = "start healrun on another node with the same command, or lower MIN in --nnodes MIN:MAX"


class Placer:
    def __init__(self, node: Node, member: NodeAgent, muster: Membership, requeue: Requeue) -> None:
        self.own: dict[str, tuple[Remedy, ...]] = {}  # these two as in the next attempt's Standing
        self.left_out: tuple[str, ...] = ()
        self.to_exclude: list[str] = []  # from the next allocation
        self._node, self._cluster, self._member = node, node.cluster, member
        self._muster, self._requeue = muster, requeue
        self._best_at_arrival: dict[str, int] = {}
        self._weighed: object = None

    def after(
        self, diagnosis: Diagnosis, decision: Decision, inquest: FailureAnalysis, history: History
    ) -> tuple[Decision, Placement | Stop]:
        """The decision with what the nodes call for; and the seats, or why there are none."""
        standing, cards = self._member.standing, self._cluster.present
        culprit = diagnosis.facts.get("node", self._cluster.me.name)
        self.left_out, self.to_exclude = standing.left_out, list(diagnosis.facts.get("lost", ()))
        self.own = {card.name: inquest.accounts[id].own for id, card in cards.items() if id in inquest.accounts}
        offers = [
            Assignment(id, card.name, inquest.accounts[id].fit_ranks)
            for id, card in cards.items()
            if id in inquest.accounts
        ]

        why = self._why_leave_out(diagnosis, decision, history)
        limits = self._node.settings.limits
        start = resume() if diagnosis.evidence.checkpoints else RESTART
        if why and not limits.spent(history) and not limits.forbid([exclude_node(culprit, why), start]):
            without = Decision((exclude_node(culprit, why), start), warnings=decision.warnings)
            seating = self._reseat([o for o in offers if o.name != culprit], standing.plan, diagnosis, history)
            # A spare node is better than a smaller job, and a smaller job is better than none.
            cheaper = isinstance(seating, Placement) and not any("world_size" in r.overrides for r in seating.remedies)
            if cheaper or not any("world_size" in remedy.overrides for remedy in decision.remedies):
                if isinstance(seating, Placement):
                    self.left_out += (culprit,)
                    return self._with_seats(without, seating)
                if self._requeue.can_exclude(culprit):
                    self.to_exclude = [culprit]
                    return without, Stop(f"{culprit} is at fault: {why}")
        if decision.stop:
            return decision, decision.stop

        for remedy in (remedy for remedy in decision.remedies if "devices" in remedy.overrides):
            self.own[culprit] = Plan(0, remedies=self.own.get(culprit, ())).apply([remedy]).remedies
            fit = len(remedy.overrides["devices"])
            offers = [replace(o, ranks=min(o.ranks, fit)) if o.name == culprit else o for o in offers]
        seating = self._reseat(offers, standing.plan.apply(decision.remedies), diagnosis, history)
        return self._with_seats(decision, seating) if isinstance(seating, Placement) else (decision, seating)

    def look_out(self) -> Diagnosis | None:
        """Ends a healthy attempt for the sake of newcomers, at a moment when that costs no work."""
        standing, cluster, checkpoints = self._member.standing, self._cluster, self._node.checkpoints
        if len(standing.seats) >= self._muster.nodes[1]:
            return None
        waiting = [card for card in cluster.present.values() if not standing.seat_of(card.id)]
        if not waiting:
            return None
        best = next(iter(checkpoints.catalog.good()), None)
        arrived_at = {c.id: self._best_at_arrival.setdefault(c.id, best.step if best else 0) for c in waiting}
        reads = cluster.notes("reads", list[Key])
        ready = [c for c in waiting if best and best.step > arrived_at[c.id] and best.key in reads.get(c.id, ())]
        if not (best and best.sealed and ready) or self._weighed == (best, ready):
            return None
        self._weighed = best, ready
        assert self._member.attempt
        if self._node.settings.limits.spent(standing.history.after_progress()):
            return None
        names = ", ".join(card.name for card in ready)
        script = standing.script | self._member.attempt.script
        facts = {"planned": True, "newcomers": [card.id for card in ready]}
        found = Diagnosis(Cause.RENDEZVOUS, None, f"{names} can join, now that a checkpoint is saved", facts=facts)
        offers = [*standing.seats, *(Assignment(card.id, card.name, card.ranks) for card in ready)]
        seating = self._plan_seats(offers, standing.plan, script, standing.history, grow=True)
        if isinstance(seating, Placement) and len(seating.seats) > len(standing.seats):
            return found
        self._node.warn(f"{names} stays a spare: {seating if isinstance(seating, str) else 'no more ranks would fit'}")
        return None

    def _why_leave_out(self, diagnosis: Diagnosis, decision: Decision, history: History) -> str | None:
        if diagnosis.cause == Cause.GPU_FAULT and "proof" in diagnosis.facts:
            spare_gpu = not decision.stop and diagnosis.evidence.spare_gpus
            return None if spare_gpu else "it has a bad GPU, and no spare"
        if blamed_node(diagnosis, history) and "lost" not in diagnosis.facts:
            return f"it was at fault in {BLAMES_TO_LEAVE_OUT} failures in a row"
        return None

    def _reseat(self, offers: list[Assignment], plan: Plan, diagnosis: Diagnosis, history: History) -> Placement | Stop:
        standing, newcomers = self._member.standing, diagnosis.facts.get("newcomers")
        if newcomers:
            offers = [offer for offer in offers if standing.seat_of(offer.id) or offer.id in newcomers]
        seating = self._plan_seats(offers, plan, diagnosis.evidence.script, history, grow=bool(newcomers))
        if isinstance(seating, str) and newcomers:
            seating = self._plan_seats(offers, plan, diagnosis.evidence.script, history, grow=False)
        if isinstance(seating, str):
            return Stop(seating, _FIX)
        return self._muster.why_not_go_on() or seating

    def _plan_seats(
        self, offers: list[Assignment], plan: Plan, script: Script, history: History, grow: bool
    ) -> Placement | str:
        standing = self._member.standing
        offers = [offer for offer in offers if offer.name not in standing.left_out]
        # A node that has been started again takes its own seat, if it still has the GPUs for it.
        before = [
            replace(seat, id=next((o.id for o in offers if o.name == seat.name and o.ranks >= seat.ranks), seat.id))
            for seat in standing.seats
        ]
        if self._cluster.me.node_rank is None:
            offers = in_their_old_places(before, offers)
        return reseat(before, offers, self._muster.nodes, plan, script, history, self._node.settings.limits, grow)

    def _with_seats(self, decision: Decision, seating: Placement) -> tuple[Decision, Placement]:
        *cures, start = decision.remedies
        return replace(decision, remedies=(*cures, *seating.remedies, start)), seating
