"""Chooses the nodes of the next attempt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from healrun_policies import Cause, Diagnosis, History, Plan, Remedy, Script, Stop
from healrun_policies.model.policy import undo
from healrun_policies.planning.decide import Decision, Limits, next_start
from healrun_policies.planning.gpu_remedies import ranks_with_gpus
from healrun_policies.planning.nodes import (
    BLAMES_TO_LEAVE_OUT,
    Assignment,
    Placement,
    blamed_node,
    exclude_node,
    in_their_old_places,
    place,
)

from ..cluster.cluster import Cluster
from ..node.current_job import CurrentJob
from .membership import Membership
from .reports import Reports
from .requeue import Requeue

_FIX = "start healrun on another node with the same command, or lower MIN in --nnodes MIN:MAX"


@dataclass(frozen=True)
class Choice:
    """This is the policies' decision, completed with what the nodes at hand call for."""

    decision: Decision
    placement: Placement | Stop  # or why there can be none
    node_remedies: dict[str, tuple[Remedy, ...]]  # these two as in the next JobState
    left_out: tuple[str, ...]
    to_exclude: Sequence[str]  # from the next SLURM allocation


class Placer:
    """The placer shares the ranks out among the nodes, and leaves out a node that is at fault."""

    def __init__(
        self, cluster: Cluster, job: CurrentJob, membership: Membership, requeue: Requeue, limits: Limits
    ) -> None:
        self._cluster = cluster
        self._job = job
        self._membership = membership
        self._requeue = requeue
        self._limits = limits

    def place(self, diagnosis: Diagnosis, decision: Decision, reports: Reports, failed_check: Sequence[str]) -> Choice:
        state = self._job.state
        culprit = diagnosis.known.node or self._cluster.me.name
        infos = [info for info in self._cluster.present.values() if info.id in reports.by_node]
        offers = [Assignment(info.id, info.name, reports.by_node[info.id].fit_ranks) for info in infos]
        node_remedies = {info.name: reports.by_node[info.id].node_remedies for info in infos}

        if diagnosis.known.taken_back:
            return self._take_back(diagnosis, decision, offers, node_remedies)
        at_fault = dict.fromkeys(failed_check, "it failed the check")
        if why := _why_leave_out(diagnosis, decision, self._job.history):
            at_fault[culprit] = why
        if without := self._without(at_fault, offers, diagnosis, decision):
            decision, placement = without
            if isinstance(placement, Placement):
                return Choice(decision, placement, node_remedies, (*state.left_out, *at_fault), diagnosis.known.lost)
            return Choice(decision, placement, node_remedies, state.left_out, list(at_fault))
        if decision.stop:
            return Choice(decision, decision.stop, node_remedies, state.left_out, diagnosis.known.lost)

        for remedy in (remedy for remedy in decision.remedies if remedy.switches.devices):
            node_remedies[culprit] = Plan(0, remedies=node_remedies.get(culprit, ())).apply([remedy]).remedies
            fit = ranks_with_gpus(remedy.switches)
            offers = [replace(o, ranks=min(o.ranks, fit)) if o.name == culprit else o for o in offers]
        placement = self._place_after(diagnosis, offers, state.plan.apply(decision.remedies))
        return Choice(
            _with_remedies(decision, placement), placement, node_remedies, state.left_out, diagnosis.known.lost
        )

    def arrange(
        self, offers: list[Assignment], plan: Plan, script: Script, history: History, grow: bool, back: str = ""
    ) -> Placement | str:
        """Return the placement on these nodes, or why there is none."""
        state = self._job.state
        offers = [offer for offer in offers if offer.name not in state.left_out or offer.name == back]
        # A node that has been started again takes its own place, if it still has the GPUs for it.
        before = [
            replace(old, id=next((o.id for o in offers if o.name == old.name and o.ranks >= old.ranks), old.id))
            for old in state.assignments
        ]
        if self._cluster.me.node_rank is None:
            offers = in_their_old_places(before, offers)
        return place(before, offers, self._membership.nodes, plan, script, history, self._limits, grow)

    def _take_back(
        self,
        diagnosis: Diagnosis,
        decision: Decision,
        offers: list[Assignment],
        node_remedies: dict[str, tuple[Remedy, ...]],
    ) -> Choice:
        """The diagnosis names the node that has stood in for it, if one has. That is a spare again."""
        state = self._job.state
        left_out = tuple(name for name in state.left_out if name != diagnosis.known.taken_back)
        offers = [offer for offer in offers if offer.name != diagnosis.known.node]
        placement = self._place_after(diagnosis, offers, state.plan)
        decision = replace(decision, remedies=(undo("exclude_node"), *decision.remedies[-1:]))
        return Choice(_with_remedies(decision, placement), placement, node_remedies, left_out, ())

    def _without(
        self, at_fault: Mapping[str, str], offers: list[Assignment], diagnosis: Diagnosis, decision: Decision
    ) -> tuple[Decision, Placement | Stop] | None:
        """Return how the job does without these nodes, now or in its next allocation, if that is the better way."""
        if not at_fault or self._limits.spent(self._job.history):
            return None
        excluded = [exclude_node(name, why) for name, why in at_fault.items()]
        remedies = (*excluded, next_start(diagnosis))
        if self._limits.forbid(remedies):
            return None
        without = Decision(remedies, warnings=decision.warnings)
        placement = self._place_after(diagnosis, [o for o in offers if o.name not in at_fault], self._job.state.plan)
        # A spare node is better than a smaller job, and a smaller job is better than none.
        keeps_its_size = isinstance(placement, Placement) and not _resizes(placement.remedies)
        if _resizes(decision.remedies) and not keeps_its_size:
            return None
        if isinstance(placement, Placement):
            return _with_remedies(without, placement), placement
        reason = "; ".join(f"{name} is at fault: {why}" for name, why in at_fault.items())
        return (without, Stop(reason)) if all(map(self._requeue.can_exclude, at_fault)) else None

    def _place_after(self, diagnosis: Diagnosis, offers: list[Assignment], plan: Plan) -> Placement | Stop:
        job = self._job
        script = diagnosis.evidence.script
        newcomers = diagnosis.known.newcomers
        if newcomers:
            offers = [offer for offer in offers if offer.id in job.state.nodes or offer.id in newcomers]
        placement = self.arrange(offers, plan, script, job.history, bool(newcomers), diagnosis.known.taken_back)
        if isinstance(placement, str) and newcomers:
            placement = self.arrange(offers, plan, script, job.history, grow=False)
        if isinstance(placement, str):
            return Stop(placement, _FIX)
        return self._membership.why_not_go_on() or placement


def _why_leave_out(diagnosis: Diagnosis, decision: Decision, history: History) -> str | None:
    if diagnosis.cause == Cause.GPU_FAULT and diagnosis.known.proof:
        has_spare_gpu = not decision.stop and diagnosis.evidence.spare_gpus
        return None if has_spare_gpu else "it has a bad GPU, and no spare"
    if (slow := diagnosis.known.slow) and slow["move"] == "without_node":
        return "it is slow"
    if blamed_node(diagnosis, history) and not diagnosis.known.lost:
        return f"it was at fault in {BLAMES_TO_LEAVE_OUT} failures in a row"
    return None


def _resizes(remedies: Sequence[Remedy]) -> bool:
    return any(remedy.switches.world_size for remedy in remedies)


def _with_remedies(decision: Decision, placement: Placement | Stop) -> Decision:
    """Put the placement's own remedies before the resume, which always comes last."""
    if isinstance(placement, Stop):
        return decision
    *cures, start = decision.remedies
    return replace(decision, remedies=(*cures, *placement.remedies, start))
