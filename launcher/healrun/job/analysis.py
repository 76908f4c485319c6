"""The leader's inquiry into an attempt: it ends the ranks on every node, and pools what the nodes know."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from healrun_policies import Cause, Diagnosis, Evidence, Script
from healrun_policies.diagnosis.across import LostNode, combine, diagnose_job, on_node
from healrun_policies.model.facts import Facts

from ..checkpoints.catalog import Key
from ..node.agent import NodeAgent
from ..node.requests import AttemptResult, AttemptStatus, JobState
from ..ranks.extra_args import named_options
from ..system.text import short
from .build import Node
from .requeue import Requeue


class FailureAnalysis:
    def __init__(self, node: Node, agent: NodeAgent, requeue: Requeue) -> None:
        self._node, self._cluster, self._agent, self._requeue = node, node.cluster, agent, requeue
        why_ended = agent.attempt.why_ended if agent.attempt else AttemptStatus()
        self._cluster.set_training(None)
        self.reports = self._cluster.ask(agent.testify, why_ended, give_up=lambda: node.signals.hurry)
        self.signals = {id: report.signal for id, report in self.reports.items() if report.signal}
        self._catch_up()
        state = agent.state
        self._current = {id: o for id, o in self.reports.items() if o.attempt == state.attempt}
        self._nodes_evidence = [o.node_evidence for o in self._current.values() if o.node_evidence]
        self._evidence = replace(combine(self._nodes_evidence), exits=())  # for a failure that is no rank's
        self._readable = self._pool_checkpoints() if state.attempt else {}
        self._result = AttemptResult(0, 0)

    def diagnose(self, cut_off: str | None) -> Diagnosis | None:
        """None if the attempt succeeded. `cut_off` is why SLURM ends the allocation, if it does."""
        diagnosis = self._requeue.carried or diagnose_job(self._nodes_evidence, self._losses())
        if cut_off and not self._requeue.carried:
            diagnosis = Diagnosis(Cause.PREEMPTED, None, cut_off, evidence=self._evidence)
        # Ranks that were ended for want of a leader leave no sign of a failure.
        if not diagnosis and not all(report.completed for report in self._current.values() if report.node_evidence):
            diagnosis = Diagnosis(Cause.NETWORK, None, "the nodes lost touch with each other", evidence=self._evidence)
        if diagnosis:
            script = self._remember_script(diagnosis.evidence.script)
            evidence = replace(diagnosis.evidence, script=script, checkpoints=self._node.checkpoints.good())
            diagnosis = replace(diagnosis, evidence=evidence)
        late_losses = self._late_losses(diagnosis) if diagnosis else []
        if diagnosis and not self._requeue.carried:
            diagnosis = self._review(diagnosis)
        self.conclude(diagnosis)
        self.warn_all(late_losses)
        return diagnosis

    def conclude(self, diagnosis: Diagnosis | None) -> None:
        if self._agent.state.attempt:
            step = self._evidence.step if self._nodes_evidence else self._node.checkpoints.best_step
            sizes = [report.world_size for report in self._current.values()]
            self._result = AttemptResult(step, max(sizes, default=0) or self._agent.state.plan.world_size)
            self._announce(replace(self._result, diagnosis=diagnosis))

    def warn_all(self, warnings: Sequence[str]) -> None:
        if warnings:
            self._announce(replace(self._result, warnings=tuple(warnings)))

    def choose_checkpoint(self, state: JobState) -> None:
        """Rules out those that the next attempt must not, or cannot, resume from."""
        checkpoints = self._node.checkpoints
        checkpoints.roll_back(state.plan.switches.roll_back)
        good = checkpoints.catalog.good()
        blind = [[s.name for s in state.assignments if saved.key not in self._readable.get(s.id, ())] for saved in good]
        if self._cluster.alone or not good or not blind[0]:
            return
        if [] in blind:
            for saved, names in zip(good[: blind.index([])], blind, strict=False):
                saved.flaw = f"cannot be read on {', '.join(names)}"
            return
        # The script may load it on rank 0 and send it round. The proof of the resume will show.
        path = short(good[0].path_for())
        self.warn_all([f"{', '.join(blind[0])} cannot read {path}; save to a file system that all nodes share"])

    def _announce(self, result: AttemptResult) -> None:
        self._cluster.tell(self._agent.conclude, result)
        self._agent.conclude(result)

    def _catch_up(self) -> None:
        cluster, agent = self._cluster, self._agent
        ahead = max(self.reports, key=lambda id: self.reports[id].attempt)
        if self.reports[ahead].attempt > agent.state.attempt:
            for snapshot in cluster.ask(agent.snapshot, None, [ahead]).values():
                agent.brief(snapshot)
        elif not agent.state.attempt:
            self._requeue.take_over()
        if any(report.attempt < agent.state.attempt for report in self.reports.values()):
            cluster.tell(agent.brief, agent.snapshot())

    def _pool_checkpoints(self) -> dict[str, list[Key]]:
        cluster, agent, checkpoints = self._cluster, self._agent, self._node.checkpoints
        holdings = {id: report.holding for id, report in self._current.items()}
        by_name = {info.name: id for id, info in cluster.present.items() if id in self.reports}
        names = {assignment.id: assignment.name for assignment in agent.state.assignments}
        # A node's files go to its successor on the same host, since they may be on that host's own disk.
        new_owners = {
            id: by_name.get(names.get(id, ""), cluster.me.id) for id in checkpoints.owners() - holdings.keys()
        }
        if new_owners:
            holdings |= cluster.ask(agent.inherit, new_owners, set(new_owners.values()))
        return {} if cluster.alone else cluster.ask(agent.share, list(holdings.values()), self.reports)

    def _losses(self) -> list[LostNode]:
        state, agent = self._agent.state, self._agent
        if agent.attempt and agent.attempt.all_succeeded:
            return []
        lost = [s for s in state.assignments if s.id not in self._current or not self._current[s.id].node_evidence]
        return [
            LostNode(
                assignment.name,
                state.first_rank(assignment.id),
                self._cluster.gone.get(assignment.id, False),
                signal.Signals(agent.left[assignment.id]).name if assignment.id in agent.left else "",
            )
            for assignment in lost
        ]

    def _late_losses(self, diagnosis: Diagnosis) -> list[str]:
        """A node that is lost once the attempt has its diagnosis fails no attempt, and yet belongs in the record."""
        return [
            f"in the recovery from attempt {last['number']}, {diagnosis.summary}"
            for last in self._node.journal.report["attempts"][-1:]
            if last["cause"] and set(diagnosis.known.lost) - set(Facts.of(last["facts"]).lost)
        ]

    def _review(self, diagnosis: Diagnosis) -> Diagnosis:
        infos = self._cluster.present
        reviews = self._cluster.ask(self._agent.review, replace(diagnosis, evidence=Evidence()), self._current)
        names = {id: infos[id].name for id in reviews if id in infos}

        def relevance(id: str) -> tuple[bool, bool, bool]:
            review = reviews[id]
            its_own = names.get(id) == diagnosis.known.node
            return (
                bool(review.known.proof) and (its_own or not diagnosis.known.proof),
                its_own,
                bool(review.evidence.gpus),
            )

        if not reviews:
            return diagnosis
        id = max(reviews, key=relevance)
        review, state = reviews[id], self._agent.state
        assignment = state.assignment_of(id)
        evidence = replace(
            diagnosis.evidence,
            gpus=review.evidence.gpus,
            spare_gpus=review.evidence.spare_gpus,
            nodes=len(state.assignments),
            ranks_elsewhere=state.plan.world_size - assignment.ranks if assignment else 0,
        )
        review = replace(review, evidence=evidence)
        return on_node(review, names.get(id)) if review.known.proof and not self._cluster.alone else review

    def _remember_script(self, seen: Script) -> Script:
        """An attempt that dies early has seen less of the script than the ones before it."""
        script, settings = self._agent.state.script | seen, self._node.settings
        return replace(script, named=named_options(settings.batch_args, settings.args, script))
