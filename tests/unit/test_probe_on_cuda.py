"""What the probe does about CUDA's errors and graphs, with CUDA's side staged."""

import pytest

from healrun.probe import board, channel, hooks, steps


@pytest.fixture
def sent(monkeypatch):
    kinds = []
    monkeypatch.setattr(channel, "send", lambda kind, **fields: kinds.append(kind))
    return kinds


@pytest.mark.parametrize(
    "text, reported",
    [
        ("CUDA error: an illegal memory access was encountered", []),
        ("CUDA error: device-side assert triggered", []),
        ("CUDA error: operation not permitted when stream is capturing", ["fault"]),
    ],
)
def test_an_error_that_the_scripts_kernel_left_behind_is_no_fault_of_a_hook(sent, text, reported):
    def hook():
        raise RuntimeError(text)

    assert hooks.guarded(hook)() is None
    assert sent == reported


def test_a_captured_update_counts_at_each_replay_and_not_in_the_capture(sent, monkeypatch):
    class Anything:
        """This stands for a graph or an optimizer, which the probe refers to weakly."""

    monkeypatch.setattr(board, "counts", [0] * len(board.FIELDS))
    monkeypatch.setattr(board, "shared", True)
    monkeypatch.setattr(steps, "optimizer_state", dict)
    monkeypatch.setattr(steps, "capturing", lambda: True)
    training, inference, optimizer = Anything(), Anything(), Anything()
    steps._pre_hook(optimizer, (optimizer,), {})
    for graph in training, inference:
        steps._capture_end(id, graph)
    assert steps.position() == 0
    monkeypatch.setattr(steps, "capturing", lambda: False)
    for graph in training, inference, training, training:
        steps._replay(id, graph)
    assert board.counts[board.STEPS] == 3
