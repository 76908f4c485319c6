"""Notices when a restart would not be the same experiment: the code has changed, or the output goes elsewhere."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from healrun_policies import Script

from ..checkpoints.formats import stamp_of
from ..system.text import short
from .messages import Message

_LARGEST_SOURCE = 4 << 20  # a larger .json is data
_MOST_SOURCES = 2000


def kept_facts(script: Script) -> dict[str, Any]:
    """What each rank's successor must use again, such as its wandb run and Hydra's folder."""
    return {name: value for name, value in script.facts.items() if name.startswith("keep:") and value}


class Sources:
    def __init__(self, command: Iterable[str], warn: Callable[[str], None]) -> None:
        self._warn, self._began = warn, time.time()
        self._sources: dict[str, str | None] = {}
        self._outputs: set[str] = set()
        self._folders: dict[str, int] = {}  # by the attempt that made each
        self._note(os.path.realpath(word) for word in command if word.endswith((".py", ".sh", ".yaml", ".yml")))

    def on_message(self, message: Message, attempt: int) -> None:
        match message["kind"]:
            case "sources":
                self._note(message["paths"])
            case "wrote":
                self._outputs.add(message["path"])
            case "folder":
                self._made(message["path"], attempt)

    def changed(self) -> list[str]:
        """The files that differ from when the job began, or from when this was last asked."""
        now = {path: _digest(path) for path in self._sources if path not in self._outputs}
        changed = sorted(path for path, digest in now.items() if digest != self._sources[path])
        self._sources.update(now)
        return changed

    def stamps(self) -> dict[str, object]:
        """Each changes when its file does, and costs no reading."""
        return {path: stamp_of(path) for path in self._sources if path not in self._outputs}

    def _note(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                # What was written after the job began is its own output, unless it is code.
                theirs = os.path.getmtime(path) <= self._began or path.endswith(".py")
                if theirs and path not in self._sources and len(self._sources) < _MOST_SOURCES:
                    self._sources[path] = _digest(path)

    def _made(self, path: str, attempt: int) -> None:
        parent = os.path.dirname(path)
        before = [old for old, made_in in self._folders.items() if made_in < attempt and os.path.dirname(old) == parent]
        if before and path not in self._folders:
            self._warn(f"the restarted script writes to a new folder, {short(path)}, beside {short(before[0])}")
        self._folders.setdefault(path, attempt)


def _digest(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read(_LARGEST_SOURCE)).hexdigest()
    except OSError:
        return None
