"""A node's status file: how its ranks are doing now. `healrun status` reads it, also from another machine."""

import contextlib
import json
import threading
import time
from pathlib import Path
from typing import Any

from ..system.files import read_small, write_atomically
from ..system.shapes import Count, Time, fits, optional, shape
from .journal import Journal, status_beside

SECONDS_BETWEEN_WRITES = 2.0
SECONDS_A_RATE_HOLDS = 15.0  # after that, nobody is measuring
STACKS_WANTED = "stacks-wanted"  # a file beside it, which holds a word that the answer repeats
_LARGEST = 16 << 20
_RANK = shape(
    **dict.fromkeys(("rank", "step", "enqueued", "completed", "memory"), Count),
    rate=float | None,
    gpu=Count | None,
    gpu_memory=Count | None,
    stall=optional(shape(seconds=float, place=str, waits=bool) | None),
)
_STATUS = shape(
    time=Time,
    ranks=list[_RANK],  # type: ignore[valid-type]
    stacks=dict[str, Any],
    checkpoint=optional(shape(path=str, step=Count, time=Time) | None),
)


class StatusFile:
    """This keeps the file that `healrun status` reads. A thread writes it, so a slow disk cannot stall the loop."""

    def __init__(self, journal: Journal) -> None:
        self.ranks: list[dict[str, Any]] = []
        self.measured_at = time.monotonic()  # the ranks
        self.checkpoint: dict[str, Any] | None = None  # the last good one
        self.attempt = 0
        self.stacks: dict[str, Any] = {}
        self.stacks_wanted: str | None = None
        self._journal = journal
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def current_ranks(self) -> list[dict[str, Any]]:
        return without_old_rates(self.ranks, time.monotonic() - self.measured_at)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)

    def _keep_writing(self) -> None:
        seconds = 0.2
        while not self._closed.wait(seconds):
            if path := self._path():
                seconds = SECONDS_BETWEEN_WRITES
                self._journal.keep_in_place()
                with contextlib.suppress(OSError):
                    self._write(path)
                with contextlib.suppress(OSError):
                    self.stacks_wanted = read_small(path.with_name(STACKS_WANTED), 64).decode(errors="replace")
        with contextlib.suppress(OSError):
            if path := self._path():
                path.unlink()

    def _path(self) -> Path | None:
        return self._journal.path and status_beside(self._journal.path)

    def _write(self, path: Path) -> None:
        status = {"time": time.time(), "attempt": self.attempt, "ranks": self.current_ranks(), "stacks": self.stacks}
        write_atomically(path, json.dumps({**status, "checkpoint": self.checkpoint}))


def without_old_rates(ranks: list[dict[str, Any]], age: float) -> list[dict[str, Any]]:
    return ranks if age < SECONDS_A_RATE_HOLDS else [{**rank, "rate": None} for rank in ranks]


def read_all(folder: Path) -> list[dict[str, Any]]:
    found = []
    for path in sorted(folder.glob("status-*.json")):
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if fits(status := json.loads(read_small(path, _LARGEST)), _STATUS):
                found.append({**status, "node": path.stem.removeprefix("status-"), "age": time.time() - status["time"]})
    return found
