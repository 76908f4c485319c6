"""Gives each warning once, on the console and in the record."""

import collections
from collections.abc import Callable
from typing import Protocol

from .bounds import MOST_WARNINGS


class Warn(Protocol):
    """A function of this type gives a warning, unless the same text, or another on the same topic, has been given."""

    def __call__(self, text: str, once_for: str = "") -> None: ...


class Warnings:
    """This remembers what the user has been warned of."""

    def __init__(self, say: Callable[..., None], write: Callable[..., None]) -> None:
        self._say = say
        self._write = write
        self._given: collections.deque[int] = collections.deque(maxlen=MOST_WARNINGS)

    def warn(self, text: str, once_for: str = "") -> None:
        if (topic := hash(once_for or text)) not in self._given:
            self._given.append(topic)
            self._say(*text.splitlines())
            self._write("warning", text=text)
