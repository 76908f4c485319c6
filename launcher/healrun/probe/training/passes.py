"""Notes each pass over a loader for training: its loop, its length, and whether it ends with a batch of one."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from ..protocol.counters import Counter
from ..protocol.facts import ErrorFacts
from ..runtime import channel, events, frames
from ..runtime.counters import counters
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from ..runtime.plan import PLAN
from . import lengths


class _Pass(NamedTuple):
    """This is a pass over a loader that began with gradients on."""

    loop: str
    length: int  # 0 if it has none


class _State:
    """This holds what is known of the latest pass."""

    def __init__(self) -> None:
        self.latest: _Pass | None = None
        self.trained_on: _Pass | None = None  # a validation may have gradients on in its loop, but no backward pass
        self.last_of_one = 0  # the size of its data set, if its last batch has one sample
        self.batches_left = 0


_state = _State()


def install() -> None:
    events.error_details.subscribe(_tell_of_last_batch)
    events.before_backward.subscribe(_note_backward)
    if PLAN.at_import["drop_last_of"]:
        on_import("torch.utils.data.dataloader", lambda module: patch(module.DataLoader, "__init__", _init))


@guarded
def note_batch(iterator: Any) -> None:
    number = getattr(iterator, "_num_yielded", 0)
    if number == 1 and sys.modules["torch"].is_grad_enabled():
        sampler = iterator._index_sampler
        iterator._healrun_pass = _Pass(frames.site(frames.running()), lengths.of_sampler(sampler) or 0)
        _state.last_of_one = _ends_with_one(sampler) and (lengths.of_dataset(iterator._dataset) or 0)
    _state.latest = getattr(iterator, "_healrun_pass", None)
    if _state.latest:
        _state.batches_left = _state.latest.length - number
    if _is_for_training(iterator):
        counters.counts[Counter.RAN_OUT_AFTER] = 0


@guarded
def note_end(iterator: Any) -> None:
    if _is_for_training(iterator):
        counters.counts[Counter.RAN_OUT_AFTER] = getattr(iterator, "_num_yielded", 0)
        events.loader_ran_out.emit()


def _is_for_training(iterator: Any) -> bool:
    own = getattr(iterator, "_healrun_pass", None)
    return not _state.trained_on or (own is not None and own.loop == _state.trained_on.loop)


def _note_backward() -> None:
    latest = _state.latest
    if not latest or latest is _state.trained_on:
        return
    if _state.trained_on and latest.loop != _state.trained_on.loop:
        counters.counts[Counter.RAN_OUT_AFTER] = 0
    _state.trained_on = latest
    channel.fact("loop", latest.loop)
    counters.counts[Counter.PASS_LENGTH] = latest.length


def _tell_of_last_batch(chain: list[BaseException], facts: ErrorFacts) -> None:
    if _state.last_of_one and not _state.batches_left:
        facts["last_of_one"] = _state.last_of_one


def _ends_with_one(batch_sampler: Any) -> bool:
    size = getattr(batch_sampler, "batch_size", None)
    samples = lengths.of_sampler(getattr(batch_sampler, "sampler", None))
    if not (isinstance(size, int) and samples) or getattr(batch_sampler, "drop_last", True):
        return False
    return samples > size and samples % size == 1


def _init(real: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    real(loader, *args, **kwargs)
    _drop_last(loader)


@guarded
def _drop_last(loader: Any) -> None:
    if _ends_with_one(loader.batch_sampler) and lengths.of_dataset(loader.dataset) in PLAN.at_import["drop_last_of"]:
        loader.batch_sampler.drop_last = True
        vars(loader).update(drop_last=loader.batch_size is not None)  # the loader refuses to have it set
