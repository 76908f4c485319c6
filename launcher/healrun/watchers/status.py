"""Reads the ranks for the status file, the metrics and the record's plots."""

import time
from typing import Any

from healrun_policies.model import stacks

from ..ranks.inspection import Usage, examine
from ..ranks.probe_server import ProbedProcess
from ..record.bounds import Pace
from ..record.status import SECONDS_BETWEEN_WRITES
from .memory import resident
from .watcher import AttemptContext, Watcher

_SECONDS_FOR_A_RATE = 30.0
_SECONDS_BEFORE_THE_FIRST_STEP = 0.2  # so that a plot begins where the attempt did


class StatusUpdater(Watcher):
    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        self._next_look, self._pace = 0.0, Pace(time.monotonic())
        self._past: list[tuple[float, dict[ProbedProcess, int]]] = []

    def poll(self, now: float) -> None:
        status, ranks = self.node.status, self.probes.living_ranks
        self.node.checkpoints.record_best(now)
        self.node.checkpoints.note_steps(self.probes.steps, now)
        if status.stacks_wanted and status.stacks_wanted != status.stacks.get("for"):
            self._answer(status.stacks_wanted)
        if now < self._next_look or not ranks:
            return
        steps = {rank: rank.steps for rank in ranks}
        self._next_look = now + (SECONDS_BETWEEN_WRITES if any(steps.values()) else _SECONDS_BEFORE_THE_FIRST_STEP)
        self._past = [*(past for past in self._past if past[0] > now - _SECONDS_FOR_A_RATE), (now, steps)]
        status.ranks = [self._row(rank, now) for rank in sorted(ranks, key=lambda rank: rank.best_rank)]
        if any(steps.values()) and self._pace.take(now):
            memory = sum(row["memory"] for row in status.ranks)
            self.node.journal.write("sample", step=max(row["step"] for row in status.ranks), memory=memory)

    def _row(self, rank: ProbedProcess, now: float) -> dict[str, Any]:
        steps, gpus = self._past[-1][1][rank], self.node.gpus
        since, before = next(((at, then[rank]) for at, then in self._past if then.get(rank)), (now, 0))
        uuid = gpus.of_rank.get(rank.best_rank)
        reading = next((each for each in gpus.host.monitor.latest() if each.id == uuid), None) if uuid else None
        workers = [p.pid for p in self.probes.peers if p.is_worker and p.parent == rank.pid and p.gone_at is None]
        return {
            "rank": rank.best_rank,
            "pid": rank.pid,
            "step": self.node.checkpoints.base_step + steps,
            "rate": (steps - before) / (now - since) if now > since else None,
            "enqueued": rank.count("enqueued"),
            "completed": rank.count("completed"),
            "memory": sum(map(resident, (rank.pid, *workers))),
            "gpu": reading.index if reading else None,
            "gpu_memory": reading.used if reading else None,
        }

    def _answer(self, word: str) -> None:
        views = examine(self.node.loop, self.probes, Usage(self.probes.living_ranks))
        lines = {
            view.rank: ["  (stopped by a signal)"] if view.stopped else stacks.lines(view.own_stack) for view in views
        }
        self.node.status.stacks = {"for": word, "ranks": list(lines.items())}
