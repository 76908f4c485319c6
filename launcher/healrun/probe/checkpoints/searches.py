"""Lets the files of a large save share a search, which would otherwise be made again for each of them."""

from __future__ import annotations

import time
from typing import Callable, Generic, TypeVar

from ..training import steps

Found = TypeVar("Found")

_ALWAYS_FRESH = 8  # questions in a row
_LONGEST_PAUSE = 1.0  # in seconds, between questions that count as in a row


class Search(Generic[Found]):
    """This searches folders afresh for the first few questions in a row, and then each time their number doubles."""

    def __init__(self, search: Callable[[str], Found]) -> None:
        self._search = search
        self._found: dict[str, Found] = {}
        self._questions = 0
        self._step = 0
        self._answered_at = 0.0

    def of(self, folders: list[str]) -> list[Found]:
        if self._step != steps.position() or time.monotonic() > self._answered_at + _LONGEST_PAUSE:
            self._step = steps.position()
            self._questions = 0
        self._questions += 1
        if self._questions <= _ALWAYS_FRESH or not self._questions & (self._questions - 1):
            self._found = {}
        found = self._found
        found.update({folder: self._search(folder) for folder in folders if folder not in found})
        self._answered_at = time.monotonic()
        return [found[folder] for folder in folders]
