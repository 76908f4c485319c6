"""Times a DDP model's forward and backward passes, without their waits for other ranks.

Every rank's step takes as long as the slowest one's, and the host of a slow GPU waits as long as the others. So the
passes are timed on the GPU itself, by events that are read once they are ready. The backward pass is timed up to its
last gradient, before DDP waits for the all-reduce.
"""

from __future__ import annotations

import sys
import time
import zlib
from collections import deque
from typing import Any, Mapping

from ..protocol.counters import Counter
from ..runtime import channel, compiler, events
from ..runtime.counters import counters
from ..runtime.guard import guarded
from ..runtime.hooks import patch
from . import ddp, runs
from .async_read import capturing

_WINDOW = 40  # passes. With so many, chance hardly ever puts one rank's lower quartile above another's upper one
_SUMMED_UP_EVERY = 5
_SECONDS_BETWEEN_SAMPLES = 0.05  # once the window is full. A sample costs about 150 µs
_MOST_PENDING = 8


class _State:
    """This holds the pass that is being timed, and the times of the last ones."""

    def __init__(self) -> None:
        self.model: int | None = None  # the id of the one that is timed
        self.gpu: Any = None  # a script need not have made it the current one
        self.due = 0.0
        self.marks: list[Any] = []  # the beginning and the end of each span
        self.size = 0
        self.pending: deque[tuple[list[Any], int]] = deque()
        self.times: deque[int] = deque(maxlen=_WINDOW)
        self.sizes: deque[int] = deque(maxlen=_WINDOW)
        self.was_ahead: deque[bool] = deque(maxlen=_WINDOW)
        self.count = 0


_state = _State()


def install() -> None:
    events.first_step.subscribe(_choose_model)
    events.loss_queued.subscribe(_begin_backward)


def _choose_model() -> None:
    torch = sys.modules["torch"]
    shapes = [tuple(weight.shape) for weight in runs.current_weights()]
    counters.counts[Counter.MODEL_KIND] = zlib.crc32(str(shapes).encode())
    models = list(ddp.models)
    waits_for_peers = any(isinstance(module, torch.nn.SyncBatchNorm) for model in models for module in model.modules())
    if not models or waits_for_peers or not all(map(ddp.has_replicas, models)):
        return
    weight = next(models[0].parameters())
    if weight.is_cuda or weight.device.type == "cpu":
        _state.model = id(models[0])
        _state.gpu = weight.device if weight.is_cuda else None
    if _state.model and not compiler.is_in_use() and hasattr(models[0], "_run_ddp_forward"):
        patch(torch.nn.parallel.DistributedDataParallel, "_run_ddp_forward", _forward)


def _forward(real: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_timed = not compiler.is_in_use() and id(model) == _state.model and _begin_forward(args, kwargs)
    output = real(model, *args, **kwargs)
    if is_timed:
        _end_forward()
    return output


@guarded
def _begin_forward(args: Any, kwargs: Any) -> bool:
    if not (sys.modules["torch"].is_grad_enabled() and _is_due()):
        return False
    _state.size = _size_of(args) + _size_of(kwargs)
    _state.marks = [_mark()]
    return True


@guarded
def _end_forward() -> None:
    _state.marks.append(_mark())


def _begin_backward(loss: Any) -> None:
    """A compiled forward pass is not timed, since a patch would be traced with it."""
    marks, _state.marks = _state.marks, []
    if not _state.model or getattr(loss, "grad_fn", None) is None:
        return
    if compiler.is_in_use() and _is_due():
        marks = []
        _state.size = channel.reported("batch_size") or 0
    elif len(marks) != 2:
        return
    if _state.count >= _WINDOW:
        _state.due = time.monotonic() + _SECONDS_BETWEEN_SAMPLES
    marks.append(_mark())
    size = _state.size

    @guarded
    def queue_the_end(_: Any) -> None:
        """DDP queues its wait later, and callbacks run in order."""
        if len(marks) % 2:
            sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(lambda: _end_backward(marks, size))

    if not _compiles_autograd():
        # With this mark, torch does not warn of the hook when the script saves the loss.
        loss.register_hook(sys.modules["torch.utils.hooks"].unserializable_hook(queue_the_end))


@guarded
def _end_backward(marks: list[Any], size: int) -> None:
    _state.was_ahead.append(_state.gpu is not None and not marks[-1].query())
    marks.append(_mark())
    _state.pending.append((marks, size))


def _compiles_autograd() -> bool:
    """That would trace our hook."""
    dynamo = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(dynamo, "compiled_autograd_enabled", False) is True


def _is_due() -> bool:
    """A host that never waits for its GPU may be many passes ahead of it, and then times only some."""
    if time.monotonic() < _state.due or capturing():
        return False
    _read_ready()
    return len(_state.pending) < _MOST_PENDING


def _mark() -> Any:
    if _state.gpu is None:
        return time.monotonic_ns()
    cuda = sys.modules["torch"].cuda
    event = cuda.Event(enable_timing=True)
    event.record(cuda.current_stream(_state.gpu))
    return event


def _read_ready() -> None:
    while _state.pending and (_state.gpu is None or all(mark.query() for mark in _state.pending[0][0][1::2])):
        marks, size = _state.pending.popleft()
        spans = zip(marks[::2], marks[1::2])
        _state.times.append(sum(int(a.elapsed_time(b) * 1e6) if _state.gpu else b - a for a, b in spans))
        _state.sizes.append(size)
        _state.count += 1
        if _state.count % _SUMMED_UP_EVERY == 0:
            _sum_up()


def _sum_up() -> None:
    counts = counters.counts
    counts[Counter.INPUT_SIZE] = sorted(_state.sizes)[len(_state.sizes) // 2]
    if _state.count < _WINDOW:
        return
    counts[Counter.RUNS_AHEAD] = 2 * sum(_state.was_ahead) > len(_state.was_ahead)
    times = sorted(_state.times)
    counts[Counter.COMPUTE_HIGH_NS] = times[-1 - _WINDOW // 4]
    counts[Counter.COMPUTE_MEDIAN_NS] = times[_WINDOW // 2]
    counts[Counter.COMPUTE_LOW_NS] = times[_WINDOW // 4]


def _size_of(value: Any, depth: int = 3) -> int:
    if isinstance(value, sys.modules["torch"].Tensor):
        return int(value.numel())
    if depth and isinstance(value, (list, tuple, Mapping)):
        items = value.values() if isinstance(value, Mapping) else value
        return len(value) + sum(_size_of(item, depth - 1) for item in list(items)[:64])
    return 0
