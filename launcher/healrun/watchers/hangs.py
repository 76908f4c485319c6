"""Watches for a job that has stalled. The leader judges it for all nodes."""

import re
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from healrun_policies import Cause, Diagnosis, Evidence, Exit
from healrun_policies.builtin.nccl_transport import FIRST_COLLECTIVE, NCCL_TRANSPORT
from healrun_policies.builtin.process_limit import PROCESS_LIMIT
from healrun_policies.diagnosis.diagnose import diagnose
from healrun_policies.diagnosis.first_collective import judge_first_collective
from healrun_policies.diagnosis.hangs import (
    KeepWaiting,
    error_behind_teardown,
    explain_late_start,
    explain_stall,
    explain_timeout,
    is_a_peer_in_a_collective,
    is_held,
    judge,
)
from healrun_policies.diagnosis.rank_view import RankView, awaited
from healrun_policies.diagnosis.signatures import cause_of
from healrun_policies.diagnosis.stall_timer import StallTimer
from healrun_policies.model import stacks

from ..checkpoints.tracker import Tracker
from ..cluster.cluster import Cluster, LeadershipLost
from ..cluster.topics import Publication, Request
from ..probe.protocol.counters import Counter
from ..probe.protocol.messages import LostBatch, Message
from ..ranks.decoding import as_error
from ..ranks.inspection import Usage, inspect_latecomers, inspect_others, inspect_ranks
from ..ranks.open_saves import OpenSaves
from ..ranks.probed_process import ProbedProcess, Stall
from ..settings import Settings
from ..system.event_loop import EventLoop
from .watcher import AttemptContext, Watcher

_SECONDS_TO_SEE_WORK = 0.4
_SECONDS_BETWEEN_UPDATES = 1.0
_SECONDS_FOR_NODES_TO_ANSWER = 15.0
_SECONDS_FOR_A_TEARDOWN = 5.0
_SECONDS_BETWEEN_LOOKS = 30.0  # at where a stalled rank is, for `healrun status`


@dataclass(frozen=True)
class Activity:
    """This sums up how far all of a node's ranks have come."""

    checksum: int = 0  # changes whenever any of them makes progress
    steps: int = 0
    fetching: bool = False
    fed: bool = False  # one has had a batch
    alive: bool = False
    failed_teardown: bool = False  # one is in destroy_process_group with an exception in hand


ACTIVITY = Publication("activity", Activity)
DESCRIBE_RANKS = Request("describe_ranks", bool, list[RankView])  # the question is whether the hang is certain


class HangWatcher(Watcher):
    """This watcher times how long no rank has made progress, and past the deadline finds out which one is awaited."""

    watches_other_nodes = True

    def __init__(
        self,
        context: AttemptContext,
        cluster: Cluster,
        nodes: Sequence[str],
        loop: EventLoop,
        tracker: Tracker,
        saves: OpenSaves,
        settings: Settings,
    ) -> None:
        super().__init__(context)
        self._cluster = cluster
        self._nodes = nodes  # those that have ranks
        self._loop = loop
        self._tracker = tracker
        self._saves = saves
        self._timeout = settings.hang_timeout
        self._stall = StallTimer(settings.hang_timeout)
        self._stall_timeout = settings.stall_timeout
        self._excused = 0.0  # the seconds of this stall for which the job was held, or could not be seen
        self._next_look = 0.0  # in seconds of stall
        self._places: dict[int, Stall] = {}  # by rank
        self._published = Activity()
        self._published_at = 0.0
        self._usage: Usage | None = None  # from half the deadline on
        self._baseline: Usage | None = None  # of the inspection under way
        self._next_inspection = 0.0  # in seconds of stall
        self._next_look_at_teardown: float | None = None  # in seconds of stall
        self._last_views: list[RankView] = []
        self._warned = False
        self._finding: Diagnosis | None = None
        self._timed_out: Diagnosis | None = None

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        if isinstance(message, LostBatch) and not self._finding:
            parent = next((rank for rank in self.probes.ranks if rank.pid == process.parent), process)
            found = diagnose(Evidence((Exit(parent.best_rank, 1, error=as_error(message.error)),)))
            # A worker's other errors may be harmless.
            if found.cause in (Cause.SHM_EXHAUSTED, Cause.FD_EXHAUSTED, PROCESS_LIMIT):
                self._finding = replace(found, summary=f"a loader worker of {found.summary}")

    def poll(self, now: float) -> Diagnosis | None:
        if self._finding:
            return self._finding  # that rank can never go on, so there is nothing to wait for
        stall = self._stall
        if not self._timed_out and any(map(_has_timed_out, self.probes.living_ranks)):
            self._timed_out = self._explain_timeout()  # now, before the late rank finds its peers gone
        has_ranks = self._tick(now)
        self._note_stall()
        if stall.is_overdue(self._stall_timeout, has_ranks, self._excused) and self._cluster.leading:
            return self._end_stall()
        if raised := self._look_behind_teardown():
            return raised
        if stall.seconds < stall.deadline / 2 or not (has_ranks and self._timeout):
            self._usage = None
            self._next_inspection = 0.0
            self._warned = False
            return None
        self._usage = self._usage or Usage(self.probes.living_ranks)
        if stall.seconds < max(stall.deadline, self._next_inspection) or not self._cluster.leading:
            return None
        return self._judge()

    def inspect(self, diagnosis: Diagnosis) -> Diagnosis:
        """torch's own timeout names a victim. The rank that did not come may still be there to look at."""
        # A node that has only heard of the failure has no words of its own.
        if diagnosis.cause == Cause.RENDEZVOUS and re.search("(?i)timed? ?out|^$", diagnosis.known.error):
            return explain_late_start(inspect_latecomers(self._loop, self.probes, _SECONDS_TO_SEE_WORK)) or diagnosis
        timed_out = diagnosis.cause == Cause.HANG and diagnosis.rank is None and not diagnosis.known.stacks
        found = self._timed_out or (self._explain_timeout() if timed_out else None)
        only_victims = diagnosis.cause in (Cause.HANG, Cause.NETWORK) and diagnosis.rank is None
        if found and only_victims:
            return found
        if (
            timed_out
            and self._cluster.alone
            and not self.probes.steps
            and re.search(FIRST_COLLECTIVE, diagnosis.shown_by)
        ):
            return replace(diagnosis, cause=NCCL_TRANSPORT)
        return diagnosis

    def describe_ranks(self, certain_hang: bool) -> list[RankView]:
        """Answer the leader's DESCRIBE_RANKS."""
        if not (certain_hang and self._baseline):
            self._baseline = self._usage or self._wait_to_see_work()
        views = inspect_ranks(self._loop, self.probes, self._baseline, certain_hang)
        if not certain_hang:
            self._last_views = views
            self._usage = Usage(self.probes.living_ranks)  # afterwards, or the dumps would look like work
        self._publish(self._activity(), at_once=True)
        if self._stall_timeout and not (views or certain_hang):
            views = inspect_others(self._loop, self.probes)
        # Python closes the probe's line early in its shutdown, so a rank that is slow to exit already looks gone.
        stalled_at = time.monotonic() - self._stall.seconds - _SECONDS_BETWEEN_UPDATES
        ranks = (rank for rank in self.probes.ranks if rank.gone_at is None or rank.gone_at > stalled_at)
        failed = next((rank for rank in ranks if rank.uncaught and rank.fatal_error), None)
        if failed and not any(view.in_debugger for view in views):
            # It raised, and then something kept its process from ending.
            self._finding = diagnose(Evidence((Exit(failed.rank or 0, 1, error=failed.fatal_error),), trained=True))
        return views + self._exited_since(stalled_at - self._stall.deadline)

    def _exited_since(self, moment: float) -> list[RankView]:
        """Return the ranks that have come to a good end, and that no later process has followed."""
        latest = {rank.best_rank: rank for rank in self.probes.ranks}
        return [
            RankView(number, ran_out_after=rank.count(Counter.RAN_OUT_AFTER), exited=True)
            for number, rank in latest.items()
            if rank.gone_at and rank.gone_at > moment and not (rank.fatal_error or rank.code)
        ]

    def _look_behind_teardown(self) -> Diagnosis | None:
        """That rank has failed and its peers cannot go on, so no deadline or limit on restarts applies."""
        due = self._next_look_at_teardown
        if due is None or self._stall.seconds < due or not self._cluster.leading:
            return None
        self._next_look_at_teardown = 2 * self._stall.seconds
        views = [view for view in self._look_for_a_verdict() or () if view.joined]
        is_stuck = self._stall.seconds and is_a_peer_in_a_collective(views) and not is_held(views)
        return error_behind_teardown(views) if is_stuck else None

    def _activity(self) -> Activity:
        ranks = self.probes.ranks
        counts = b"".join(rank.activity for rank in ranks) + repr(self._saves.activity()).encode()
        return Activity(
            checksum=zlib.crc32(counts),
            steps=self.probes.steps,
            fetching=any(rank.count(Counter.FETCHING) for rank in ranks),
            fed=any(rank.count(Counter.BATCHES) for rank in ranks),
            alive=bool(self.probes.living_ranks),
            failed_teardown=any(rank.count(Counter.FAILED_TEARDOWN) for rank in self.probes.living_ranks),
        )

    def _publish(self, activity: Activity, at_once: bool = False) -> None:
        due = at_once or time.monotonic() > self._published_at + _SECONDS_BETWEEN_UPDATES
        if due and activity != self._published:
            self._published = activity
            self._published_at = time.monotonic()
            self._cluster.publish(ACTIVITY, activity)

    def _tick(self, now: float) -> bool:
        """Advance the stall timer, and return whether the job has any ranks to judge."""
        own = self._activity()
        self._publish(own)
        nodes = [own, *self._cluster.published(ACTIVITY).values()] if self._cluster.leading else [own]
        self._stall.tick(
            now,
            activity=[node.checksum for node in nodes],
            steps=max(node.steps for node in nodes),
            fetching=any(node.fetching for node in nodes),
            fed=any(node.fed for node in nodes),
        )
        if not self._stall.seconds:
            self._excused = 0.0
            self._next_look = 0.0
        if not (self._stall.seconds and any(node.failed_teardown for node in nodes)):
            self._next_look_at_teardown = None
        elif self._next_look_at_teardown is None:
            self._next_look_at_teardown = self._stall.seconds + _SECONDS_FOR_A_TEARDOWN
        return any(node.alive for node in nodes)

    def _note_stall(self) -> None:
        """Leave with each rank what `healrun status` is to say of it."""
        stall = self._stall
        ranks = self.probes.living_ranks
        shown = stall.is_worth_showing(self._stall_timeout)
        if shown and ranks and stall.seconds >= self._next_look:
            self._next_look = stall.seconds + _SECONDS_BETWEEN_LOOKS
            before = Usage(ranks)
            views = inspect_ranks(self._loop, self.probes, before)
            if self._usage:
                self._usage.leave_out(before, Usage(ranks))  # or the dumps would look like work
            stall.last_tick = time.monotonic()
            late = awaited(views)
            self._places = {view.rank: Stall(0, stacks.place(view.own_stack), view not in late) for view in views}
        for rank in ranks:
            seen = self._places.get(rank.best_rank) if shown else None
            rank.stall = seen and replace(seen, seconds=stall.seconds)

    def _end_stall(self) -> Diagnosis | None:
        """The user has set this limit, so it ends the attempt even with no restart left."""
        stall = self._stall
        views = self._look_for_a_verdict()
        if not stall.seconds or self._finding:
            return self._finding
        if views is None or is_held(views):
            self._excused = stall.seconds
            return None
        closer = {view.rank: view for view in self._all_views(certain_hang=True) or ()}
        views = [view.completed_by(closer.get(view.rank)) for view in views]
        return explain_stall(views, stall.seconds, self._tracker.base_step + stall.steps)

    def _look_for_a_verdict(self) -> list[RankView] | None:
        views = self._all_views(certain_hang=False)
        self._tick(self._stall.last_tick)
        self._stall.last_tick = time.monotonic()  # the inspection took long, which must not pass for a suspension
        return views

    def _all_views(self, certain_hang: bool) -> list[RankView] | None:
        """Return None unless every node answers: a rank that we cannot see may be the one at honest work."""
        deadline = time.monotonic() + _SECONDS_FOR_NODES_TO_ANSWER
        try:
            answers = self._cluster.call(DESCRIBE_RANKS, certain_hang, self._nodes, lambda: time.monotonic() > deadline)
        except LeadershipLost:
            return None
        return [view for views in answers.values() for view in views] if len(answers) == len(self._nodes) else None

    def _wait_to_see_work(self) -> Usage:
        before = Usage(self.probes.living_ranks)
        self._loop.run_until(lambda: False, _SECONDS_TO_SEE_WORK)
        return before

    def _judge(self) -> Diagnosis | None:
        stall = self._stall
        views = [view for view in self._look_for_a_verdict() or () if view.joined]
        if not stall.seconds:
            return None  # it moved while we looked
        self._next_inspection = stall.seconds + min(max(stall.deadline / 2, stall.seconds / 50), 300)
        if self._finding or not views:
            return self._finding

        step = self._tracker.base_step + stall.steps
        seen = self.probes.facts
        if first := judge_first_collective(views, stall, seen.uses_nccl):
            return self.context.unless_last_attempt(first)
        verdict = judge(views, stall, step, self.context.history, seen.collective_timeout or 0)
        if isinstance(verdict, KeepWaiting):
            stall.keep_waiting()
            if verdict.warning and not self._warned:
                self._warned = True
                self.context.warn(verdict.warning, once_for=verdict.topic)
            return None
        if verdict is None or not self.context.unless_last_attempt(verdict):
            return None
        closer = {view.rank: view for view in self._all_views(certain_hang=True) or ()}
        views = [view.completed_by(closer.get(view.rank)) for view in views]
        final = judge(views, stall, step, self.context.history, sure=True)
        if isinstance(final, Diagnosis):
            return final
        stall.keep_waiting()
        return None

    def _explain_timeout(self) -> Diagnosis | None:
        victims = {rank.rank for rank in self.probes.ranks if _has_timed_out(rank) or rank.gone_at}
        before = self._wait_to_see_work()
        views = [view for view in inspect_ranks(self._loop, self.probes, before) if view.rank not in victims]
        step = self._tracker.base_step + self.probes.steps
        # Under NCCL the victim takes a minute to die, by when the late rank may have moved on.
        return explain_timeout(views, step) or explain_timeout(self._last_views if self._stall.seconds else [], step)


def _has_timed_out(rank: ProbedProcess) -> bool:
    return bool(rank.error and cause_of(rank.error.chain[0]) == Cause.HANG and "DataLoader" not in rank.error.chain[0])
