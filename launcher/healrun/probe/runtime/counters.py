"""Keeps the process's counters, in memory that the supervisor can read once it has been shared."""

from __future__ import annotations

import mmap
import os
from typing import Any

from ..protocol.counters import SIZE
from ..protocol.messages import CountersFile
from ..protocol.process import scratch_file
from . import channel


class Counters:
    """These are the numbers that `Counter` indexes. A forked child goes on from a private copy."""

    def __init__(self) -> None:
        self.counts: Any = memoryview(bytearray(SIZE)).cast("q")
        self.shared = False

    def share(self) -> None:
        if self.shared:
            return
        self.shared = True
        descriptor = scratch_file()
        try:
            os.write(descriptor, self.counts.tobytes())
            self.counts = memoryview(mmap.mmap(descriptor, SIZE)).cast("q")
            channel.send(CountersFile(), attach=descriptor)
        finally:
            os.close(descriptor)

    def detach(self) -> None:
        self.counts = memoryview(bytearray(self.counts.tobytes())).cast("q")
        self.shared = False


counters = Counters()
os.register_at_fork(after_in_child=counters.detach)
