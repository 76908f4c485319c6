"""Runs a thread in each rank that keeps the counters up to date, and describes the rank when the supervisor asks.

That it ticks proves nothing: it ticks through most hangs. Its silence means that the GIL is held.
"""

from __future__ import annotations

import atexit
import os
import signal
import threading
import time
from typing import Any

from ..protocol.counters import Counter
from ..protocol.messages import Description, Threads
from ..protocol.process import DUMP_SIGNAL
from ..runtime import channel, errors, events, stacks
from ..runtime.counters import counters
from ..runtime.guard import guarded
from ..runtime.hooks import on_audit
from ..runtime.threads import start_thread
from . import collectives, gpu_progress, losses

_SECONDS_A_BEAT = 0.1
_BEATS_A_LOOK = 5  # at the main thread's stack, and only while nothing else moves
_MOST_THREADS = 8

_sleep = time.sleep  # as it was before gevent or a mock got to it


class _State:
    """This holds the id of the process that has the thread, which a forked child does not inherit."""

    def __init__(self) -> None:
        self.started_in: int | None = None


_state = _State()


def install() -> None:
    events.became_rank.subscribe(_start)
    on_audit("pdb.Pdb", _enter_debugger)


def _enter_debugger() -> None:
    """A process that is no rank yet must be able to show that it is in a debugger, or it would pass for stalled."""
    if not counters.shared:
        counters.share()
        _start()


def _start() -> None:
    if _state.started_in == os.getpid():
        return
    _state.started_in = os.getpid()
    stacks.share()
    heartbeat = _Heartbeat()
    atexit.register(heartbeat.stop)
    if not heartbeat.start():
        events.before_step.subscribe(lambda _: heartbeat.start())


def start_listener() -> None:
    """Start a thread in a loader worker that only takes the dump signal, which would cut a system call short."""

    def listen(main: int) -> None:
        _introduce(main)
        while True:
            _sleep(3600)

    start_thread(listen, threading.get_ident())


def _introduce(main: int) -> None:
    # The script's signals must interrupt its own threads, not this one. A crash in it should still leave its stack.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {DUMP_SIGNAL, signal.SIGSEGV})
    channel.send(Threads(listener=threading.get_native_id(), main=main))


class _Heartbeat:
    """This is the work of the thread: ten times a second it reads the collectives' counts, and answers requests."""

    def __init__(self) -> None:
        self._main = threading.get_ident()  # the thread that trains
        self._pid = os.getpid()
        self._beating = threading.Lock()
        self._answered = 0
        self._activity: Any = None
        self._groups: dict[str, list[Any]] = {}
        self._place: Any = None  # of the main thread
        self._has_started = False

    def start(self) -> bool:
        if not self._has_started and os.getpid() == self._pid:
            self._has_started = start_thread(self._run)
        return self._has_started

    def _run(self) -> None:
        _introduce(self._main)
        while True:
            with self._beating:
                self._beat()
            _sleep(_SECONDS_A_BEAT)

    def stop(self) -> None:
        """A thread that is inside torch while the interpreter shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._beating.acquire(timeout=5)

    @guarded
    def _beat(self) -> None:
        counts = counters.counts
        asked = counts[Counter.ASKED]
        # This thread gets the GIL just as the main one enters a collective, unless that one stands still.
        if asked != self._answered or not _may_list_a_new_group(bool(counts[Counter.STEPS])) or self._stands_still():
            self._groups = _status() or {}
        groups = self._groups
        counts[Counter.ENQUEUED] = sum(enqueued for enqueued, _ in groups.values()) % (1 << 62)
        counts[Counter.COMPLETED] = sum(completed or 0 for _, completed in groups.values())
        known = [enqueued > completed for enqueued, completed in groups.values() if completed is not None]
        if any(known) if known else counts[Counter.IN_BACKWARD]:
            counts[Counter.BEATS_WAITING] += 1
        counts[Counter.BEATS] += 1

        if asked != self._answered or counts[Counter.BEATS] % _BEATS_A_LOOK == 0:
            activity = counts[Counter.BACKWARDS], counts[Counter.BATCHES]
            if activity == self._activity:
                self._count_forward()
            self._activity = activity
        if asked != self._answered:
            self._answered = asked
            self._describe(asked, groups)

    def _stands_still(self) -> bool:
        """Tell whether the main thread is where it was at the last look."""
        before = self._place
        frame = stacks.current_frames().get(self._main)
        self._place = frame and (frame.f_code, frame.f_lasti)
        return bool(self._place == before)

    def _count_forward(self) -> None:
        """Count forward passes by sampling, since a hook on every module would slow each step.

        A module call gets a mark, in a flag that matters only to a debugger stepping through it, and a call without
        the mark is a new one. In training only the outermost call counts, so that a loop inside it is no progress.
        In evaluation the innermost does, since a sampler or a beam search may be one long call.
        """
        frame = stacks.current_frames().get(self._main)
        calls = []
        while frame:
            if frame.f_code.co_name == "_call_impl":
                calls.append(frame)
            frame = frame.f_back
        if not calls:
            return
        call = calls[-1] if getattr(calls[0].f_locals.get("self"), "training", True) else calls[0]
        if call.f_trace_lines and not call.f_trace:
            call.f_trace_lines = False
            counters.counts[Counter.FORWARDS] += 1

    def _describe(self, asked: int, groups: Any) -> None:
        frames = stacks.current_frames()
        main = stacks.describe(frames.pop(self._main, None))
        others = [stack[:40] for stack in map(stacks.describe, frames.values()) if stack][:_MOST_THREADS]
        pending = _pending(groups, certain_hang=bool(counters.counts[Counter.HUNG]))
        stalled = _seconds_gpu_stalled((self._activity, main)) or 0.0
        error = errors.behind_teardown()
        channel.send(Description(asked, [main, *others], groups, pending, _passes_reached(), error, stalled))


_status = guarded(collectives.status)
_may_list_a_new_group = guarded(collectives.may_list_a_new_group)
_pending = guarded(collectives.pending)
_seconds_gpu_stalled = guarded(gpu_progress.seconds_stalled)
_passes_reached = guarded(losses.passes_reached)
