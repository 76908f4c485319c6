"""Keeps a crash or a deadlock in a script's teardown from spoiling a finished job.

The supervisor is told once the script has finished. And one cause is avoided: a thread of gloo's drops a collective's
tensors after the script has gone on, and needs the GIL for that. Once the shutdown has begun, asking for the GIL aborts
the process, so these threads get time to come to rest. Nor may anything wait for them while it holds the GIL.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from types import FrameType
from typing import Any

from ..protocol.messages import Finished
from ..runtime import channel, errors, events
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch

_NAME = "pt_gloo_runloop"  # old torch does not name its threads, and they are not waited for
_MOST_SECONDS = 5.0
_SECONDS_A_LOOK = 0.002

# As they were before gevent or a mock got to them.
_sleep = time.sleep
_now = time.monotonic

_outermost: list[FrameType] = []  # of the main thread


def install() -> None:
    # Registered this early, it runs after the script's own exit handlers, which may hold a last collective.
    atexit.register(_report_finish)
    atexit.register(_wait_for_gloo)
    events.became_rank.subscribe(_note_outermost_frame)
    on_import("torch.nn.parallel.distributed", _patch_ddp)


def _patch_ddp(module: Any) -> None:
    patch(module.DistributedDataParallel, "_ddp_init_helper", _make_reducer)  # which a copy of a model calls too


def _make_reducer(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = real(*args, **kwargs)
    _free_group_last(args[0])
    return result


@guarded
def _free_group_last(model: Any) -> None:
    """A group's last owner waits for its threads. The reducer keeps the GIL meanwhile, and the Python object does not.

    A model's attributes are freed in their order.
    """
    attributes = vars(model)
    if "process_group" in attributes:
        attributes["process_group"] = attributes.pop("process_group")


def _note_outermost_frame() -> None:
    import threading

    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    _outermost[:] = [frame] if frame else []


@guarded
def _report_finish() -> None:
    """Python does not tell its exit code. But it is 0 if the outermost frame has returned, and not raised."""
    import opcode

    if _outermost:
        frame = _outermost.pop()  # it must not keep the script's objects from being closed
        returned = opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
        if returned or errors.exited_with_0():
            channel.send(Finished())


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
