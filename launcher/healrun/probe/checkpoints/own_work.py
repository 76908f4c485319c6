"""Tells our own file operations from the script's. Both raise audit events."""

from __future__ import annotations

import _thread
import contextlib
from typing import Iterator

_threads: list[int] = []  # another thread's operations are still the script's


def under_way() -> bool:
    return _thread.get_ident() in _threads


@contextlib.contextmanager
def doing() -> Iterator[None]:
    _threads.append(_thread.get_ident())
    try:
        yield
    finally:
        _threads.remove(_thread.get_ident())
