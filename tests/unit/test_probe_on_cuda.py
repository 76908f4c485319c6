"""What the probe does about CUDA's errors and graphs, with CUDA's side staged."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from healrun.probe.protocol.counters import Counter
from healrun.probe.protocol.messages import HookFault
from healrun.probe.runtime import channel
from healrun.probe.runtime.counters import counters
from healrun.probe.runtime.events import Event
from healrun.probe.runtime.guard import guarded
from healrun.probe.training import steps


@pytest.fixture
def sent(monkeypatch):
    kinds = []
    monkeypatch.setattr(channel, "send", lambda message: kinds.append(type(message)))
    return kinds


@pytest.mark.parametrize(
    "text, reported",
    [
        ("CUDA error: an illegal memory access was encountered", []),
        ("CUDA error: device-side assert triggered", []),
        ("CUDA error: operation not permitted when stream is capturing", [HookFault]),
    ],
)
def test_an_error_that_the_scripts_kernel_left_behind_is_no_fault_of_a_hook(sent, text, reported):
    def hook():
        raise RuntimeError(text)

    assert guarded(hook)() is None
    assert sent == reported


@pytest.mark.parametrize("keep_on, calls", [(False, 1), (True, 2)])
def test_a_subscribers_fault_is_reported_once_and_stops_no_other(sent, keep_on, calls):
    faulty, sound = mock.Mock(side_effect=KeyError, __name__="faulty"), mock.Mock()
    event = Event()
    event.subscribe(faulty, keep_on)
    event.subscribe(sound)
    event.emit(1)
    event.emit(2)
    assert (sent, faulty.call_count, sound.call_count) == ([HookFault], calls, 2)


def test_a_captured_update_counts_at_each_replay_and_not_in_the_capture(sent, monkeypatch):
    class Anything:
        """This stands for a graph or an optimizer, which the probe refers to weakly."""

    monkeypatch.setattr(counters, "counts", [0] * len(Counter))
    monkeypatch.setattr(counters, "shared", True)
    monkeypatch.setattr(steps, "_state", steps._State())
    monkeypatch.setattr(steps, "_describe", lambda *_: None)
    monkeypatch.setattr(steps, "capturing", lambda: True)
    training, inference, optimizer = Anything(), Anything(), Anything()
    steps._pre_hook(optimizer, (optimizer,), {})
    for graph in training, inference:
        steps._capture_end(id, graph)
    assert steps.position() == 0
    monkeypatch.setattr(steps, "capturing", lambda: False)
    for graph in training, inference, training, training:
        steps._replay(id, graph)
    assert counters.counts[Counter.STEPS] == 3


def test_a_saving_thread_sees_a_compiled_update_but_leaves_it_to_the_training_thread_to_count(sent, monkeypatch):
    monkeypatch.setattr(counters, "counts", [0] * len(Counter))
    monkeypatch.setattr(counters, "shared", True)
    monkeypatch.setattr(steps, "_state", steps._State())
    monkeypatch.setattr(steps, "_describe", lambda *_: None)
    monkeypatch.setattr(steps, "capturing", lambda: False)
    monkeypatch.setattr(steps, "optimizers", mock.Mock())
    for _ in range(2):
        steps.count_backward(None)
    steps._state.compiled_update = True
    with ThreadPoolExecutor() as saver:
        assert saver.submit(lambda: (steps.position(), steps.in_training_thread())).result() == (1, False)
    assert counters.counts[Counter.STEPS] == 0
    assert (steps.position(), steps.in_training_thread(), counters.counts[Counter.STEPS]) == (1, True, 1)
