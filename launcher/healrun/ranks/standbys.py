"""Keeps an interpreter ready for each rank, with the libraries imported that took most of its start."""

import contextlib
import json
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from ..probe.lifecycle.standby import VARIABLE
from ..system.console import Console
from ..system.event_loop import EventLoop
from ..system.processes import Processes, descendants
from .logs import Routes
from .messages import Message
from .output import Output
from .probe_server import ProbedProcess

_MOST_STARTS = 4  # for one rank in one attempt
_EXPECTED_SIZE = 400 << 20


@dataclass(frozen=True)
class RankCommand:
    """How to start a rank. A standby can become one whose recipe has the same setting."""

    setting: object  # all that a library could read while it is imported
    command: Sequence[str]
    args: Sequence[str]
    env: Mapping[str, str]
    routes: Routes
    cpus: Collection[int]
    ignored: Collection[int]


@dataclass
class _Imports:
    setting: object = None
    wanted: list[Any] = field(default_factory=list)
    barred: list[str] = field(default_factory=list)
    sources: Mapping[str, object] = field(default_factory=dict)  # the state of the user's files
    main: str | None = None  # None until the list is whole


@dataclass
class Standby:
    recipe: RankCommand
    process: "subprocess.Popen[bytes]"
    line: socket.socket
    output: Output
    ready: bool = False


class Standbys:
    def __init__(
        self, loop: EventLoop, processes: Processes, console: Console, on: bool, write: Callable[..., None]
    ) -> None:
        self.on = on
        self._loop, self._processes, self._console, self._write = loop, processes, console, write
        self._imports: dict[int, _Imports] = {}  # these three by slot
        self._waiting: dict[int, Standby] = {}
        self._starts: dict[int, int] = {}
        self._room = 0

    @property
    def pids(self) -> list[int]:
        return [standby.process.pid for standby in self._waiting.values()]

    def needs_imports(self, slot: int, setting: object) -> bool:
        """Whether a rank that starts cold is to note what it imports."""
        known = self._imports.get(slot)
        if not known or known.setting != setting or known.main is None:
            self._imports[slot] = _Imports(setting)
        return self.on and self._imports[slot].main is None

    def mind_edits(self, sources: Mapping[str, object]) -> None:
        """After an edit, the script may import other things, or under another environment."""
        for slot, imports in list(self._imports.items()):
            if any(sources.get(path, stamp) != stamp for path, stamp in imports.sources.items()):
                self._kill(slot)
                del self._imports[slot]

    def on_message(self, peer: ProbedProcess, message: Message, sources: Callable[[], Mapping[str, object]]) -> None:
        imports = self._imports.get(peer.slot)
        if imports and imports.main is None and message["kind"] == "imports":
            imports.wanted += message["wanted"]
            imports.barred += message["barred"]
        elif imports and message["kind"] == "imports_end" and message["count"] == len(imports.wanted):
            imports.main, imports.sources = message["main"], sources()

    def start_missing(self, recipes: Callable[[], Mapping[int, RankCommand]]) -> None:
        """Starts those that are missing, a few at a time."""
        loading = sum(not standby.ready for standby in self._waiting.values())
        missing = [s for s, imports in self._imports.items() if imports.main is not None and s not in self._waiting]
        missing = [slot for slot in missing if self._starts.get(slot, _MOST_STARTS) < _MOST_STARTS]
        missing = missing[: max(0, max(2, len(os.sched_getaffinity(0)) // 4) - loading)]
        if not (self.on and missing and self._room >= 2 * _EXPECTED_SIZE * len(missing)):
            return
        known = recipes()
        for slot in missing:
            self._starts[slot] += 1
            with contextlib.suppress(OSError, KeyError):
                self._start(slot, known[slot], self._imports[slot])

    def mind_memory(self, room: int) -> bool:
        """`room` is what the job could still take with no danger. Returns whether standbys were given up for it."""
        self._room = room
        if room >= 0 or not self._waiting:
            return False
        self.on = False
        self.close()
        self._write("standbys", ready=0, reason="the job needs their memory")
        return True

    def activate(self, slot: int, recipe: RankCommand) -> Standby | None:
        """Turns the slot's standby into its rank, if it is ready and fits."""
        self._starts[slot] = 0
        standby = self._waiting.get(slot)
        if not standby or not standby.ready or standby.recipe.setting != recipe.setting or not self._is_alive(standby):
            self._kill(slot)
            return None
        before = standby.recipe.env
        env = {
            name: recipe.env.get(name) for name in {*before, *recipe.env} if before.get(name) != recipe.env.get(name)
        }
        call = {"replace": len(standby.recipe.args), "args": list(recipe.args), "env": env}
        try:
            _stand_down(descendants([standby.process.pid]), False)
            standby.line.sendall(json.dumps(call).encode() + b"\n", socket.MSG_NOSIGNAL)
        except (OSError, psutil.Error):
            self._kill(slot)
            return None
        self._hang_up(self._waiting.pop(slot))
        return standby

    def close(self) -> None:
        """Ends those that are left."""
        for slot in list(self._waiting):
            self._kill(slot)

    def _start(self, slot: int, recipe: RankCommand, imports: _Imports) -> None:
        ours, theirs = socket.socketpair()
        output = Output(self._console, recipe.routes)
        try:
            process = self._processes.spawn(
                [*recipe.command, *recipe.args],
                {**recipe.env, VARIABLE: str(theirs.fileno())},
                output.stdout,
                output.stderr,
                recipe.cpus,
                recipe.ignored,
                line=theirs.fileno(),
            )
        except OSError:
            ours.close()
            output.discard()
            raise
        finally:
            theirs.close()
        standby = self._waiting[slot] = Standby(recipe, process, ours, output)
        self._loop.watch(ours, lambda: self._receive(slot, standby))
        work = json.dumps({"wanted": imports.wanted, "barred": imports.barred, "main": imports.main}).encode()
        threading.Thread(target=_send, args=(ours, work + b"\n"), daemon=True).start()  # it is more than a socket holds
        with contextlib.suppress(psutil.Error):
            _stand_down([process.pid], True)

    def _receive(self, slot: int, standby: Standby) -> None:
        try:
            failed_at = json.loads(standby.line.recv(1000))["failed_at"]
        except (OSError, ValueError):  # it has died
            self._kill(slot)
            return
        if failed_at is not None:
            del self._imports[slot].wanted[failed_at:]  # the next one stops short of that module
            self._kill(slot)
            return
        standby.ready = True
        self._write("standbys", ready=sum(other.ready for other in self._waiting.values()))

    def _is_alive(self, standby: Standby) -> bool:
        self._processes.reap()
        with contextlib.suppress(psutil.Error):
            held = self._processes.is_unmanaged(standby.process.pid)
            return held and psutil.Process(standby.process.pid).status() != psutil.STATUS_STOPPED
        return False

    def _kill(self, slot: int) -> None:
        if standby := self._waiting.pop(slot, None):
            self._hang_up(standby)
            self._processes.kill_unmanaged(standby.process)
            standby.output.discard()

    def _hang_up(self, standby: Standby) -> None:
        self._loop.unwatch(standby.line)
        standby.line.close()


def _send(line: socket.socket, data: bytes) -> None:
    with contextlib.suppress(OSError):
        line.sendall(data, socket.MSG_NOSIGNAL)


def _stand_down(family: list[int], down: bool) -> None:
    """A standby yields the CPU to ranks, and is the kernel's first choice when memory runs out.

    Unlike nice, both can be undone without root.
    """
    with open("/proc/self/oom_score_adj") as ours:
        score = "1000" if down else ours.read()
    for process in map(psutil.Process, family):
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/oom_score_adj", "w") as theirs:
            theirs.write(score)
        for thread in process.threads() if os.sched_getscheduler(0) == os.SCHED_OTHER else ():
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread.id, os.SCHED_BATCH if down else os.SCHED_OTHER, os.sched_param(0))
