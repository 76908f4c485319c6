"""Lowers the memory for activations by running each of the model's repeated blocks again in the backward pass.

Steps, data order and schedule stay as they were, and it works at batch size 1.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import sys
import weakref
from typing import Any, Iterator

from ..protocol.counters import Counter
from ..protocol.facts import ErrorFacts
from ..runtime import events
from ..runtime.compiler import compiling
from ..runtime.counters import counters
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from ..runtime.plan import PLAN
from ..training import ddp, optimizers

_LARGEST_STATISTIC = 1 << 16  # a larger buffer is a mask or a table, which the forward pass does not change

_blocks: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    events.error_details.subscribe(_measure_model)
    if PLAN.at_import["recompute_blocks"]:
        on_import("torch.nn.modules.module", _watch_first_forward)


def find_blocks(model: Any) -> list[Any]:
    """Return the outermost modules that stand in a list beside others of their class, and have parts of their own."""
    nn = sys.modules["torch.nn"]
    children = list(model.children())
    kinds = collections.Counter(map(type, children))
    found = []
    for child in children:
        repeated = isinstance(model, (nn.Sequential, nn.ModuleList, nn.ModuleDict)) and kinds[type(child)] > 1
        # A list of lists is a model's stages, whose blocks are the better unit.
        inner = find_blocks(child) if isinstance(child, (nn.Sequential, nn.ModuleList)) or not repeated else []
        whole = repeated and not isinstance(child, nn.ModuleList) and any(True for _ in child.children())
        if inner:
            found += inner
        elif whole:
            found.append(child)
    return found


def recompute(model: Any) -> None:
    for block in find_blocks(model):
        _blocks.add(block)
        # On the class, so that the model still pickles and copies as it did.
        if not hasattr(type(block).forward, "_healrun"):
            patch(type(block), "forward", _forward)
            type(block).forward._healrun = True


def _watch_first_forward(module: Any) -> None:
    seen: weakref.WeakSet[Any] = weakref.WeakSet()

    @guarded
    def adopt(model: Any) -> None:
        if counters.counts[Counter.BACKWARDS]:
            handle.remove()
        elif model not in seen:
            seen.update(model.modules())
            recompute(model)

    handle = module.register_module_forward_pre_hook(lambda model, _: None if compiling() else adopt(model))


def _forward(real: Any, block: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (sys.modules["torch"].is_grad_enabled() and block.training and block in _blocks):
        return real(block, *args, **kwargs)
    before = [
        (part, name, buffer.clone())
        for part in block.modules()
        for name, buffer in part._buffers.items()
        if buffer is not None and buffer.numel() <= _LARGEST_STATISTIC
    ]
    draws = _random_state()
    runs: list[None] = []

    def run(_: Any, *inputs: Any) -> Any:
        runs.append(None)
        with _as_before(before, draws) if len(runs) > 1 else contextlib.nullcontext():
            return real(block, *inputs, **kwargs)

    # torch replays the random draws only of devices that it sees among the positional arguments.
    on_device = next(block.parameters(), None)
    return importlib.import_module("torch.utils.checkpoint").checkpoint(run, on_device, *args, use_reentrant=False)


def _random_state() -> list[tuple[Any, Any]]:
    """Return the state of the generators that torch does not replay, as pairs of a setter and its argument."""
    python = sys.modules.get("random")
    numpy = sys.modules.get("numpy.random")
    states = [(python.setstate, python.getstate())] if python else []
    return [*states, (numpy.set_state, numpy.get_state())] if numpy else states


@contextlib.contextmanager
def _as_before(buffers: list[tuple[Any, str, Any]], draws: list[tuple[Any, Any]]) -> Iterator[None]:
    """The second run repeats the first one's draws, and works on copies so that BatchNorm's statistics move once."""
    originals = [(part, name, part._buffers[name]) for part, name, _ in buffers]
    later = _random_state()
    for part, name, buffer in buffers:
        part._buffers[name] = buffer.clone()
    for put, state in draws:
        put(state)
    try:
        yield
    finally:
        for part, name, buffer in originals:
            part._buffers[name] = buffer
        for put, state in later:
            put(state)


def _measure_model(chain: list[BaseException], facts: ErrorFacts) -> None:
    """After an out-of-memory error, say what the model needs whatever the batch, and whether it has blocks."""
    import traceback

    if not any("memory" in str(error)[:300] or "ALLOC_FAILED" in str(error)[:300] for error in chain):
        return
    if "torch.nn" not in sys.modules:
        return
    frames = [frame for error in chain for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = [value for frame in frames for value in frame.f_locals.values()]
    models = [*ddp.models, *(value for value in values if isinstance(value, sys.modules["torch.nn"].Module))]
    sizes = {id(weight): _size(weight) for model in models for weight in model.parameters()}
    trained = 0
    for optimizer in optimizers.every():
        for group in optimizer.param_groups:
            copies = 1 + (2 if "betas" in group else 1 if group.get("momentum") or "alpha" in group else 0)
            plain = type(optimizer).__module__.startswith("torch.optim")  # others may keep their state smaller
            trained += (copies if plain else 1) * sum(_size(w) for w in group["params"] if w.requires_grad)
    if len({weight.device for model in models for weight in model.parameters() if weight.is_cuda}) > 1:
        # It is spread over several GPUs, so no one of them has to hold it all.
        sizes = {}
        trained = 0
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    facts["blocks"] = max((len(find_blocks(model)) for model in models), default=0) if version >= (1, 11) else 0
    facts["fixed_bytes"] = sum(sizes.values()) + trained
    facts["moving_model"] = any(frame.f_code.co_name == "_apply" for frame in frames)


def _size(weight: Any) -> int:
    weight = getattr(weight, "_local_tensor", weight)
    return int(weight.numel() * weight.element_size())
