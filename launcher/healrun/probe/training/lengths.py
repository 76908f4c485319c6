"""Tells the length of a data set or a sampler, where asking for it changes nothing.

A sampler's `__len__` may build its batches, and so shuffle them, draw random numbers or wait for other ranks.
"""

from __future__ import annotations

import functools
import sys
from types import CodeType, FunctionType
from typing import Any

_ARITHMETIC = {"len", "int", "float", "min", "max", "round", "divmod", "math", "np", "ceil", "floor"}
_MOST_WRAPPERS = 8


def of_dataset(dataset: Any) -> int | None:
    """torch itself asks for the length of one that is indexed, at any time."""
    is_stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    return of_sampler(dataset) if is_stream else _length(dataset)


def of_sampler(sampler: Any) -> int | None:
    return _length(sampler) if _only_calculates(sampler, _MOST_WRAPPERS) else None


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # an endless one has none
        return None


def _only_calculates(sampler: Any, depth: int) -> bool:
    method = getattr(type(sampler), "__len__", None)
    if not isinstance(method, FunctionType):
        return True
    attributes = getattr(sampler, "__dict__", {})
    names = set(method.__code__.co_names)
    is_plain = names <= _ARITHMETIC | attributes.keys() and not _loops_indexes_or_stores(method.__code__)
    if not depth or not (is_plain or str(method.__module__).startswith("torch.")):
        return False
    inner = [attributes[name] for name in names & attributes.keys()]
    samplers = [each for each in inner if not hasattr(type(each), "__getitem__")]
    return not any(map(callable, samplers)) and all(_only_calculates(each, depth - 1) for each in samplers)


@functools.lru_cache(maxsize=64)
def _loops_indexes_or_stores(code: CodeType) -> bool:
    import dis

    operations = {instruction.opname for instruction in dis.get_instructions(code)}
    return not operations.isdisjoint({"GET_ITER", "BINARY_SUBSCR", "STORE_ATTR", "STORE_SUBSCR"})
