"""The supervisor's one event loop. It wakes for readable files, signals, and results from threads."""

import collections
import contextlib
import os
import selectors
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_TICK = 0.5  # conditions that no event announces are looked at this often


class EventLoop:
    def __init__(self, on_fault: Callable[[str], None]) -> None:
        self._on_fault = on_fault
        self._selector = selectors.DefaultSelector()
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._wake_reader, self._run_calls)
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)

    def watch(self, file: Any, on_readable: Callable[[], None]) -> None:
        self._selector.register(file, selectors.EVENT_READ, on_readable)

    def unwatch(self, file: Any) -> None:
        self._selector.unregister(file)

    def on_signal(self, number: int, handler: Callable[[], None]) -> None:
        signal.signal(number, lambda *_: self.call_soon(handler))

    def call_soon(self, call: Callable[[], None]) -> None:
        """Safe from any thread, and from a signal handler."""
        self._calls.append(call)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b"\0")

    def run_until(
        self, done: Callable[[], object], seconds: float = float("inf"), tick: float | Callable[[], float] = _TICK
    ) -> bool:
        deadline = time.monotonic() + seconds
        self._turn(0)
        while not done():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self._turn(min(left, tick() if callable(tick) else tick))
        return True

    def guard(self, call: Callable[[], Result]) -> Result | None:
        """A bug of ours in watching the job is reported, and must not be what ends it."""
        try:
            return call()
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            self._on_fault(f"a bug in healrun ({type(error).__name__} at {where}) may hide a failure; the job goes on")
            return None

    def _turn(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if self._selector.get_map().get(key.fd) is key:  # an earlier handler may have closed it
                self.guard(key.data)

    def _run_calls(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_reader, 65536)
        while self._calls:
            self.guard(self._calls.popleft())
