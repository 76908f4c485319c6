"""Counters in memory that the supervisor can read. They cost no message, and outlast a SIGKILL."""

from __future__ import annotations

import mmap
import os
from typing import Any

from . import channel

FIELDS = (
    *("steps", "backwards", "batches", "forwards", "enqueued", "completed"),  # any change in these is activity
    *("beats", "beats_waiting", "in_backward", "fetching", "fetch_ns", "batches_at_step", "ran_out_after"),
    *("sample", "batch_key", "dataset_size"),  # of the fetch under way; the sample's index plus one
    *("asked", "hung"),  # set by the supervisor, to have the heartbeat describe the rank
)
STEPS, BACKWARDS, BATCHES, FORWARDS, ENQUEUED, COMPLETED = range(6)
BEATS, BEATS_WAITING, IN_BACKWARD, FETCHING, FETCH_NS, BATCHES_AT_STEP, RAN_OUT_AFTER = range(6, 13)
SAMPLE, BATCH_KEY, DATASET_SIZE, ASKED, HUNG = range(13, len(FIELDS))
SIZE = 8 * len(FIELDS)

counts: Any = memoryview(bytearray(SIZE)).cast("q")
shared = False


def share() -> None:
    global counts, shared
    if shared:
        return
    shared = True
    descriptor = scratch_file()
    try:
        os.write(descriptor, counts.tobytes())
        counts = memoryview(mmap.mmap(descriptor, SIZE)).cast("q")
        channel.send("board", attach=descriptor)
    finally:
        os.close(descriptor)


def scratch_file() -> int:
    """The descriptor of a file that has no name, and so cannot be left behind."""
    if hasattr(os, "memfd_create"):  # some conda builds lack it
        return os.memfd_create("healrun")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _detach() -> None:
    global counts, shared
    counts, shared = memoryview(bytearray(counts.tobytes())).cast("q"), False


os.register_at_fork(after_in_child=_detach)
