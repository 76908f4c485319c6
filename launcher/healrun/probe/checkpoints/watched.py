"""Holds the paths of the checkpoints' files, at a cost for each that does not grow with their number."""

from __future__ import annotations

import os
from collections import Counter, OrderedDict

from ..protocol.files import MOST_FILES_A_SAVE, folders_above

_MOST_WATCHED = 5 * MOST_FILES_A_SAVE  # a few saves, with their temporary names


class Watched:
    """This is a set of paths, which forgets the oldest when it is full."""

    def __init__(self) -> None:
        self._paths: OrderedDict[str, bool] = OrderedDict()  # and whether each has been opened to be changed since
        self._below: Counter[str] = Counter()  # how many each folder has, at any depth

    def __bool__(self) -> bool:
        return bool(self._paths)

    def __contains__(self, path: object) -> bool:
        return path in self._paths

    def add(self, path: str) -> None:
        if self._paths.pop(path, None) is None:
            self._below.update(folders_above(path))
        self._paths[path] = False
        if len(self._paths) > _MOST_WATCHED:
            for folder in folders_above(self._paths.popitem(last=False)[0]):
                self._below[folder] -= 1
                if self._below[folder] <= 0:
                    del self._below[folder]

    def first_change(self, path: str) -> bool:
        """Note that the file is opened to be changed, and tell whether that is new since it was added."""
        if self._paths.get(path, True):
            return False
        self._paths[path] = True
        return True

    def within(self, entry: str) -> list[str]:
        """Return those that a rename of this file or folder takes along."""
        if entry not in self._below or not os.path.isdir(entry) or os.path.islink(entry):
            return [entry] if entry in self._paths else []
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(entry) for name in names)
        return [path for path in paths if path in self._paths]
