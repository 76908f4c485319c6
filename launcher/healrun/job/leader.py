"""The loop: plan, attempt, evidence, diagnosis, decision, and round again. The leader runs it for every node."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from healrun_policies import Cause, Diagnosis, Failure, Plan, Remedy, Stop
from healrun_policies.planning.decide import Decision, decide
from healrun_policies.planning.gpu_remedies import scout
from healrun_policies.planning.nodes import Assignment, Placement, spread

from ..cluster.cluster import LeadershipLost
from ..node.agent import NodeAgent
from ..node.reporter import JobReporter
from ..node.requests import AttemptStatus, JobState, Preparation, Start
from ..slurm.allocation import AllocationEnd
from ..system.errors import UsageError
from ..system.text import short
from .analysis import FailureAnalysis
from .build import Node
from .endings import Endings
from .membership import Membership
from .placement import Placer
from .plug_ins import load_policies
from .requeue import Requeue


class Leader:
    def __init__(self, node: Node, member: NodeAgent) -> None:
        self._node, self._cluster, self._member = node, node.cluster, member
        self._policies = load_policies(node.warn)
        self._muster = Membership(node, member)
        self._requeue = Requeue(node, member)
        self._seats = Placer(node, member, self._muster, self._requeue)
        self._end = Endings(node, member, self._muster, self._requeue)
        member.lookout = lambda: self._requeue.look_out() or self._seats.look_out()

    def run(self) -> int:
        """Returns the exit code."""
        while self._member.exit_code is None:
            if self._cluster.refusal:
                raise self._cluster.refusal
            if self._cluster.leading:
                with contextlib.suppress(LeadershipLost):
                    self._lead()
            elif overdue := self._muster.leader_overdue():
                self._end.fail_alone(overdue)
            else:
                self._member.follow()
        return self._member.exit_code

    def _lead(self) -> None:
        """From the end of one attempt to the end of the next. When the nodes change, it is begun again."""
        if missing := self._muster.gather():
            return self._end.fail(missing)
        self._requeue.hurry_if_overdue(lambda diagnosis: not self._decide(diagnosis).stop)
        inquest = FailureAnalysis(self._node, self._member, self._requeue)
        fate = self._requeue.fate(inquest.accounts)
        if inquest.signals and not (fate and (fate.wants_requeue or fate.requeued)):
            return self._end.stop(inquest, fate)
        if self._requeue.done_before:
            return self._end.succeed()
        if not self._member.standing.attempt:
            return self._begin(inquest, fate)

        diagnosis = inquest.diagnose(cut_off=fate.reason if fate else None)
        if diagnosis is None:
            self._requeue.succeed()
            return self._end.succeed()

        decision, seating = self._seats.after(diagnosis, self._decide(diagnosis), inquest, self._member.history)
        inquest.warn_all(decision.warnings)
        if stop := decision.stop or self._check_sources():
            self._requeue.give_up(diagnosis if fate else None)
            return self._end.fail(stop)
        if fate or isinstance(seating, Stop):
            lack = seating if isinstance(seating, Stop) and not fate else None
            return self._end.do_without_nodes(diagnosis, lack, inquest, self._seats.to_exclude)

        standing = self._standing_after(diagnosis, decision.remedies, seating)
        inquest.choose_checkpoint(standing)
        self._start(standing, decision.remedies)

    def _decide(self, diagnosis: Diagnosis) -> Decision:
        plan = self._member.standing.plan_for(diagnosis.facts.get("node", self._cluster.me.name))
        return decide(diagnosis, plan, self._member.history, self._policies, self._node.settings.limits)

    def _check_sources(self) -> Stop | None:
        names = ", ".join(map(short, self._node.experiment.changed()))
        if names and self._node.settings.limits.strict:
            return Stop(
                f"{names} changed since the job began, and --strict forbids that", "undo the change, or start a new job"
            )
        if names:
            self._node.warn(f"the restart will run with files that changed since the job began: {names}")
        return None

    def _begin(self, inquest: FailureAnalysis, fate: AllocationEnd | None) -> None:
        if fate:
            return self._end.do_without_nodes(Diagnosis(Cause.PREEMPTED, None, fate.reason), None, inquest)
        cards = [card for card in self._cluster.present.values() if card.id in inquest.accounts]
        if len(cards) < self._muster.nodes[0]:
            return  # one was lost this moment
        cards = cards[: self._muster.nodes[1]]
        plan = Plan(sum(card.ranks for card in cards))
        seats = [Assignment(card.id, card.name, inquest.accounts[card.id].fit_ranks) for card in cards]
        if (fit := sum(seat.ranks for seat in seats)) < plan.world_size:
            plan = plan.apply([scout(fit)])
        own = {card.name: inquest.accounts[card.id].own for card in cards}
        self._start(replace(self._member.standing, attempt=1, plan=plan, seats=spread(seats, fit), own=own))

    def _standing_after(self, diagnosis: Diagnosis, remedies: Sequence[Remedy], seating: Placement) -> JobState:
        standing = self._member.standing
        return replace(
            standing,
            attempt=standing.attempt + 1,
            plan=standing.plan.apply(remedy for remedy in remedies if "devices" not in remedy.overrides),
            history=self._member.history.after(Failure(diagnosis, tuple(remedies))),
            script=diagnosis.evidence.script,
            seats=seating.seats,
            own=self._seats.own,
            left_out=self._seats.left_out,
            best_step=max(standing.best_step, self._node.checkpoints.best_step),
            leases=standing.leases + self._muster.holds_lease,
        )

    def _start(self, standing: JobState, remedies: Sequence[Remedy] = ()) -> None:
        node, cluster, member = self._node, self._cluster, self._member
        ready = cluster.ask(member.prepare, Preparation(tuple(remedies), standing, node.checkpoints.flaws()))
        term = cluster.term
        node.loop.run_until(lambda: node.signals.stopped_by, max((remedy.wait for remedy in remedies), default=0))
        cards = cluster.present
        if node.signals.stopped_by or cluster.term != term or any(seat.id not in cards for seat in standing.seats):
            return
        if any(seat.id not in ready for seat in standing.seats):
            return
        if len({ready[seat.id].step for seat in standing.seats}) > 1:
            return self._end.fail(Stop("the nodes could not put the same checkpoint in place", "see their warnings"))
        first = standing.seats[0].id
        plan = replace(standing.plan, checkpoint=node.checkpoints.in_place())
        roles = tuple(cards[seat.id].role for seat in standing.seats)
        self._muster.attempt_begins(standing)
        self._requeue.attempt_begins()
        cluster.order(member.start, Start(replace(standing, plan=plan), cards[first].host, ready[first].port, roles))


def run_job(node: Node, command: Sequence[str]) -> int:
    story = JobReporter(node, command)
    member = NodeAgent(node, story)
    try:
        return Leader(node, member).run()
    except UsageError as error:
        story.refused(str(error))
        raise
    finally:
        try:
            member.finish(AttemptStatus())
        finally:
            node.close()
