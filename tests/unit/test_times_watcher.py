"""How a node's counters are summed up for the search for slow ranks."""

import collections
from unittest import mock

import pytest

from healrun.probe.protocol.counters import Counter
from healrun.watchers.stragglers import TIMES, TimesWatcher


class Node:
    """This is a watcher over two ranks with a GPU each, whose counters the test sets."""

    def __init__(self):
        self.counts = [collections.Counter(), collections.Counter()]
        ranks = [mock.Mock(best_rank=4 + slot, count=counts.__getitem__) for slot, counts in enumerate(self.counts)]
        self.probes = mock.Mock(living_ranks=ranks)
        self.cluster = mock.Mock()
        self.gpus = mock.Mock(**{"host.at_start": [], "spares.return_value": ("spare",)})
        self.gpus.usage.of = lambda rank: [f"gpu{rank}"]
        self.watcher = TimesWatcher(mock.Mock(probes=self.probes), self.cluster, self.gpus)

    def look(self, now, steps):
        """Return what the watcher publishes, if anything."""
        self.probes.steps = steps
        self.cluster.publish.reset_mock()
        self.watcher.poll(now)
        if not self.cluster.publish.called:
            return None
        self.cluster.publish.assert_called_once_with(TIMES, self.watcher.latest)
        return self.watcher.latest


@pytest.fixture
def node():
    return Node()


def test_the_times_are_of_what_was_counted_between_two_looks(node):
    for counts in node.counts:
        counts.update({Counter.BACKWARDS: 20, Counter.BEATS: 100, Counter.BEATS_WAITING: 90, Counter.FETCH_NS: 7e9})
    assert node.look(10, steps=10) is None
    for counts in node.counts:
        counts.update({Counter.BACKWARDS: 16, Counter.BEATS: 20, Counter.COMPUTE_MEDIAN_NS: 1e8})
    node.counts[0][Counter.BEATS_WAITING] += 15
    node.counts[1][Counter.FETCH_NS] += 1e9
    times = node.look(12, steps=18)
    assert (times.step, times.passes, times.spare_gpus) == (0.25, 2, ("spare",))
    assert [(each.rank, each.gpu, each.median, each.samples, each.waiting, each.fetching) for each in times.ranks] == [
        (4, "gpu4", 0.1, 20, 0.75, 0),
        (5, "gpu5", 0.1, 20, 0, 0.5),
    ]


def test_a_look_needs_both_a_second_and_a_new_step(node):
    assert [node.look(0, 0), node.look(10, 1), node.look(10.5, 2), node.look(15, 1)] == [None] * 4
    assert node.look(16, 3).step == 3


def test_a_slow_start_drops_out_of_the_time_of_a_step(node):
    node.look(0, 1)
    seconds = [node.look(now, steps).step for now, steps in ((100, 11), (110, 31), (120, 51))]
    assert seconds == [10, pytest.approx(110 / 30), 0.5]


@pytest.mark.parametrize("living, steps", [(1, 30), (2, 4)])
def test_the_looks_begin_anew_when_a_rank_goes_or_the_count_of_steps_falls(node, living, steps):
    node.look(0, 10)
    assert node.look(10, 20).step == 1
    del node.probes.living_ranks[living:]
    assert node.look(20, steps) is None
    assert node.look(22, steps + 1).step == 2
