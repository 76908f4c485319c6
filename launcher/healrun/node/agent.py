"""What every node does at the leader's word, the leader's own node too."""

import signal
import time
from collections.abc import Callable
from dataclasses import replace

from healrun_policies import Diagnosis, Evidence, Grade, History, Plan, Script

from ..checkpoints.catalog import Key
from ..checkpoints.sharing import NodeCheckpoints
from ..job.build import Node
from ..ranks.logs import pass_on_error_file
from ..ranks.ports import Port
from ..ranks.sources import kept_facts
from .attempt import Attempt
from .reporter import JobReporter
from .requests import AttemptResult, AttemptStatus, Ending, JobSnapshot, JobState, NodeReport, Preparation, Ready, Start

_SECONDS_TO_PART = 15.0  # on top of the ranks' grace time, for the leader to wind the job up


class NodeAgent:
    def __init__(self, node: Node, reporter: JobReporter) -> None:
        self.state = JobState(node.job)
        self.attempt: Attempt | None = None  # the last that this node was there for
        self.exit_code: int | None = None
        self.left: dict[str, int] = {}  # the nodes that went on a signal
        self.lookout: Callable[[], Diagnosis | None] = lambda: None  # the leader's, for what concerns the whole job
        self._node, self._reporter, self._cluster = node, reporter, node.cluster
        self._late_snapshot: JobSnapshot | None = None
        self._diagnosis: Diagnosis | None = None
        self._reviewed: Diagnosis | None = None
        self._port: Port | None = None
        self._leave_by = float("inf")
        self._shared = -1
        node.cluster.listen(self.hold, self.learn, self.brief, self.conclude)

    @property
    def history(self) -> History:
        """With the progress that has been made since the attempt began."""
        return self.state.history_at(self._node.checkpoints.best_step)

    def follow(self) -> None:
        """Does the next thing that the leader asks."""
        node, cluster = self._node, self._cluster
        if cluster.serve(self.testify, self.snapshot, self.inherit, self.share, self.review, self.prepare):
            return
        if cluster.serve(self.start, self.end):
            return
        cluster.request = None
        if node.signals.stopped_by:
            patience = node.settings.shutdown_timeout + _SECONDS_TO_PART if self.attempt else 0
            self._leave_by = min(self._leave_by, time.monotonic() + patience)
        self.finish(AttemptStatus())
        if node.signals.hurry or time.monotonic() >= self._leave_by:
            self.leave()
        else:
            node.loop.run_until(lambda: cluster.request or cluster.leading, 0.2)

    def finish(self, why: AttemptStatus) -> None:
        """Ends this node's ranks, if it has any."""
        if self.attempt:
            self.attempt.finish(why)
        if snapshot := self._late_snapshot:
            self._late_snapshot = None
            self.brief(snapshot)

    def leave(self) -> None:
        """On a signal, without the others."""
        number = self._node.signals.stopped_by or signal.SIGTERM
        self.end(Ending("stopped", 128 + number, self.state.job, f"by {number.name}", may_write=False))

    # Requests.

    def testify(self, why: AttemptStatus) -> NodeReport:
        node, me = self._node, self._cluster.me
        self.finish(why)
        own = self.state.node_remedies.get(me.name, ())
        if not self.attempt and "exclude_gpu" not in node.settings.limits.disabled:
            own = node.gpus.first_remedies(me.ranks, may_restart=not node.settings.limits.spent(self.state.history))
        return NodeReport(
            attempt=self.state.attempt,
            node_evidence=self.attempt.node_evidence() if self.attempt else None,
            holding=node.checkpoints.holding(),
            completed=bool(self.attempt and self.attempt.completed),
            world_size=self.attempt.world_size if self.attempt else 0,
            fit_ranks=node.gpus.room_for(me.ranks, Plan(me.ranks, remedies=own)),
            node_remedies=own,
            signal=node.signals.stopped_by or 0,
            ended_on_warning=bool(self.attempt and self.attempt.ended_on_warning),
        )

    def snapshot(self, _: None = None) -> JobSnapshot:
        attempts = self._node.journal.report["attempts"]
        return JobSnapshot(self.state, attempts, self._node.checkpoints.everyones())

    def inherit(self, new_owners: dict[str, str]) -> NodeCheckpoints:
        node = self._node
        node.checkpoints.inherit([owner for owner, new_owner in new_owners.items() if new_owner == self._cluster.me.id])
        node.wait_for_checks()
        return node.checkpoints.holding()

    def share(self, holdings: list[NodeCheckpoints]) -> list[Key]:
        """Returns the good checkpoints that this node can read."""
        self._node.checkpoints.absorb(holdings, complete=True)
        return self._node.checkpoints.readable()

    def review(self, diagnosis: Diagnosis) -> Diagnosis:
        """With what this node's GPUs have to say, and no other evidence."""
        if not self._reviewed:
            plan = self.state.plan_for(self._cluster.me.name)
            self._reviewed = self._node.gpus.reconsider(replace(diagnosis, evidence=Evidence()), plan, self.history)
        return self._reviewed

    def prepare(self, order: Preparation) -> Ready:
        node, checkpoints, state = self._node, self._node.checkpoints, order.state
        if order.remedies:
            if not self._cluster.leading:
                checkpoints.agree(order.flaws)
            checkpoint = checkpoints.restore(state.plan.switches.spares)
            altering = any(remedy.grade == Grade.ALTERING for remedy in order.remedies)
            self._reporter.decision(order.remedies, checkpoint, pinned=checkpoints.pin() if altering else None)
        self._release_port()
        if state.assignments[0].id == self._cluster.me.id:
            self._port = Port(node.settings.master_port)
        return Ready(self._port.number if self._port else 0, checkpoints.chosen.step if checkpoints.chosen else None)

    def start(self, order: Start) -> None:
        node = self._node
        self.state, self._diagnosis, self._reviewed = order.state, None, None
        self._reporter.attempt_begins(order.state)
        node.checkpoints.begin_attempt(order.state.attempt)
        self.attempt = Attempt(node, order, self._port, self._look_out)
        self._port = None
        self.attempt.watch(outdated=lambda: self._late_snapshot is not None)

    def end(self, ending: Ending) -> None:
        node, checkpoints = self._node, self._node.checkpoints
        if ending.only and self._cluster.me.id not in ending.only:
            self.left.update(ending.only)
            return
        if ending.only:
            return self.leave()
        self.finish(AttemptStatus())
        self._release_port()
        self._reporter.open(ending.job)
        checkpoint = None
        if ending.outcome == "succeeded":
            checkpoints.release_after_success()
        else:
            checkpoint = checkpoints.leave_in_order() if ending.may_write else next(iter(checkpoints.good()), None)
        if ending.may_write and ending.all_accounted_for:
            node.lease.clear()
        if ending.outcome == "failed":
            self._pass_on_error_file()
        self._reporter.end(ending, checkpoint)
        self.exit_code = ending.code

    # News.

    def hold(self, holding: NodeCheckpoints) -> None:
        checkpoints = self._node.checkpoints
        if self.state.assignment_of(holding.owner) and not self._late_snapshot:
            checkpoints.absorb([holding])
            if not self.state.assignment_of(self._cluster.me.id):
                self._cluster.note("reads", checkpoints.readable())

    def learn(self, seen: Script) -> None:
        self.state = replace(self.state, script=self.state.script | seen)

    def brief(self, snapshot: JobSnapshot) -> None:
        if snapshot.state.attempt <= self.state.attempt or snapshot.only_for not in (None, self._cluster.me.id):
            return
        if self.attempt and not self.attempt.finished:  # the job has gone on without this node
            self._late_snapshot = snapshot
            return
        self.state, self.attempt, self._diagnosis, self._reviewed = snapshot.state, None, None, None
        self._reporter.catch_up(snapshot)
        self._node.checkpoints.start_from(snapshot.checkpoints, snapshot.state.attempt)

    def conclude(self, result: AttemptResult) -> None:
        if self._late_snapshot:
            return
        self._reporter.attempt_ended(result.step, result.world_size)
        if result.diagnosis and not self._diagnosis:
            self._diagnosis = result.diagnosis
            self._reporter.failure(result.diagnosis)
        for warning in result.warnings:
            self._node.warn(warning)

    def _look_out(self) -> Diagnosis | None:
        node = self._node
        if self._shared != node.checkpoints.version:
            self._shared = node.checkpoints.version
            self._share_script()
            if not self._cluster.alone:
                self._share_checkpoints()
        return self.lookout() if self._cluster.leading else None

    def _share_script(self) -> None:
        """A checkpoint outlives this node and this allocation, and so must the knowledge of how to resume from it."""
        assert self.attempt
        seen = self.attempt.script
        if self.state.assignments[0].id != self._cluster.me.id:  # the rest is the same on every node
            seen = Script(facts=kept_facts(seen))
        if self.state.script | seen != self.state.script:
            self.learn(seen)
            self._cluster.tell(self.learn, seen)

    def _share_checkpoints(self) -> None:
        node = self._node
        if holding := node.checkpoints.holding_if_changed():
            self._cluster.tell(self.hold, holding)
        for folder in filter(None, (node.journal.folder, node.checkpoints.hidden_folder())):
            node.lease.sign_in(str(folder))

    def _pass_on_error_file(self) -> None:
        for exit in self._diagnosis.evidence.exits if self._diagnosis and self.attempt else ():
            assert self._diagnosis and self.attempt
            if exit.rank == self._diagnosis.rank and exit.rank in self.attempt.error_files:
                pass_on_error_file(self.attempt.error_files[exit.rank], exit.code)

    def _release_port(self) -> None:
        if self._port:
            self._port.release()
            self._port = None
