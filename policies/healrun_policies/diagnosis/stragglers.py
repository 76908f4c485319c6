"""Finds a rank that is steadily slower than its peers."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean, median
from typing import NamedTuple

_FEWEST_INTERVALS = 4
_STEADY = 0.8  # of the intervals; a validation now and then is not slowness


class Interval(NamedTuple):
    """This says where one rank's time went over a stretch of steps."""

    samples: int
    waiting: float  # the share spent waiting in collectives
    fetching: float


def find_straggler(intervals: Sequence[Mapping[int, Interval]]) -> tuple[int, str] | None:
    if len(intervals) < _FEWEST_INTERVALS:
        return None
    rank = min(intervals[0], key=lambda rank: sum(interval[rank].waiting for interval in intervals))

    def against_peers(field: str) -> list[float]:
        peers = [median(getattr(one, field) for other, one in i.items() if other != rank) for i in intervals]
        return [getattr(interval[rank], field) - theirs for interval, theirs in zip(intervals, peers, strict=True)]

    lost = [-share for share in against_peers("waiting")]
    noise = 2 / math.sqrt(1 + sum(interval[rank].samples for interval in intervals))
    if mean(lost) < 0.15 + noise or mean(share > 0.1 for share in lost) < _STEADY:
        return None
    where = "data loading" if mean(against_peers("fetching")) > mean(lost) / 2 else "compute"
    return rank, (
        f"rank {rank} is steadily slower than its peers, which spend about {mean(lost):.0%} "
        f"of their time waiting for it; the time goes into {where}"
    )
