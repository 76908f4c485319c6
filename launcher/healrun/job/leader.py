"""The job's loop: plan, attempt, evidence, diagnosis, decision, and round again."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from healrun_policies import Cause, Diagnosis, Stop

from ..cluster.cluster import Cluster, LeadershipLost
from ..node.agent import NodeAgent
from ..node.ending import NodeEnder
from ..slurm.allocation import AllocationEnd
from .analysis import FailureAnalysis
from .continuation import Continuation
from .endings import Endings
from .membership import Membership
from .planned_save import PlannedSave
from .planner import Planner
from .preflight import Preflight
from .reports import ReportCollector, Reports
from .requeue import Requeue
from .starter import Starter

if TYPE_CHECKING:
    from ..rescue.planner import RescuePlanner


@dataclass(frozen=True)
class Leader:
    """The leader decides for every node what follows each attempt. A job of one node leads itself."""

    membership: Membership
    planned_save: PlannedSave
    collector: ReportCollector
    analysis: FailureAnalysis
    preflight: Preflight
    planner: Planner
    starter: Starter
    requeue: Requeue
    endings: Endings
    continuation: Continuation
    tidy_up: Callable[[], None]  # after older jobs
    rescue: "RescuePlanner | None"

    def lead_one_round(self) -> None:
        """Go from the end of one attempt to the end of the next. If the nodes change, the round is begun again."""
        if missing := self.membership.gather():
            return self.endings.fail(missing)
        self.requeue.hurry_if_overdue(self.planner.is_worth_a_restart)
        self.planned_save.before_stop(lambda: self.requeue.hurry_if_overdue(self.planner.is_worth_a_restart))
        self.collector.inspect_survivors()
        reports = self.collector.stop_ranks()

        cut_off = self.requeue.why_allocation_ends(reports.by_node)
        if reports.signals and not (cut_off and cut_off.has_successor):
            return self.endings.stop(reports, cut_off)
        if self.requeue.done_before:
            return self.endings.succeed()
        if not reports.attempt:
            return self._begin(reports, cut_off)

        diagnosis = self.analysis.diagnose(reports, cut_off)
        if self.rescue:
            self.rescue.take_stock(diagnosis)
        if diagnosis is None:
            return self.endings.succeed()

        failed = [] if cut_off else self.preflight.before_restart(diagnosis, reports, self.planner.is_worth_a_restart)
        choice = self.planner.choose(diagnosis, reports, failed)
        if stop := choice.decision.stop or self.starter.why_not_restart(reports):
            self.requeue.give_up(diagnosis if cut_off else None)
            return self.endings.fail(self.rescue.with_refusal(stop, diagnosis) if self.rescue else stop)
        if cut_off:
            return self.endings.do_without_nodes(diagnosis, None, reports, choice.to_exclude)
        placement = self.requeue.why_not_stay() or choice.placement
        if isinstance(placement, Stop):
            return self.endings.do_without_nodes(diagnosis, placement, reports, choice.to_exclude)

        state = self.planner.next_state(diagnosis, choice, placement)
        self.starter.choose_checkpoint(state, reports)
        remedies = (*self.starter.edits(reports), *choice.decision.remedies)
        if self.rescue:
            state, remedies = self.rescue.add_replay(state, remedies)
        if problem := self.starter.run_attempt(state, remedies):
            self.endings.fail(problem)

    def _begin(self, reports: Reports, cut_off: AllocationEnd | None) -> None:
        if cut_off:
            return self.endings.do_without_nodes(Diagnosis(Cause.PREEMPTED, None, cut_off.reason), None, reports)
        is_new = self.continuation.look_back()
        if isinstance(is_new, Stop):
            return self.endings.refuse(is_new)
        if not is_new:
            return None
        self.tidy_up()
        failed = self.preflight.before_job(reports)
        state = self.planner.first_state(reports, failed)
        if isinstance(state, Stop):
            return self.endings.lack_fit_nodes(state, reports, failed)
        if state and (problem := self.starter.run_attempt(state)):
            self.endings.fail(problem)


def take_part(cluster: Cluster, leader: Leader, agent: NodeAgent, ender: NodeEnder) -> int:
    """Lead or follow, as the cluster says, until the job has ended for this node. Return the exit code."""
    while ender.exit_code is None:
        if cluster.refusal:
            raise cluster.refusal
        if cluster.leading:
            with contextlib.suppress(LeadershipLost):
                leader.lead_one_round()
        elif overdue := leader.membership.leader_overdue():
            ender.end(leader.endings.without_a_leader(overdue))
        else:
            agent.follow()
    return ender.exit_code
