"""Leaves out the samples and batches that the plan names.

Each is replaced by a neighbour and not dropped, so that every rank keeps its number of batches.
"""

from __future__ import annotations

from typing import Any

from ..protocol.counters import Counter
from ..runtime import ranks
from ..runtime.counters import counters
from ..runtime.plan import PLAN

_SKIPS = PLAN.at_import["skips"]
_SAMPLES = {(skip["dataset_size"], skip["sample"]) for skip in _SKIPS if "sample" in skip}
_FETCHES = {(skip["dataset_size"], skip["batch_key"]) for skip in _SKIPS if "batch_key" in skip}
_BATCHES = {(skip["rank"], skip["step"], skip["batch"]) for skip in _SKIPS if "step" in skip}


def has_batches() -> bool:
    return bool(_BATCHES)


def key_of(indices: list[int]) -> int:
    return hash(tuple(indices)) | 1  # the same in every process, and never 0


def replace(indices: list[int], size: int) -> list[int]:
    """Replace a sample, or a whole batch, that hangs while it is fetched."""
    if not _SKIPS or size <= len(_SAMPLES):
        return indices
    indices = [_next_allowed(index, size) for index in indices]
    if (size, key_of(indices)) in _FETCHES:
        return [_next_allowed((index + len(indices)) % size, size) for index in indices]
    return indices


def next_batch(fetch: Any, iterator: Any) -> Any:
    """In place of a batch that hangs in the model, the script gets the one before it again, or else the one after."""
    counts = counters.counts
    kept = vars(iterator)
    step = PLAN.late["base_step"] + counts[Counter.STEPS]
    skipped = (ranks.rank(), step, counts[Counter.BATCHES] - counts[Counter.BATCHES_AT_STEP] + 1) in _BATCHES
    batch = kept.pop("_healrun_ahead") if "_healrun_ahead" in kept else fetch(iterator)
    previous = kept.pop("_healrun_previous", None)
    if skipped and previous is not None:
        batch = previous
    elif skipped:
        batch = fetch(iterator)
        kept["_healrun_ahead"] = batch
    if any(0 <= hung_at - step <= 1 for _, hung_at, _ in _BATCHES):
        kept["_healrun_previous"] = batch
    return batch


def _next_allowed(index: int, size: int) -> int:
    while (size, index) in _SAMPLES:
        index = (index + 1) % size
    return index
