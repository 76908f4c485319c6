"""Ends every process of an attempt: politely, then for certain."""

import signal
import time
from collections.abc import Callable, Sequence

from ..probe.protocol.counters import Counter
from ..probe.protocol.planned_stop import END
from ..system import processes
from ..system.event_loop import EventLoop
from ..system.processes import Processes
from ..system.signals import Signals
from .open_saves import OpenSaves
from .output import Output
from .probe_server import ProbeServer

GRACE = 5.0  # seconds that survivors of a failure get, and so do processes that a rank leaves behind
_SECONDS_TO_DIE = 30.0  # a process in uninterruptible sleep outlives SIGKILL
_TICK = 0.02


class Shutdown:
    """This ends one attempt's processes, without tearing a checkpoint or cutting their grace time short."""

    def __init__(
        self,
        loop: EventLoop,
        processes: Processes,
        probes: ProbeServer,
        signals: Signals,
        saves: OpenSaves,
        timeout: float,
    ) -> None:
        self.began_at = float("inf")  # of our first signal: what ranks do from then on is no evidence
        self._loop = loop
        self._processes = processes
        self._probes = probes
        self._signals = signals
        self._saves = saves
        self._timeout = timeout  # the ranks' grace time after a stop signal
        self._passed_on = 0

    def run(self, passed_on: int = 0) -> list[int]:
        """Return the processes that could not be ended. `passed_on` is a stop signal that came to another node."""
        self._passed_on = passed_on
        # SIGTERM would tear a checkpoint in mid-write.
        self._loop.run_until(lambda: not self._saving() or self._stop_signal, tick=_TICK)
        self.ask_to_end()
        if self._ranks_alive():
            self._wait(lambda: not self._ranks_alive())
        elif not any(child.code for child in self._processes.children):
            self._loop.run_until(lambda: not self._processes.alive(), 1.0, _TICK)  # loggers finish by themselves
        if not self._ranks_alive() and (left := self._processes.alive()):
            processes.send((pid for pid in left if not processes.is_cleaner(pid)), signal.SIGTERM)
            self._wait(lambda: not self._processes.alive())
        self._kill_all()
        self._processes.reap()
        return self._processes.alive()

    def ask_to_end(self) -> None:
        """Signal the ranks, once. Their grace time begins."""
        if self.began_at != float("inf"):
            return
        self.began_at = time.monotonic()
        for process in self._probes.processes:
            process.set(Counter.ON_SIGTERM, END)
        if self._ranks_alive():
            # A rank's own children are its to end. A loader worker that died now would break its last save.
            ranks = [rank.pid for rank in self._probes.living_ranks]
            pids = {*self._processes.alive(not_below=ranks), *ranks}
            processes.send(pids, self._stop_signal or signal.SIGTERM)
            processes.send(pids, signal.SIGCONT)  # a stopped process cannot act on it

    def finish_output(self, outputs: Sequence[Output]) -> None:
        """Wait until the last of the ranks' output has gone out. After a signal, a slow reader gets 2 s."""
        for output in outputs:
            output.finish()

        def finished() -> bool:
            return all(output.has_finished() for output in outputs)

        self._loop.run_until(lambda: finished() or self._signals.stopped_by, tick=0.002)
        self._loop.run_until(finished, 2, tick=0.01)

    @property
    def _stop_signal(self) -> int:
        return self._signals.stopped_by or self._passed_on

    def _saving(self) -> bool:
        return self._saves.worth_waiting_for(time.monotonic())

    def _ranks_alive(self) -> bool:
        return bool(self._probes.living_ranks) or any(child.code is None for child in self._processes.children)

    def _wait(self, gone: Callable[[], bool]) -> None:
        start = time.monotonic()

        def over() -> bool:
            if gone() or self._signals.hurry:
                return True
            if self._stop_signal:
                return time.monotonic() > self.began_at + self._timeout
            return time.monotonic() > start + GRACE and not self._saving()

        self._loop.run_until(over, tick=_TICK)

    def _kill_all(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_DIE
        # A process that passes to us as its parent dies can be missed by one look.
        while (alive := self._processes.alive() or self._processes.alive()) and time.monotonic() < deadline:
            processes.send(alive, signal.SIGKILL)
            self._loop.wait(_TICK)
        self._loop.wait(0)
