"""Notes which installed modules a rank imports, and under what environment, so that a standby can do the same."""

from __future__ import annotations

import os
import sys
from types import FunctionType
from typing import Any

from ..protocol.messages import Imports, ImportsEnd
from ..protocol.process import PROBE
from ..runtime import channel, events
from ..runtime.plan import PLAN
from ..runtime.source import contents_of, is_users_code

_A_MESSAGE = 200


class _ImportRecorder:
    """This import finder finds nothing. It notes each module that is sought, with the environment of that moment."""

    def __init__(self) -> None:
        self._at_start = dict(os.environb)
        self._there_at_start = set(sys.modules)
        self._environment = self._at_start
        self._sought: dict[str, dict[bytes, bytes]] = {}  # in order

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        now = getattr(os.environ, "_data", self._environment)
        if now != self._environment:
            self._environment = dict(now)
        self._sought.pop(name, None)  # a library may have asked earlier whether it is there
        self._sought[name] = self._environment

    def report(self, step: int) -> None:
        if step != 2:  # the first is slow enough
            return
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        modules = dict(sys.modules)
        last = self._at_start
        # What no finder was asked for was put there by hand, and what the user wrote may change or differ by rank.
        barred = [name for name in modules if name not in self._sought and name not in self._there_at_start]
        wanted: list[tuple[str, str, dict[str, str | None] | None]] = []
        for name, environment in list(self._sought.items()):
            path = contents_of(modules.get(name)).get("__file__")
            if isinstance(path, str) and is_users_code(path):
                barred.append(name)
            elif isinstance(path, str) and not path.startswith(PROBE):
                wanted.append((name, path, None if environment is last else self._changes(environment)))
                last = environment
        del wanted[_first_to_copy_a_patch([modules[name] for name, _, _ in wanted]) :]
        for start in range(0, max(len(wanted), len(barred)), _A_MESSAGE):
            channel.send(Imports(wanted=wanted[start : start + _A_MESSAGE], barred=barred[start : start + _A_MESSAGE]))
        main = getattr(getattr(modules.get("__main__"), "__spec__", None), "name", "")
        channel.send(ImportsEnd(total=len(wanted), main=main.partition(".")[0]))

    def _changes(self, environment: dict[bytes, bytes]) -> dict[str, str | None]:
        names = [name for name in {*environment, *self._at_start} if environment.get(name) != self._at_start.get(name)]
        return {os.fsdecode(name): os.fsdecode(environment[name]) if name in environment else None for name in names}


def install() -> None:
    # Only a process that the supervisor started has a standby.
    if PLAN.is_ready and PLAN.late["note_imports"] == os.getppid():
        recorder = _ImportRecorder()
        sys.meta_path.insert(0, recorder)
        events.before_step.subscribe(recorder.report)


def _first_to_copy_a_patch(libraries: list[Any]) -> int:
    """The script has put code of its own into one library, and another has taken it from there as it was imported."""
    own = {
        name for name, module in list(sys.modules.items()) if is_users_code(contents_of(module).get("__file__") or "<")
    }
    holder: dict[int, int] = {}
    for place, library in enumerate(libraries):
        for value in list(contents_of(library).values()):
            is_code = type(value) is FunctionType or type(value) is type
            if is_code and str(getattr(value, "__module__", "")) in own and holder.setdefault(id(value), place) < place:
                return place
    return len(libraries)
