"""Works out the state with which each attempt begins."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from healrun_policies import Cause, Diagnosis, Failure, Plan, Policy, Stop
from healrun_policies.planning.decide import Decision, Limits, decide, next_start
from healrun_policies.planning.gpu_remedies import scout
from healrun_policies.planning.nodes import Assignment, Placement, first_nodes, spread

from ..cluster.cluster import Cluster
from ..node.current_job import CurrentJob
from ..node.requests import WARNING
from ..node.state import JobState
from .membership import Membership
from .placement import Choice, Placer
from .reports import Reports


class Planner:
    """The planner asks the policies for remedies and the placer for nodes, and makes the next state of both."""

    def __init__(
        self,
        cluster: Cluster,
        job: CurrentJob,
        policies: Mapping[str, Policy],
        placer: Placer,
        membership: Membership,
        limits: Limits,
    ) -> None:
        self._cluster = cluster
        self._job = job
        self._policies = policies
        self._placer = placer
        self._membership = membership
        self._limits = limits

    def first_state(self, reports: Reports, failed_check: Sequence[str]) -> JobState | Stop | None:
        """Return None if a node that was needed has been lost this moment, or may just have come."""
        present = self._cluster.present
        here = {info.name: info for info in present.values() if info.id in reports.by_node}
        if len(here) < self._membership.nodes[0] or (failed_check and len(present) > len(here)):
            return None
        # A node that lacks a GPU is the one to stand by.
        by_fitness = sorted(here, key=lambda name: here[name].ranks - reports.by_node[here[name].id].fit_ranks)
        found = first_nodes(by_fitness, failed_check, self._membership.nodes, self._limits)
        if isinstance(found, str):
            fix = "have it checked; add a spare node, lower MIN in --nnodes MIN:MAX, or leave out --preflight"
            return Stop(f"{', '.join(failed_check)} failed the check, and {found}", fix)
        chosen, lacking = found
        infos = [info for name, info in here.items() if name in chosen]
        plan = Plan(sum(here[name].ranks for name in (*chosen, *lacking)))
        offers = [Assignment(info.id, info.name, reports.by_node[info.id].fit_ranks) for info in infos]
        if (fit := sum(offer.ranks for offer in offers)) < plan.world_size:
            plan = plan.apply([scout(fit, ", ".join(lacking))])
        remedies = {info.name: reports.by_node[info.id].node_remedies for info in infos}
        return replace(
            self._job.state,
            attempt=1,
            plan=plan,
            assignments=spread(offers, fit),
            node_remedies=remedies,
            left_out=tuple(failed_check),
        )

    def is_worth_a_restart(self, diagnosis: Diagnosis) -> bool:
        return not self._decide(diagnosis).stop

    def choose(self, diagnosis: Diagnosis, reports: Reports, failed_check: Sequence[str]) -> Choice:
        choice = self._placer.place(diagnosis, self._decide(diagnosis), reports, failed_check)
        for warning in choice.decision.warnings:
            self._cluster.broadcast(WARNING, warning, here_too=True)
        return choice

    def next_state(self, diagnosis: Diagnosis, choice: Choice, placement: Placement) -> JobState:
        state = self._job.state
        remedies = choice.decision.remedies
        history = self._job.history
        is_free = self._job.continued or diagnosis.cause == Cause.RESCUE_REFUSED
        return replace(
            state,
            attempt=state.attempt + 1,
            plan=state.plan.apply(remedy for remedy in remedies if not remedy.switches.devices),
            history=history if is_free else history.after(Failure(diagnosis, remedies)),
            script=diagnosis.evidence.script,
            assignments=placement.assignments,
            node_remedies=choice.node_remedies,
            left_out=choice.left_out,
            best_step=max(state.best_step, self._job.progress),
            leases=state.leases + 1 if self._membership.holds_lease else state.leases,
        )

    def _decide(self, diagnosis: Diagnosis) -> Decision:
        if self._job.continued:  # the user has decided, and that spends no restart
            return Decision((next_start(diagnosis),))
        plan = self._job.state.plan_for(diagnosis.known.node or self._cluster.me.name)
        return decide(diagnosis, plan, self._job.history, self._policies, self._limits)
