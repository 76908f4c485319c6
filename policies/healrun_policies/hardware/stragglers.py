"""Finds a rank or a node that steadily sets the job's pace, from each node's word on where its ranks' time goes."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mean, median_high, median_low
from typing import NamedTuple

_COSTLY = 0.1  # of the time that a step would take
_MORE_INPUT = 1.05
_FEWEST_LOOKS = 4  # at the waiting, which is only sampled
_MOST_LOOKS = 60
_STEADY = 0.8  # of the looks; a validation now and then is not slowness


class RankTimes(NamedTuple):
    """This says where one rank's time has gone lately."""

    rank: int
    kind: int  # only ranks of one kind, with the same weights' shapes and the same model of GPU, are compared
    gpu: str | None = None
    # The quartiles of a forward and a backward pass, in seconds, with no wait for a peer. 0 if they are not timed.
    low: float = 0.0
    median: float = 0.0
    high: float = 0.0
    input_size: int = 0
    # Since the node's last word.
    samples: int = 0
    waiting: float = 0.0  # the share spent in collectives
    fetching: float = 0.0
    runs_ahead: bool = False  # its host queues whole passes before its GPU begins them


@dataclass(frozen=True)
class NodeTimes:
    """This is one node's summary for the leader."""

    name: str
    step: float  # seconds, on average over the last few dozen
    passes: float  # backward ones, in a step
    ranks: tuple[RankTimes, ...]
    spare_gpus: tuple[str, ...] = ()
    steps: int = 0  # in this attempt


@dataclass(frozen=True)
class Straggler:
    """This is a rank for which the others wait."""

    node: NodeTimes
    times: RankTimes
    lag: float  # seconds, in each step
    where: str  # "compute", "data loading", or empty if that is not known
    is_whole_node: bool = False
    slower: float = 0.0  # its compute time over its peers', less one

    def describe(self, with_node: bool) -> str:
        who = f"rank {self.times.rank}" + (f" on {self.node.name}" if with_node else "")
        who = f"every rank on {self.node.name}" if self.is_whole_node else who
        cost = self.lag / max(self.node.step - self.lag, 0.01 * self.node.step)
        reasons = {
            "compute": f"its passes take {self.slower:.0%} longer" + (" on its GPU" if self.times.gpu else ""),
            "data loading": "the time goes into data loading",
            "": "the time goes into compute, or the script's own work on that rank",
        }
        return f"{who} is steadily slower than its peers, and makes a step {cost:.0%} longer: {reasons[self.where]}"


class _Lost(NamedTuple):
    """These are the shares of the time by which a rank waited less than its peers at one look, and fetched more."""

    waiting: float
    fetching: float
    samples: int


class Finder:
    """The finder compares like ranks: by their timed passes, and else by how much they wait over several looks."""

    def __init__(self) -> None:
        self._looks: collections.deque[dict[int, _Lost]] = collections.deque(maxlen=_MOST_LOOKS)

    def look(self, nodes: Sequence[NodeTimes]) -> Straggler | None:
        kinds: dict[int, list[RankTimes]] = collections.defaultdict(list)
        for times in (times for node in nodes for times in node.ranks):
            kinds[times.kind].append(times)
        groups = [ranks for ranks in kinds.values() if len(ranks) > 1]
        self._looks.append({rank: lost for ranks in groups for rank, lost in _against_peers(ranks).items()})
        peers = {ranks[0].kind: _typical(ranks) for ranks in groups}
        found = []
        for node in nodes:
            slow = [each for times in node.ranks if (each := self._judge(node, times, peers.get(times.kind)))]
            is_whole = len(nodes) > 1 and len(slow) == len(node.ranks) > 1
            found += [replace(each, is_whole_node=is_whole) for each in slow]
        return max(found, key=lambda each: (each.where == "compute", each.lag), default=None)

    def _judge(self, node: NodeTimes, own: RankTimes, peer: RankTimes | None) -> Straggler | None:
        if not peer or own.input_size > _MORE_INPUT * peer.input_size:
            return None
        lag = min((own.median - peer.median) * node.passes, node.step)
        if own.low > peer.high > 0 and lag >= _COSTLY * (node.step - lag):
            if peer.runs_ahead and not own.runs_ahead:
                # Its GPU waits for each launch, as after a `.item()` on this rank alone. The peer's never does.
                return Straggler(node, own, lag, "")
            return Straggler(node, own, lag, "compute", slower=own.median / peer.median - 1)
        return self._by_waiting(node, own)

    def _by_waiting(self, node: NodeTimes, own: RankTimes) -> Straggler | None:
        if len(self._looks) < _FEWEST_LOOKS or self._looks[-1][own.rank].waiting <= _COSTLY:
            return None
        looks = [look[own.rank] for look in self._looks if own.rank in look]
        lost = mean(look.waiting for look in looks)
        noise = 2 / math.sqrt(1 + sum(look.samples for look in looks))
        if lost < 1.5 * _COSTLY + noise or mean(look.waiting > _COSTLY for look in looks) < _STEADY:
            return None
        if mean(look.fetching for look in looks) > lost / 2:
            return Straggler(node, own, lost * node.step, "data loading")
        return Straggler(node, own, lost * node.step, "") if own.rank else None  # rank 0 logs, as it is meant to


def _typical(ranks: Sequence[RankTimes]) -> RankTimes:
    """Of two halves it is the faster, so that one slow node of two shows."""
    timed = [times for times in ranks if times.median] or ranks
    return sorted(timed, key=lambda times: (times.median, times.input_size))[(len(timed) - 1) // 2]


def _against_peers(ranks: Sequence[RankTimes]) -> dict[int, _Lost]:
    waiting = median_high(times.waiting for times in ranks)
    fetching = median_low(times.fetching for times in ranks)
    return {times.rank: _Lost(waiting - times.waiting, times.fetching - fetching, times.samples) for times in ranks}
