"""A thread in each rank that keeps the board up to date, and describes the rank when the supervisor asks.

That it ticks proves nothing: it ticks through most hangs. Its silence means that the GIL is held.
"""

from __future__ import annotations

import _thread
import atexit
import os
import signal
import threading
import time
from typing import Any

from ..runtime import channel, counters, ranks, stacks
from ..runtime.hooks import guarded
from . import collectives

_SECONDS_A_BEAT = 0.1
_BEATS_A_LOOK = 5  # at the main thread's stack, and only while nothing else moves
_MOST_THREADS = 8

_sleep = time.sleep  # as it was before gevent or a mock got to it
_started_in: int | None = None


def install() -> None:
    ranks.on_announce.append(_start)


def _start() -> None:
    global _started_in
    if _started_in == os.getpid():
        return
    _started_in = os.getpid()
    stacks.share()
    heart = _Heart()
    # Not a threading.Thread, which the script would meet when it lists or joins its threads.
    _thread.start_new_thread(heart.run, ())
    atexit.register(heart.park)


def start_listener() -> None:
    """For a loader worker: a thread that only takes the dump signal, which would cut a system call short."""

    def listen(main: int) -> None:
        _introduce(main)
        while True:
            _sleep(3600)

    _thread.start_new_thread(listen, (threading.get_ident(),))


def _introduce(main: int) -> None:
    # The script's signals must interrupt its own threads, not this one.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {stacks.DUMP_SIGNAL})
    channel.send("heart", thread=threading.get_native_id(), main=main)


class _Heart:
    def __init__(self) -> None:
        self._main, self._pid = threading.get_ident(), os.getpid()  # the thread that trains
        self._beating = threading.Lock()
        self._answered = 0
        self._activity: Any = None

    def run(self) -> None:
        _introduce(self._main)
        while True:
            with self._beating:
                self._beat()
            _sleep(_SECONDS_A_BEAT)

    def park(self) -> None:
        """A thread that is inside torch while the interpreter shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._beating.acquire(timeout=5)

    @guarded
    def _beat(self) -> None:
        counts = counters.counts
        groups = _status() or {}
        counts[counters.ENQUEUED] = sum(enqueued for enqueued, _ in groups.values()) % (1 << 62)
        counts[counters.COMPLETED] = sum(completed or 0 for _, completed in groups.values())
        known = [enqueued > completed for enqueued, completed in groups.values() if completed is not None]
        counts[counters.BEATS_WAITING] += any(known) if known else counts[counters.IN_BACKWARD]
        counts[counters.BEATS] += 1

        asked = counts[counters.ASKED]
        if asked != self._answered or counts[counters.BEATS] % _BEATS_A_LOOK == 0:
            activity = counts[counters.BACKWARDS], counts[counters.BATCHES]
            if activity == self._activity:
                self._count_forward()
            self._activity = activity
        if asked != self._answered:
            self._answered = asked
            self._describe(asked, groups)

    def _count_forward(self) -> None:
        """Counts forward passes by sampling, since a hook on every module would slow each step.

        A module call gets a mark, in a flag that matters only to a debugger stepping through it, and a call without
        the mark is a new one. In training only the outermost call counts, so that a loop inside it is no progress.
        In evaluation the innermost does, since a sampler or a beam search may be one long call.
        """
        frame, calls = stacks.current_frames().get(self._main), []
        while frame:
            if frame.f_code.co_name == "_call_impl":
                calls.append(frame)
            frame = frame.f_back
        if not calls:
            return
        call = calls[-1] if getattr(calls[0].f_locals.get("self"), "training", True) else calls[0]
        if call.f_trace_lines and not call.f_trace:
            call.f_trace_lines = False
            counters.counts[counters.FORWARDS] += 1

    def _describe(self, asked: int, groups: Any) -> None:
        frames = stacks.current_frames()
        main = stacks.describe(frames.pop(self._main, None))
        others = [stack[:40] for stack in map(stacks.describe, frames.values()) if stack][:_MOST_THREADS]
        pending = _pending(groups, certain_hang=bool(counters.counts[counters.HUNG]))
        channel.send("description", asked=asked, stacks=[main, *others], groups=groups, pending=pending)


_status, _pending = guarded(collectives.status), guarded(collectives.pending)
