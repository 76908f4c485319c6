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
    def __init__(self, node: Node, agent: NodeAgent) -> None:
        self._node, self._cluster, self._agent = node, node.cluster, agent
        self._policies = load_policies(node.warn)
        self._membership = Membership(node, agent)
        self._requeue = Requeue(node, agent)
        self._placer = Placer(node, agent, self._membership, self._requeue)
        self._end = Endings(node, agent, self._membership, self._requeue)
        agent.lookout = lambda: self._requeue.look_out() or self._placer.look_out()

    def run(self) -> int:
        """Returns the exit code."""
        while self._agent.exit_code is None:
            if self._cluster.refusal:
                raise self._cluster.refusal
            if self._cluster.leading:
                with contextlib.suppress(LeadershipLost):
                    self._lead()
            elif overdue := self._membership.leader_overdue():
                self._end.fail_alone(overdue)
            else:
                self._agent.follow()
        return self._agent.exit_code

    def _lead(self) -> None:
        """From the end of one attempt to the end of the next. When the nodes change, it is begun again."""
        if missing := self._membership.gather():
            return self._end.fail(missing)
        self._requeue.hurry_if_overdue(lambda diagnosis: not self._decide(diagnosis).stop)
        analysis = FailureAnalysis(self._node, self._agent, self._requeue)
        fate = self._requeue.fate(analysis.reports)
        if analysis.signals and not (fate and (fate.wants_requeue or fate.requeued)):
            return self._end.stop(analysis, fate)
        if self._requeue.done_before:
            return self._end.succeed()
        if not self._agent.state.attempt:
            return self._begin(analysis, fate)

        diagnosis = analysis.diagnose(cut_off=fate.reason if fate else None)
        if diagnosis is None:
            self._requeue.succeed()
            return self._end.succeed()

        decision, placement = self._placer.after(diagnosis, self._decide(diagnosis), analysis, self._agent.history)
        analysis.warn_all(decision.warnings)
        if stop := decision.stop or self._check_sources():
            self._requeue.give_up(diagnosis if fate else None)
            return self._end.fail(stop)
        if fate or isinstance(placement, Stop):
            lack = placement if isinstance(placement, Stop) and not fate else None
            return self._end.do_without_nodes(diagnosis, lack, analysis, self._placer.to_exclude)

        state = self._state_after(diagnosis, decision.remedies, placement)
        analysis.choose_checkpoint(state)
        self._start(state, decision.remedies)

    def _decide(self, diagnosis: Diagnosis) -> Decision:
        plan = self._agent.state.plan_for(diagnosis.known.node or self._cluster.me.name)
        return decide(diagnosis, plan, self._agent.history, self._policies, self._node.settings.limits)

    def _check_sources(self) -> Stop | None:
        names = ", ".join(map(short, self._node.experiment.changed()))
        if names and self._node.settings.limits.strict:
            return Stop(
                f"{names} changed since the job began, and --strict forbids that", "undo the change, or start a new job"
            )
        if names:
            self._node.warn(f"the restart will run with files that changed since the job began: {names}")
        return None

    def _begin(self, analysis: FailureAnalysis, fate: AllocationEnd | None) -> None:
        if fate:
            return self._end.do_without_nodes(Diagnosis(Cause.PREEMPTED, None, fate.reason), None, analysis)
        infos = [info for info in self._cluster.present.values() if info.id in analysis.reports]
        if len(infos) < self._membership.nodes[0]:
            return  # one was lost this moment
        infos = infos[: self._membership.nodes[1]]
        plan = Plan(sum(info.ranks for info in infos))
        assignments = [Assignment(info.id, info.name, analysis.reports[info.id].fit_ranks) for info in infos]
        if (fit := sum(assignment.ranks for assignment in assignments)) < plan.world_size:
            plan = plan.apply([scout(fit)])
        own = {info.name: analysis.reports[info.id].node_remedies for info in infos}
        self._start(
            replace(self._agent.state, attempt=1, plan=plan, assignments=spread(assignments, fit), node_remedies=own)
        )

    def _state_after(self, diagnosis: Diagnosis, remedies: Sequence[Remedy], placement: Placement) -> JobState:
        state = self._agent.state
        return replace(
            state,
            attempt=state.attempt + 1,
            plan=state.plan.apply(remedy for remedy in remedies if not remedy.switches.devices),
            history=self._agent.history.after(Failure(diagnosis, tuple(remedies))),
            script=diagnosis.evidence.script,
            assignments=placement.assignments,
            node_remedies=self._placer.node_remedies,
            left_out=self._placer.left_out,
            best_step=max(state.best_step, self._node.checkpoints.best_step),
            leases=state.leases + self._membership.holds_lease,
        )

    def _start(self, state: JobState, remedies: Sequence[Remedy] = ()) -> None:
        node, cluster, agent = self._node, self._cluster, self._agent
        ready = cluster.ask(agent.prepare, Preparation(tuple(remedies), state, node.checkpoints.flaws()))
        term = cluster.term
        node.loop.run_until(lambda: node.signals.stopped_by, max((remedy.wait for remedy in remedies), default=0))
        infos = cluster.present
        if (
            node.signals.stopped_by
            or cluster.term != term
            or any(assignment.id not in infos for assignment in state.assignments)
        ):
            return
        if any(assignment.id not in ready for assignment in state.assignments):
            return
        if len({ready[assignment.id].step for assignment in state.assignments}) > 1:
            return self._end.fail(Stop("the nodes could not put the same checkpoint in place", "see their warnings"))
        first = state.assignments[0].id
        plan = replace(state.plan, checkpoint=node.checkpoints.in_place())
        roles = tuple(infos[assignment.id].role for assignment in state.assignments)
        self._membership.attempt_begins(state)
        self._requeue.attempt_begins()
        cluster.order(agent.start, Start(replace(state, plan=plan), infos[first].host, ready[first].port, roles))


def run_job(node: Node, command: Sequence[str]) -> int:
    reporter = JobReporter(node, command)
    agent = NodeAgent(node, reporter)
    try:
        return Leader(node, agent).run()
    except UsageError as error:
        reporter.refused(str(error))
        raise
    finally:
        try:
            agent.finish(AttemptStatus())
        finally:
            node.close()
