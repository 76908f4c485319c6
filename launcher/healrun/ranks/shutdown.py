"""Ends every process of an attempt: politely, then for certain."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..system import processes
from ..system.cleanup import is_cleaner
from ..system.event_loop import EventLoop
from ..system.processes import Processes
from ..system.signals import Signals
from .probe_server import ProbeServer

GRACE = 5.0  # seconds that survivors of a failure get, and so do processes that a rank leaves behind
_SECONDS_TO_DIE = 30.0  # a process in uninterruptible sleep outlives SIGKILL
_TICK = 0.02


@dataclass
class Shutdown:
    loop: EventLoop
    processes: Processes
    probes: ProbeServer
    signals: Signals
    saving: Callable[[], bool]  # whether a checkpoint is being written
    shutdown_timeout: float
    began_at: float = float("inf")  # of our first signal: what ranks do from then on is no evidence
    _passed_on: int = 0

    def run(self, passed_on: int = 0) -> list[int]:
        """Returns the processes that could not be ended. `passed_on` is a stop signal that came to another node."""
        self._passed_on = passed_on
        # SIGTERM would tear a checkpoint in mid-write.
        self.loop.run_until(lambda: not self.saving() or self._stop_signal, tick=_TICK)
        self.began_at = time.monotonic()
        if self._ranks_alive():
            # A rank's own children are its to end. A loader worker that died now would break its last save.
            ranks = [peer.pid for peer in self.probes.living_ranks]
            self._ask(list({*self.processes.alive(not_below=ranks), *ranks}))
            self._wait(lambda: not self._ranks_alive())
        elif not any(child.code for child in self.processes.children):
            self.loop.run_until(lambda: not self.processes.alive(), 1.0, _TICK)  # loggers finish by themselves
        if not self._ranks_alive() and (left := self.processes.alive()):
            processes.send((pid for pid in left if not is_cleaner(pid)), signal.SIGTERM)
            self._wait(lambda: not self.processes.alive())
        self.loop.run_until(self._kill_all, _SECONDS_TO_DIE, _TICK)
        self.processes.reap()
        return self.processes.alive()

    @property
    def _stop_signal(self) -> int:
        return self.signals.stopped_by or self._passed_on

    def _ranks_alive(self) -> bool:
        return bool(self.probes.living_ranks) or any(child.code is None for child in self.processes.children)

    def _ask(self, pids: list[int]) -> None:
        processes.send(pids, self._stop_signal or signal.SIGTERM)
        processes.send(pids, signal.SIGCONT)  # a stopped process cannot act on it

    def _wait(self, gone: Callable[[], bool]) -> None:
        start = time.monotonic()

        def over() -> bool:
            if gone() or self.signals.hurry:
                return True
            if self._stop_signal:
                return time.monotonic() > self.began_at + self.shutdown_timeout
            return time.monotonic() > start + GRACE and not self.saving()

        self.loop.run_until(over, tick=_TICK)

    def _kill_all(self) -> bool:
        alive = self.processes.alive()
        processes.send(alive, signal.SIGKILL)
        # A process that passes to us as its parent dies can be missed by one look.
        return not alive and not self.processes.alive()
