"""Counts and times batches, says which sample is being fetched, and caps the loaders as the plan says."""

from __future__ import annotations

import sys
import time
from typing import Any, Iterator

from ..protocol.counters import Counter
from ..protocol.messages import IsWorker, LostBatch
from ..runtime import channel, errors, events, stacks
from ..runtime.counters import counters
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from ..runtime.plan import PLAN
from . import bad_samples, heartbeat, lengths, passes, place, skips, steps


class _State:
    """This holds the cap on batches, and what the loaders have shown so far."""

    def __init__(self) -> None:
        self.batch_cap = PLAN.at_import["batch_cap"]
        self.sizes_in_training: set[int | None] = set()
        self.batch_size: int | None = None  # of the loader that yielded last


_state = _State()


def install() -> None:
    on_import("torch.utils.data.dataloader", _patch_loaders)
    on_import("torch.utils.data._utils.fetch", lambda module: patch(module._MapDatasetFetcher, "fetch", _fetch))
    on_import("torch.utils.data._utils.worker", lambda module: patch(module, "_worker_loop", _worker_loop))
    events.first_step.subscribe(lambda: channel.fact("batch_size", _state.batch_size))


def cap_batch(size: int) -> None:
    _state.batch_cap = min(size, _state.batch_cap or size)


def _patch_loaders(module: Any) -> None:
    patch(module.DataLoader, "__init__", _init)
    patch(module._BaseDataLoaderIter, "__next__", _next)


def _init(real: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    real(loader, *args, **kwargs)
    _cap(loader)


@guarded
def _cap(loader: Any) -> None:
    """The plan gives caps and not factors, since frameworks build a loader again from the first one's values."""
    cap = _state.batch_cap
    sampler = loader.batch_sampler
    if cap and isinstance(getattr(sampler, "batch_size", None), int) and sampler.batch_size > cap:
        sampler.batch_size = cap
        vars(loader).update(batch_size=loader.batch_size and cap)  # the loader refuses to have it set
    if not loader.num_workers:
        return
    iterable = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    if iterable:
        channel.fact("iterable_in_workers", True)
    if iterable or loader.worker_init_fn:
        channel.fact("needs_a_worker", True)
    if (workers := PLAN.late["workers"]) is not None:
        loader.num_workers = min(loader.num_workers, workers)
    if (prefetch := PLAN.late["prefetch"]) is not None:
        loader.prefetch_factor = min(loader.prefetch_factor, prefetch)
    channel.fact("workers", max(loader.num_workers, channel.reported("workers") or 0))
    channel.fact("prefetch", max(loader.prefetch_factor, channel.reported("prefetch") or 0))
    if not loader.num_workers:  # these are refused without workers
        unset = None if int(sys.modules["torch"].__version__.split(".")[0]) >= 2 else 2
        vars(loader).update(prefetch_factor=unset, persistent_workers=False, timeout=0)
        loader.multiprocessing_context = None


def _next(real: Any, iterator: Any, /) -> Any:
    steps.count_compiled_update()  # before this batch counts towards it
    counts = counters.counts
    start = time.monotonic_ns()
    counts[Counter.FETCHING] = 1
    try:
        batch = skips.next_batch(real, iterator) if skips.has_batches() else real(iterator)
    except StopIteration:
        passes.note_end(iterator)
        raise
    finally:
        counts[Counter.FETCHING] = 0
        counts[Counter.FETCH_NS] += time.monotonic_ns() - start
    _count(iterator)
    return batch


@guarded
def _count(iterator: Any) -> None:
    counters.counts[Counter.BATCHES] += 1
    sampler = getattr(iterator, "_index_sampler", None)
    size = getattr(sampler, "batch_size", None)
    _state.batch_size = size if isinstance(size, int) else None
    if not steps.trained() and sys.modules["torch"].is_grad_enabled():
        channel.fact("batch_size", _state.batch_size)
        _state.sizes_in_training.add(_state.batch_size)
        channel.fact("mixed_batches", len(_state.sizes_in_training) > 1)
    place.note_batch(iterator)
    passes.note_batch(iterator)
    events.after_batch.emit()


class _Indices(list):  # type: ignore[type-arg]
    """These are a batch's indices. Whoever walks them leaves the one in hand in the counters."""

    def __iter__(self) -> Iterator[int]:
        counts = counters.counts
        sample = Counter.SAMPLE  # looking it up for each index would take longer than the rest
        for index in super().__iter__():
            counts[sample] = index + 1
            yield index
        counts[sample] = 0

    def __reduce__(self) -> Any:
        return list, (self[:],)


def _fetch(real: Any, fetcher: Any, indices: Any, /) -> Any:
    watched = _watched(fetcher, indices)
    try:
        return bad_samples.fetch(real, fetcher, watched) if watched else real(fetcher, indices)
    finally:
        counters.counts[Counter.BATCH_KEY] = 0
        counters.counts[Counter.SAMPLE] = 0


@guarded
def _watched(fetcher: Any, indices: Any) -> _Indices | None:
    plain = type(indices) is list and set(map(type, indices)) == {int} and min(indices) >= 0
    if not (plain and max(indices) < 1 << 62 and fetcher.auto_collation):
        return None
    if "_healrun_size" not in vars(fetcher):
        fetcher._healrun_size = lengths.of_dataset(fetcher.dataset) or 0
    indices = skips.replace(indices, fetcher._healrun_size)
    counters.counts[Counter.DATASET_SIZE] = fetcher._healrun_size
    counters.counts[Counter.BATCH_KEY] = skips.key_of(indices)
    return _Indices(indices)


def _worker_loop(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _announce_worker()
    return real(*args, **kwargs)


@guarded
def _announce_worker() -> None:
    from multiprocessing.queues import Queue

    channel.send(IsWorker())
    counters.share()
    stacks.share()
    heartbeat.start_listener()

    def on_feeder_error(error: Exception, item: Any) -> None:
        # The queue only prints this and drops the batch, for which the rank then waits for ever.
        _report_lost_batch(error)
        real(error, item)

    real = Queue._on_queue_feeder_error  # type: ignore[attr-defined]
    Queue._on_queue_feeder_error = staticmethod(on_feeder_error)  # type: ignore[attr-defined]


@guarded
def _report_lost_batch(error: Exception) -> None:
    channel.send(LostBatch(errors.describe(error)))
