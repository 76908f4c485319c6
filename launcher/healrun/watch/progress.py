"""Watches for a job that has gone quiet, and has it judged."""

from dataclasses import replace

from healrun_policies import Cause, Diagnosis, Error, Evidence, Exit
from healrun_policies.diagnose import diagnose
from healrun_policies.hangs import Quiet, RankView, explain_timeout, judge
from healrun_policies.signatures import match

from ..supervisor.probes import Message, Peer
from .examine import Usage, examine
from .watcher import Scene, Watcher

_SECONDS_TO_SEE_WORK = 0.4


class Progress(Watcher):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._quiet = Quiet(self.node.settings.hang_timeout)
        self._usage: Usage | None = None
        self._next_examination = 0.0  # in seconds of quiet
        self._last_views: list[RankView] = []
        self._warned = False
        self._finding: Diagnosis | None = None
        self._timed_out: Diagnosis | None = None

    def hear(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "lost_batch" and not self._finding:
            error = Error(tuple(message["chain"]), message["traceback"], message["place"])
            parent = next((rank.rank for rank in self.probes.ranks if rank.pid == peer.parent), None)
            found = diagnose(Evidence((Exit(parent or peer.slot, 1, error=error),)))
            if found.cause in (Cause.SHM_EXHAUSTED, Cause.FD_EXHAUSTED):  # a worker's other errors may be harmless
                self._finding = replace(found, summary=f"a loader worker of {found.summary}")

    def look(self, now: float) -> Diagnosis | None:
        if self._finding:
            return self._finding  # that rank can never get its batch, so there is nothing to wait for
        ranks, quiet = self.probes.living_ranks, self._quiet
        if not self._timed_out and any(_timed_out(rank) for rank in ranks):
            self._timed_out = self._explain_timeout()  # now, before the late rank finds its peers gone
        self._tick(now)
        if quiet.seconds < quiet.deadline / 2 or not (ranks and self.node.settings.hang_timeout):
            self._usage, self._next_examination, self._warned = None, 0.0, False
            return None
        self._usage = self._usage or Usage(ranks)
        if quiet.seconds < max(quiet.deadline, self._next_examination):
            return None
        return self._examine()

    def revise(self, diagnosis: Diagnosis) -> Diagnosis:
        """torch's own timeout names a victim. The rank that did not come may still be there to look at."""
        timed_out = diagnosis.cause == Cause.HANG and diagnosis.rank is None and "stacks" not in diagnosis.facts
        found = self._timed_out or (self._explain_timeout() if timed_out else None)
        only_victims = diagnosis.cause in (Cause.HANG, Cause.NETWORK) and diagnosis.rank is None
        return found if found and only_victims else diagnosis

    def _tick(self, now: float) -> None:
        ranks = self.probes.ranks
        activity = [rank.activity for rank in ranks], self.node.checkpoints.writing.activity()
        fetching, fed = (any(rank.count(name) for rank in ranks) for name in ("fetching", "batches"))
        self._quiet.tick(now, activity, self.probes.steps, fetching, fed)

    def _examine(self) -> Diagnosis | None:
        assert self._usage
        quiet, loop, before = self._quiet, self.node.loop, self._usage
        views = self._last_views = examine(loop, self.probes, before)
        self._usage = Usage(self.probes.living_ranks)  # afterwards, or the dumps that we asked for would look like work
        self._tick(quiet.last_tick)
        if not quiet.seconds or not views:
            return None  # it moved while we looked
        self._next_examination = quiet.seconds + min(max(quiet.deadline / 2, quiet.seconds / 50), 300)

        failed = next((rank for rank in self.probes.living_ranks if rank.uncaught and rank.fatal_error), None)
        verdict = judge(views, quiet, self.node.checkpoints.base_step + self.probes.steps, self.scene.history)
        if failed and not any(view.in_debugger for view in views):
            # It raised, and then something kept its process from ending.
            return diagnose(Evidence((Exit(failed.rank or 0, 1, error=failed.fatal_error),), trained=True))
        if isinstance(verdict, str):
            quiet.excuse()
            if verdict and not self._warned:
                self._warned = True
                self.node.warn(verdict, once_for=verdict.partition(" s: ")[2].partition("\n")[0])
            return None
        if verdict is None or not self.scene.unless_last_attempt(verdict):
            return None
        closer = {view.rank: view for view in examine(loop, self.probes, before, certain_hang=True)}
        views = [view.completed_by(closer.get(view.rank)) for view in views]
        final = judge(views, quiet, self.node.checkpoints.base_step + self.probes.steps, self.scene.history, sure=True)
        if isinstance(final, Diagnosis):
            return final
        quiet.excuse()
        return None

    def _explain_timeout(self) -> Diagnosis | None:
        victims = {rank.rank for rank in self.probes.ranks if _timed_out(rank) or rank.gone_at}
        before = Usage(self.probes.living_ranks)
        self.node.loop.run_until(lambda: False, _SECONDS_TO_SEE_WORK)
        views = [view for view in examine(self.node.loop, self.probes, before) if view.rank not in victims]
        step = self.node.checkpoints.base_step + self.probes.steps
        # Under NCCL the victim takes a minute to die, by when the late rank may have moved on.
        return explain_timeout(views, step) or explain_timeout(self._last_views if self._quiet.seconds else [], step)


def _timed_out(rank: Peer) -> bool:
    return bool(rank.error and match(rank.error.chain[0]) == Cause.HANG and "DataLoader" not in rank.error.chain[0])
