"""The timing of passes, with the GPU's events staged."""

from types import SimpleNamespace

import torch

from healrun.probe.protocol.counters import Counter
from healrun.probe.runtime.counters import counters
from healrun.probe.training import compute_time


def test_passes_are_timed_although_the_host_is_far_ahead_of_the_gpu(monkeypatch):
    host = SimpleNamespace(step=0)

    def mark():
        queued_in = host.step
        return SimpleNamespace(query=lambda: host.step > queued_in + 20, elapsed_time=lambda _: 1.0)

    state = compute_time._State()
    state.model, state.gpu = 1, "cuda:0"
    monkeypatch.setattr(compute_time, "_state", state)
    monkeypatch.setattr(compute_time, "_mark", mark)
    monkeypatch.setattr(counters, "counts", [0] * len(Counter))
    weight = torch.ones(1, requires_grad=True)
    for step in range(150):
        host.step = step
        if compute_time._begin_forward((), {}):
            compute_time._end_forward()
        loss = weight.sum()
        compute_time._begin_backward(loss)
        loss.backward()
    assert list(state.times) == [2_000_000] * 40
    assert counters.counts[Counter.RUNS_AHEAD]
