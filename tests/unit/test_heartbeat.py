"""When the heartbeat may read torch's flight recorder."""

from healrun.probe.protocol.counters import Counter
from healrun.probe.runtime.counters import counters
from healrun.probe.training import collectives, heartbeat


def test_the_recorder_is_not_read_while_a_moving_rank_may_be_at_a_groups_first_collective(monkeypatch):
    numbers, reads, place = {"0": [0, None]}, [], [None]
    monkeypatch.setattr(counters, "counts", [0] * len(Counter))
    monkeypatch.setattr(collectives, "_state", collectives._State())
    monkeypatch.setattr(collectives, "_sequence_numbers", lambda: numbers)
    monkeypatch.setattr(heartbeat, "_status", lambda: reads.append(1))
    monkeypatch.setattr(heartbeat._Heartbeat, "_stands_still", lambda _: place[0] == "still")
    beating = heartbeat._Heartbeat()

    def is_read():
        reads.clear()
        beating._beat()
        return bool(reads)

    assert not is_read()
    place[0] = "still"
    assert is_read()
    place[0] = "moving"
    numbers["0"][0] = 1
    assert [is_read(), is_read()] == [False, True]

    numbers["never used"] = [0, None]
    counters.counts[Counter.STEPS] = 1
    assert is_read()
    assert collectives._new_group(is_read) is False
