"""The leader's inquiry into an attempt: it ends the ranks on every node, and pools what the nodes know."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from healrun_policies import Cause, Diagnosis, Evidence, Script
from healrun_policies.diagnosis.across import LostNode, combine, diagnose_job, on_node

from ..checkpoints.catalog import Key
from ..node.agent import NodeAgent
from ..node.requests import AttemptResult, AttemptStatus, JobState
from ..ranks.extra_args import named_options
from ..system.text import short
from .build import Node
from .requeue import Requeue


class FailureAnalysis:
    def __init__(self, node: Node, member: NodeAgent, requeue: Requeue) -> None:
        self._node, self._cluster, self._member, self._requeue = node, node.cluster, member, requeue
        why_ended = member.attempt.why_ended if member.attempt else AttemptStatus()
        self._cluster.set_training(None)
        self.accounts = self._cluster.ask(member.testify, why_ended, give_up=lambda: node.signals.hurry)
        self.signals = {id: account.signal for id, account in self.accounts.items() if account.signal}
        self._catch_up()
        standing = member.standing
        self._current = {id: o for id, o in self.accounts.items() if o.attempt == standing.attempt}
        self._testimonies = [o.testimony for o in self._current.values() if o.testimony]
        self._evidence = replace(combine(self._testimonies), exits=())  # for a failure that is no rank's
        self._readable = self._pool_checkpoints() if standing.attempt else {}
        self._concluded = AttemptResult(0, 0)

    def diagnose(self, cut_off: str | None) -> Diagnosis | None:
        """None if the attempt succeeded. `cut_off` is why SLURM ends the allocation, if it does."""
        diagnosis = self._requeue.carried or diagnose_job(self._testimonies, self._losses())
        if cut_off and not self._requeue.carried:
            diagnosis = Diagnosis(Cause.PREEMPTED, None, cut_off, evidence=self._evidence)
        # Ranks that were ended for want of a leader leave no sign of a failure.
        if not diagnosis and not all(account.completed for account in self._current.values() if account.testimony):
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
        if self._member.standing.attempt:
            step = self._evidence.step if self._testimonies else self._node.checkpoints.best_step
            sizes = [account.world_size for account in self._current.values()]
            self._concluded = AttemptResult(step, max(sizes, default=0) or self._member.standing.plan.world_size)
            self._announce(replace(self._concluded, diagnosis=diagnosis))

    def warn_all(self, warnings: Sequence[str]) -> None:
        if warnings:
            self._announce(replace(self._concluded, warnings=tuple(warnings)))

    def choose_checkpoint(self, standing: JobState) -> None:
        """Rules out those that the next attempt must not, or cannot, resume from."""
        checkpoints = self._node.checkpoints
        checkpoints.roll_back(standing.plan.overrides.get("roll_back"))
        good = checkpoints.catalog.good()
        blind = [[s.name for s in standing.seats if saved.key not in self._readable.get(s.id, ())] for saved in good]
        if self._cluster.alone or not good or not blind[0]:
            return
        if [] in blind:
            for saved, names in zip(good[: blind.index([])], blind, strict=False):
                saved.flaw = f"cannot be read on {', '.join(names)}"
            return
        # The script may load it on rank 0 and send it round. The proof of the resume will show.
        path = short(good[0].path_for())
        self.warn_all([f"{', '.join(blind[0])} cannot read {path}; save to a file system that all nodes share"])

    def _announce(self, conclusion: AttemptResult) -> None:
        self._cluster.tell(self._member.conclude, conclusion)
        self._member.conclude(conclusion)

    def _catch_up(self) -> None:
        cluster, member = self._cluster, self._member
        ahead = max(self.accounts, key=lambda id: self.accounts[id].attempt)
        if self.accounts[ahead].attempt > member.standing.attempt:
            for briefing in cluster.ask(member.briefing, None, [ahead]).values():
                member.brief(briefing)
        elif not member.standing.attempt:
            self._requeue.take_over()
        if any(account.attempt < member.standing.attempt for account in self.accounts.values()):
            cluster.tell(member.brief, member.briefing())

    def _pool_checkpoints(self) -> dict[str, list[Key]]:
        cluster, member, checkpoints = self._cluster, self._member, self._node.checkpoints
        holdings = {id: account.holding for id, account in self._current.items()}
        by_name = {card.name: id for id, card in cluster.present.items() if id in self.accounts}
        names = {seat.id: seat.name for seat in member.standing.seats}
        # A node's files go to its successor on the same host, since they may be on that host's own disk.
        heirs = {id: by_name.get(names.get(id, ""), cluster.me.id) for id in checkpoints.keepers() - holdings.keys()}
        if heirs:
            holdings |= cluster.ask(member.inherit, heirs, set(heirs.values()))
        return {} if cluster.alone else cluster.ask(member.share, list(holdings.values()), self.accounts)

    def _losses(self) -> list[LostNode]:
        standing, member = self._member.standing, self._member
        if member.attempt and member.attempt.all_succeeded:
            return []
        lost = [s for s in standing.seats if s.id not in self._current or not self._current[s.id].testimony]
        return [
            LostNode(
                seat.name,
                standing.first_rank(seat.id),
                self._cluster.gone.get(seat.id, False),
                signal.Signals(member.left[seat.id]).name if seat.id in member.left else "",
            )
            for seat in lost
        ]

    def _late_losses(self, diagnosis: Diagnosis) -> list[str]:
        """A node that is lost once the attempt has its diagnosis fails no attempt, and yet belongs in the record."""
        return [
            f"in the recovery from attempt {last['number']}, {diagnosis.summary}"
            for last in self._node.journal.report["attempts"][-1:]
            if last["cause"] and set(diagnosis.facts.get("lost", ())) - set(last["facts"].get("lost", ()))
        ]

    def _review(self, diagnosis: Diagnosis) -> Diagnosis:
        cards = self._cluster.present
        reviews = self._cluster.ask(self._member.review, replace(diagnosis, evidence=Evidence()), self._current)
        names = {id: cards[id].name for id in reviews if id in cards}

        def relevance(id: str) -> tuple[bool, bool, bool]:
            review = reviews[id]
            its_own = names.get(id) == diagnosis.facts.get("node")
            return (
                "proof" in review.facts and (its_own or "proof" not in diagnosis.facts),
                its_own,
                bool(review.evidence.gpus),
            )

        if not reviews:
            return diagnosis
        id = max(reviews, key=relevance)
        review, standing = reviews[id], self._member.standing
        seat = standing.seat_of(id)
        evidence = replace(
            diagnosis.evidence,
            gpus=review.evidence.gpus,
            spare_gpus=review.evidence.spare_gpus,
            nodes=len(standing.seats),
            ranks_elsewhere=standing.plan.world_size - seat.ranks if seat else 0,
        )
        review = replace(review, evidence=evidence)
        return on_node(review, names.get(id)) if "proof" in review.facts and not self._cluster.alone else review

    def _remember_script(self, seen: Script) -> Script:
        """An attempt that dies early has seen less of the script than the ones before it."""
        script, settings = self._member.standing.script | seen, self._node.settings
        return replace(script, named=named_options(settings.batch_args, settings.args, script))
