"""Sums up for the leader where the time of this node's ranks goes."""

import collections
import zlib
from typing import NamedTuple

from healrun_policies.hardware.stragglers import NodeTimes, RankTimes

from ..cluster.cluster import Cluster
from ..cluster.topics import Publication
from ..gpus.assignment import Gpus
from ..probe.protocol.counters import Counter
from ..ranks.probed_process import ProbedProcess
from .watcher import AttemptContext, Watcher

TIMES = Publication("times", NodeTimes)

SECONDS_BETWEEN_LOOKS = 1.0  # at the least; each holds a step
_STEPS_AVERAGED = 40
_SAMPLED = (Counter.BEATS, Counter.BEATS_WAITING, Counter.FETCH_NS)
_QUARTILES = (Counter.COMPUTE_LOW_NS, Counter.COMPUTE_MEDIAN_NS, Counter.COMPUTE_HIGH_NS)


class _Look(NamedTuple):
    """This is what the counters showed at one time."""

    at: float
    steps: int
    passes: int
    sampled: dict[ProbedProcess, list[int]]


class TimesWatcher(Watcher):
    """This watcher reads the ranks' counters once a second, and publishes what they say."""

    def __init__(self, context: AttemptContext, cluster: Cluster, gpus: Gpus) -> None:
        super().__init__(context)
        self.latest: NodeTimes | None = None
        self._cluster = cluster
        self._gpus = gpus
        self._looks: collections.deque[_Look] = collections.deque()

    def poll(self, now: float) -> None:
        looks = self._looks
        if looks and now < looks[-1].at + SECONDS_BETWEEN_LOOKS:
            return
        ranks = self.probes.living_ranks
        steps = self.probes.steps
        if not (ranks and steps) or (looks and steps == looks[-1].steps):
            return
        sampled = {rank: list(map(rank.count, _SAMPLED)) for rank in ranks}
        # Backward passes stand for steps until the first is counted.
        if looks and (sampled.keys() != looks[-1].sampled.keys() or steps < looks[-1].steps):
            looks.clear()
        looks.append(_Look(now, steps, ranks[0].count(Counter.BACKWARDS), sampled))
        while len(looks) > 2 and steps - looks[1].steps >= _STEPS_AVERAGED:
            looks.popleft()
        if len(looks) > 1:
            self.latest = self._sum_up(ranks)
            self._cluster.publish(TIMES, self.latest)

    def _sum_up(self, ranks: list[ProbedProcess]) -> NodeTimes:
        first, last = self._looks[0], self._looks[-1]
        steps = last.steps - first.steps
        times = tuple(map(self._times_of, ranks))
        spare_gpus = self._gpus.spares(self.context.plan) if any(each.gpu for each in times) else ()
        passes = (last.passes - first.passes) / steps
        return NodeTimes(self._cluster.me.name, (last.at - first.at) / steps, passes, times, spare_gpus, last.steps)

    def _times_of(self, rank: ProbedProcess) -> RankTimes:
        before, last = self._looks[-2], self._looks[-1]
        beats, waiting, fetch_ns = (
            new - old for new, old in zip(last.sampled[rank], before.sampled[rank], strict=True)
        )
        uuids = self._gpus.usage.of(rank.best_rank)
        models = [reading.name for reading in self._gpus.host.at_start if reading.id in uuids]
        low, median, high = (rank.count(counter) / 1e9 for counter in _QUARTILES)
        return RankTimes(
            rank=rank.best_rank,
            kind=zlib.crc32(str(models).encode(), rank.count(Counter.MODEL_KIND)),
            gpu=uuids[0] if len(uuids) == 1 else None,
            low=low,
            median=median,
            high=high,
            input_size=rank.count(Counter.INPUT_SIZE),
            runs_ahead=bool(rank.count(Counter.RUNS_AHEAD)),
            samples=beats,
            waiting=round(waiting / max(beats, 1), 3),
            fetching=round(fetch_ns / 1e9 / (last.at - before.at), 3),
        )
