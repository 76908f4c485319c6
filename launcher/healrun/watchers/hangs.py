"""Watches for a job that has gone quiet, and has it judged. The leader judges for all nodes."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from healrun_policies import Cause, Diagnosis, Error, Evidence, Exit
from healrun_policies.diagnosis.diagnose import diagnose
from healrun_policies.diagnosis.hangs import KeepWaiting, RankView, StallTimer, explain_timeout, judge
from healrun_policies.diagnosis.signatures import match

from ..cluster.cluster import LeadershipLost
from ..ranks.inspection import Usage, examine
from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess
from .watcher import AttemptContext, Watcher

_SECONDS_TO_SEE_WORK = 0.4
_SECONDS_BETWEEN_UPDATES = 1.0
_SECONDS_FOR_NODES_TO_ANSWER = 15.0


@dataclass(frozen=True)
class Activity:
    """All of a node's ranks in one."""

    activity: int = 0
    steps: int = 0
    fetching: bool = False
    fed: bool = False
    alive: bool = False


class HangWatcher(Watcher):
    def __init__(self, context: AttemptContext, assigned: Sequence[str]) -> None:
        super().__init__(context)
        self._assigned, self._cluster = assigned, self.node.cluster
        self._sent, self._sent_at = Activity(), 0.0
        self._baseline: Usage | None = None  # of the examination under way
        self._stall = StallTimer(self.node.settings.hang_timeout)
        self._usage: Usage | None = None
        self._next_examination = 0.0  # in seconds of quiet
        self._last_views: list[RankView] = []
        self._warned = False
        self._finding: Diagnosis | None = None
        self._timed_out: Diagnosis | None = None

    def on_message(self, peer: ProbedProcess, message: Message) -> None:
        if message["kind"] == "lost_batch" and not self._finding:
            error = Error(tuple(message["chain"]), message["traceback"], message["place"])
            parent = next((rank.rank for rank in self.probes.ranks if rank.pid == peer.parent), None)
            found = diagnose(Evidence((Exit(parent or peer.best_rank, 1, error=error),)))
            if found.cause in (Cause.SHM_EXHAUSTED, Cause.FD_EXHAUSTED):  # a worker's other errors may be harmless
                self._finding = replace(found, summary=f"a loader worker of {found.summary}")

    def poll(self, now: float) -> Diagnosis | None:
        if self._finding:
            return self._finding  # that rank can never get its batch, so there is nothing to wait for
        ranks, stall = self.probes.living_ranks, self._stall
        if not self._timed_out and any(_timed_out(rank) for rank in ranks):
            self._timed_out = self._explain_timeout()  # now, before the late rank finds its peers gone
        alive = self._tick(now)
        if stall.seconds < stall.deadline / 2 or not (alive and self.node.settings.hang_timeout):
            self._usage, self._next_examination, self._warned = None, 0.0, False
            return None
        self._usage = self._usage or Usage(ranks)
        if stall.seconds < max(stall.deadline, self._next_examination) or not self._cluster.leading:
            return None
        return self._examine()

    def answer(self) -> None:
        self._cluster.serve(self.describe_ranks)

    def describe_ranks(self, certain_hang: bool) -> list[RankView]:
        if not (certain_hang and self._baseline):
            self._baseline = self._usage or self._see_work()
        views = examine(self.node.loop, self.probes, self._baseline, certain_hang)
        if not certain_hang:
            self._last_views = views
            self._usage = Usage(self.probes.living_ranks)  # afterwards, or the dumps would look like work
        self._publish_activity(self._activity(), at_once=True)
        failed = next((rank for rank in self.probes.living_ranks if rank.uncaught and rank.fatal_error), None)
        if failed and not any(view.in_debugger for view in views):
            # It raised, and then something kept its process from ending.
            self._finding = diagnose(Evidence((Exit(failed.rank or 0, 1, error=failed.fatal_error),), trained=True))
        return views

    def inspect(self, diagnosis: Diagnosis) -> Diagnosis:
        """torch's own timeout names a victim. The rank that did not come may still be there to look at."""
        timed_out = diagnosis.cause == Cause.HANG and diagnosis.rank is None and not diagnosis.known.stacks
        found = self._timed_out or (self._explain_timeout() if timed_out else None)
        only_victims = diagnosis.cause in (Cause.HANG, Cause.NETWORK) and diagnosis.rank is None
        return found if found and only_victims else diagnosis

    def _activity(self) -> Activity:
        ranks = self.probes.ranks
        activity = b"".join(rank.activity for rank in ranks) + repr(self.node.checkpoints.writing.activity()).encode()
        fetching, fed = (any(rank.count(name) for rank in ranks) for name in ("fetching", "batches"))
        return Activity(zlib.crc32(activity), self.probes.steps, fetching, fed, bool(self.probes.living_ranks))

    def _publish_activity(self, pulse: Activity, at_once: bool = False) -> None:
        if pulse != self._sent and (at_once or time.monotonic() > self._sent_at + _SECONDS_BETWEEN_UPDATES):
            self._sent, self._sent_at = pulse, time.monotonic()
            self._cluster.note("pulse", pulse)

    def _tick(self, now: float) -> bool:
        """Returns whether the job has any ranks to judge."""
        own = self._activity()
        self._publish_activity(own)
        pulses = [own, *self._cluster.notes("pulse", Activity).values()] if self._cluster.leading else [own]
        activity, steps = [pulse.activity for pulse in pulses], max(pulse.steps for pulse in pulses)
        self._stall.tick(now, activity, steps, any(p.fetching for p in pulses), any(p.fed for p in pulses))
        return any(pulse.alive for pulse in pulses)

    def _all_views(self, certain_hang: bool) -> list[RankView]:
        """None at all unless every node answers: a rank that we cannot see may be the one at honest work."""
        deadline = time.monotonic() + _SECONDS_FOR_NODES_TO_ANSWER
        try:
            answers = self._cluster.ask(
                self.describe_ranks, certain_hang, self._assigned, lambda: time.monotonic() > deadline
            )
        except LeadershipLost:
            return []
        return [view for views in answers.values() for view in views] if len(answers) == len(self._assigned) else []

    def _see_work(self) -> Usage:
        before = Usage(self.probes.living_ranks)
        self.node.loop.run_until(lambda: False, _SECONDS_TO_SEE_WORK)
        return before

    def _examine(self) -> Diagnosis | None:
        stall, views = self._stall, self._all_views(certain_hang=False)
        self._tick(stall.last_tick)
        stall.last_tick = time.monotonic()  # the look took long, which must not pass for a suspension
        if not stall.seconds:
            return None  # it moved while we looked
        self._next_examination = stall.seconds + min(max(stall.deadline / 2, stall.seconds / 50), 300)
        if self._finding or not views:
            return self._finding

        step = self.node.checkpoints.base_step + stall.steps
        verdict = judge(views, stall, step, self.context.history)
        if isinstance(verdict, KeepWaiting):
            stall.keep_waiting()
            if verdict.warning and not self._warned:
                self._warned = True
                self.node.warn(verdict.warning, once_for=verdict.topic)
            return None
        if verdict is None or not self.context.unless_last_attempt(verdict):
            return None
        closer = {view.rank: view for view in self._all_views(certain_hang=True)}
        views = [view.completed_by(closer.get(view.rank)) for view in views]
        final = judge(views, stall, step, self.context.history, sure=True)
        if isinstance(final, Diagnosis):
            return final
        stall.keep_waiting()
        return None

    def _explain_timeout(self) -> Diagnosis | None:
        victims = {rank.rank for rank in self.probes.ranks if _timed_out(rank) or rank.gone_at}
        before = self._see_work()
        views = [view for view in examine(self.node.loop, self.probes, before) if view.rank not in victims]
        step = self.node.checkpoints.base_step + self.probes.steps
        # Under NCCL the victim takes a minute to die, by when the late rank may have moved on.
        return explain_timeout(views, step) or explain_timeout(self._last_views if self._stall.seconds else [], step)


def _timed_out(rank: ProbedProcess) -> bool:
    return bool(rank.error and match(rank.error.chain[0]) == Cause.HANG and "DataLoader" not in rank.error.chain[0])
