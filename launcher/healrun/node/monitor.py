"""Runs an attempt's watchers, and says from them and from the ranks' exits how the attempt is going."""

import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from healrun_policies import Cause, Diagnosis, Evidence
from healrun_policies.diagnosis.diagnose import diagnose

from ..ranks.group import RankGroup
from ..system.event_loop import EventLoop
from ..system.signals import Signals
from ..watchers.watcher import Watcher
from .evidence import EvidenceCollector
from .requests import AttemptStatus


class AttemptMonitor:
    """The monitor calls each watcher in turn, and keeps the first finding. A bug in one watcher stops no other."""

    def __init__(
        self,
        ranks: RankGroup,
        watchers: Sequence[Watcher],
        collector: EvidenceCollector,
        loop: EventLoop,
        signals: Signals,
        alone: bool,
    ) -> None:
        self.finding: Diagnosis | None = None  # a watcher's reason for ending the attempt
        self.found_at: float | None = None
        self._ranks = ranks
        self._watchers = watchers
        self._collector = collector
        self._loop = loop
        self._signals = signals
        self._alone = alone  # the job has no other node
        self._success_checked = False

    @property
    def seconds_between_polls(self) -> float:
        return min(watcher.seconds_between_polls for watcher in self._watchers)

    @property
    def is_stopped(self) -> bool:
        return self._signals.stopped_by is not None

    def note(self, finding: Diagnosis | None, found_at: float | None = None) -> None:
        if finding and not self.finding:
            self.finding = finding
            self.found_at = found_at or time.monotonic()

    def poll(self) -> AttemptStatus:
        codes = self._ranks.codes
        ended = None not in codes
        if self._signals.stopped_by:
            return AttemptStatus(ended, signal=self._signals.stopped_by)
        if any(codes) and not self.finding:
            return self._status_by_exits(ended)
        if ended and codes and not self._success_checked:
            self._check_success()
        for watcher in self._active_watchers(ended):
            if not self.finding:
                now = time.monotonic()  # before any close look at a hung rank, which that rank may not survive
                self.note(self._loop.guard(partial(watcher.poll, now)), found_at=now)
        if not self.finding:
            return AttemptStatus(ended)
        grace = signal.SIGTERM if self.finding.cause == Cause.PREEMPTED else 0
        judged = bool(self.finding.known.stacks)
        status = AttemptStatus(ended, self.finding.cause, conclusive=True, judged=judged, signal=grace)
        return replace(status, saves_first=self.finding.known.saves_first)

    def inspect(self, why: AttemptStatus) -> None:
        """Let each watcher revise the diagnosis. `why` is the leader's word on the whole job."""
        self._ranks.probes.drain()
        first = self._collector.diagnosis(self.finding)
        # What failed on another node may have begun on this one.
        only_victims = not first or (first.cause == Cause.NETWORK and first.rank is None)
        if only_victims and why.cause in (Cause.HANG, Cause.RENDEZVOUS) and not why.judged:
            first = Diagnosis(why.cause, None, "")
        elif only_victims and why.cause == Cause.NON_FINITE:
            first = Diagnosis(Cause.NON_FINITE, None, "the weights or the loss are NaN")
        if self.is_stopped or not first:
            return
        revised = first
        for watcher in self._watchers:
            revised = self._loop.guard(partial(watcher.inspect, revised)) or revised
        if revised is not first:
            self.finding = revised

    def before_stop(self, why: AttemptStatus) -> None:
        cause = self.finding.cause if self.finding else why.cause
        for watcher in self._watchers:
            self._loop.guard(partial(watcher.before_stop, cause))

    def on_end(self) -> None:
        for watcher in self._watchers:
            self._loop.guard(watcher.on_end)

    def _active_watchers(self, ended: bool) -> Sequence[Watcher]:
        if not ended:
            return self._watchers
        if self._alone:
            return []
        return [watcher for watcher in self._watchers if watcher.watches_other_nodes]

    def _status_by_exits(self, ended: bool) -> AttemptStatus:
        self._ranks.probes.drain()
        found = diagnose(Evidence(self._ranks.exits()))
        # After a timeout there is no culprit to wait for, and the late rank must be seen before it moves on.
        timed_out = found.cause == Cause.HANG and not self._alone
        return AttemptStatus(ended, found.cause, conclusive=found.rank is not None or timed_out)

    def _check_success(self) -> None:
        self._success_checked = True
        self._ranks.probes.drain()  # NaN in the very last step is still a failure
        for watcher in self._watchers:
            if not self.finding:
                self.note(self._loop.guard(watcher.on_success))
