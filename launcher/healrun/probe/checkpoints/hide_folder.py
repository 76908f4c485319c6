"""Keeps our hidden folder out of the script's listings.

Scripts find their latest checkpoint, and rotate old ones, by parsing every name that they list.
"""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator

from ..protocol.files import HIDDEN

_NAMES = (HIDDEN, os.fsencode(HIDDEN))


def install() -> None:
    for name, around in (("listdir", _listdir), ("scandir", _scandir)):
        listing = _Builtin(getattr(os, name), around)
        os.supports_fd.add(listing)
        setattr(os, name, listing)


class _Builtin:
    """This stands in for a built-in function. A Python function would turn into a method in old pathlib."""

    def __init__(self, real: Any, around: Callable[[Any, Any], Any]) -> None:
        self.__wrapped__ = real
        self._around = around
        self.__name__ = real.__name__
        self.__qualname__ = real.__name__
        self.__module__ = "os"

    def __call__(self, path: Any = None) -> Any:
        return self._around(self.__wrapped__, path)

    def __reduce__(self) -> str:
        return str(self.__name__)


def _listdir(real: Any, path: Any) -> Any:
    return [name for name in real(path) if name not in _NAMES]


def _scandir(real: Any, path: Any) -> Any:
    entries = real(path)
    folder = f"/proc/self/fd/{path}" if isinstance(path, int) else os.fsdecode(path or ".")
    return _Entries(entries) if os.path.lexists(os.path.join(folder, HIDDEN)) else entries


class _Entries:
    """This is the result of os.scandir, less our hidden folder."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self.close = entries.close

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        entry = next(self._entries)
        return next(self._entries) if entry.name in _NAMES else entry

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
