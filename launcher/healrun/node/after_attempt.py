"""Answers the leader's questions about an attempt that is over."""

from dataclasses import replace

from healrun_policies import Diagnosis, Evidence, Plan, Remedy
from healrun_policies.diagnosis.across import NodeEvidence
from healrun_policies.planning.decide import Limits

from ..checkpoints.sharing import Sharing
from ..cluster.cluster import Cluster
from ..gpus.assignment import Gpus
from ..ranks.sources import Sources
from ..system.signals import Signals
from .current_job import CurrentJob
from .evidence import Outcome
from .requests import AttemptStatus, NodeReport


class AfterAttempt:
    """This stops the node's ranks and reports on them, and weighs the leader's diagnosis against the node's GPUs."""

    def __init__(
        self,
        cluster: Cluster,
        job: CurrentJob,
        sharing: Sharing,
        gpus: Gpus,
        sources: Sources,
        signals: Signals,
        limits: Limits,
    ) -> None:
        self._cluster = cluster
        self._job = job
        self._sharing = sharing
        self._gpus = gpus
        self._sources = sources
        self._signals = signals
        self._limits = limits
        self._reviews: dict[int, Diagnosis] = {}  # of the last attempt only

    def stop_ranks(self, why: AttemptStatus) -> NodeReport:
        """Answer STOP_RANKS."""
        job = self._job
        me = self._cluster.me
        job.stop_ranks(why)
        outcome = job.attempt.outcome if job.attempt else Outcome()
        remedies = self._node_remedies()
        return NodeReport(
            attempt=job.state.attempt,
            node_evidence=self._on_leaders_clock(outcome) if job.attempt else None,
            checkpoints=self._sharing.own(),
            completed=outcome.completed,
            world_size=outcome.world_size,
            fit_ranks=self._gpus.room_for(me.ranks, Plan(me.ranks, remedies=remedies)),
            node_remedies=remedies,
            signal=self._signals.stopped_by or 0,
            ended_on_warning=outcome.ended_on_warning,
            changed_sources=tuple(self._sources.changed()),
        )

    def review(self, diagnosis: Diagnosis) -> Diagnosis:
        """Answer REVIEW: add what this node's GPUs show, and drop the other evidence to keep the answer small.

        It is worked out once, since it may run a self-test and put a GPU in quarantine.
        """
        state = self._job.state
        if state.attempt not in self._reviews:
            bare = replace(diagnosis, evidence=Evidence())
            plan = state.plan_for(self._cluster.me.name)
            self._reviews = {state.attempt: self._gpus.reconsider(bare, plan, self._job.history, state.job)}
        return self._reviews[state.attempt]

    def _node_remedies(self) -> tuple[Remedy, ...]:
        """Return the choice of GPUs that is in force, or make the first one if this node has run no attempt."""
        state = self._job.state
        me = self._cluster.me
        if self._job.attempt or "exclude_gpu" in self._limits.disabled:
            return state.node_remedies.get(me.name, ())
        return self._gpus.first_remedies(me.ranks, may_restart=not self._limits.spent(state.history))

    def _on_leaders_clock(self, outcome: Outcome) -> NodeEvidence:
        ahead = self._cluster.clock_ahead
        exits = tuple(replace(exit, at=exit.at - ahead) for exit in outcome.evidence.exits)
        found_at = None if outcome.found_at is None else outcome.found_at - ahead
        return NodeEvidence(self._cluster.me.name, outcome.ranks, replace(outcome.evidence, exits=exits), found_at)
