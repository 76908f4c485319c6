"""Logs each batch, and lets a replay skip the fetch while the loader itself still goes through its samples."""

from __future__ import annotations

import sys
import zlib
from typing import Any

from ..runtime import ranks
from ..runtime.hooks import patch
from ..training.lengths import of_dataset
from . import hand_over, random_states, values
from .current import BATCH, PASS, current, or_give_up, tell
from .operations import is_followed, perform
from .recorder import Fetched
from .replayer import Replayer

torch: Any = sys.modules["torch"]


class Request:
    """This goes to the fetcher in place of a batch's indices, in a worker or in the rank."""

    def __init__(self, indices: Any, fetched: Fetched, random: dict[str, Any] | None) -> None:
        self.indices = indices
        self.fetched = fetched
        self.random = random


class Reply:
    """This comes back from the fetcher in place of the batch."""

    def __init__(self, batch: Any, fetched: Fetched) -> None:
        self.batch = batch
        self.fetched = fetched

    def pin_memory(self) -> Reply:
        return Reply(torch.utils.data._utils.pin_memory.pin_memory(self.batch), self.fetched)


def install() -> None:
    module = torch.utils.data.dataloader
    patch(module.DataLoader, "__iter__", _begin_pass)
    patch(module._BaseDataLoaderIter, "__next__", _next)
    patch(module._BaseDataLoaderIter, "_next_index", _next_index)
    patch(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", _fetch)


def _begin_pass(real: Any, loader: Any, /) -> Any:
    if not is_followed(PASS):
        return real(loader)
    return perform(PASS, _key_of(loader.dataset), None, lambda: real(loader))


def _next(real: Any, iterator: Any, /) -> Any:
    if not is_followed(BATCH):
        return _unpack(real(iterator))[0]
    key = _key_of(iterator._dataset)
    with values.Inside(BATCH):
        hand_over.wait_if_held()
        tell("flush")
        batch, fetched = _unpack(real(iterator))
        answer = tell("note_batch", key, batch, fetched)
        return answer.value if answer else batch


def _unpack(reply: Any) -> tuple[Any, Fetched | None]:
    return (reply.batch, reply.fetched) if isinstance(reply, Reply) else (reply, None)


def _key_of(dataset: Any) -> int:
    """A data set is known by its size, which is the same in every attempt."""
    return of_dataset(dataset) or 0


def _next_index(real: Any, iterator: Any, /) -> Any:
    indices = real(iterator)
    # Another kind of iterator may look into the indices, or into the batch.
    is_plain = type(iterator).__module__ == "torch.utils.data.dataloader" and iterator._dataset_kind == 0
    if is_plain and current.log and current.kind in (PASS, BATCH) and not ranks.in_loader_worker():
        return _request(iterator, indices) or indices
    return indices


@or_give_up
def _request(iterator: Any, indices: Any) -> Request | None:
    numbers = indices if isinstance(indices, list) else [indices]
    if not all(type(number) is int or _is_one_index(number) for number in numbers):
        return None
    samples = zlib.crc32(repr([int(number) for number in numbers]).encode())
    workers = iterator._num_workers
    is_skipped, random = False, None
    if isinstance(current.log, Replayer):
        ahead = workers * (iterator._prefetch_factor if workers else 0) + 1
        is_skipped, random = current.log.how_to_fetch(_key_of(iterator._dataset), samples, ahead)
    return Request(indices, Fetched(samples, workers, None, random is not None, is_skipped), random)


def _is_one_index(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _fetch(real: Any, fetcher: Any, request: Any, /) -> Any:
    if not isinstance(request, Request):
        return real(fetcher, request)
    if request.fetched.was_skipped:
        return Reply(None, request.fetched)
    random_states.restore(request.random or {})
    tell("before_drawing")
    before = random_states.read(with_gpu=False)
    batch = real(fetcher, request.indices)
    tell("after_drawing")
    has_drawn = random_states.read(with_gpu=False) != before
    return Reply(batch, request.fetched._replace(random=before if has_drawn else None))
