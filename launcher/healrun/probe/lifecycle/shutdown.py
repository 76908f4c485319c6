"""Lets gloo's threads come to rest before Python shuts down.

Such a thread drops a collective's tensors after the script has gone on, and needs the GIL for that. Once the shutdown
has begun, asking for the GIL aborts the process, and a finished job would count as failed.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import time

from ..runtime.guard import guarded

_NAME = "pt_gloo_runloop"  # old torch does not name its threads, and they are not waited for
_MOST_SECONDS = 5.0
_SECONDS_A_LOOK = 0.002

# As they were before gevent or a mock got to them.
_sleep = time.sleep
_now = time.monotonic


def install() -> None:
    # Registered this early, it runs after the script's own exit handlers, which may hold a last collective.
    atexit.register(_wait_for_gloo)


@guarded
def _wait_for_gloo() -> None:
    deadline = _now() + _MOST_SECONDS
    before = _gloo_threads()
    while before and _now() < deadline:
        # A thread that waits for the GIL sleeps too. It takes the GIL now, which shows in its count of switches.
        _sleep(_SECONDS_A_LOOK)
        after = _gloo_threads()
        if after == before and all(state.startswith("S") for state, _ in after.values()):
            return
        before = after


def _gloo_threads() -> dict[str, tuple[str, str | None]]:
    """Return the state of each, and how often it has gone to sleep."""
    threads = {}
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/status", errors="replace") as file:
            status = dict(line.rstrip().partition(":\t")[::2] for line in file)
            if status.get("Name") == _NAME:
                threads[thread] = status["State"], status.get("voluntary_ctxt_switches")
    return threads
