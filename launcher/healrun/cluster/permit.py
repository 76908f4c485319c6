"""The supervisor's end of the permit, without which no process of a job of several nodes changes a file."""

import math
import os
import secrets

from ..probe.protocol import permit
from ..probe.protocol.process import scratch_file


class Permit:
    """The permit runs out before the other nodes would go on without this one. It needs nobody awake to end it."""

    def __init__(self) -> None:
        self._token = secrets.token_hex(8)
        self._file = scratch_file()
        self.extend(0)

    @property
    def address(self) -> str:
        """Return the value of the variable by which the probes find it."""
        return f"{self._token}:/proc/{os.getpid()}/fd/{self._file}"

    def extend(self, until: float) -> None:
        os.pwrite(self._file, permit.LAYOUT.pack(until, self._token.encode()), 0)

    def close(self) -> None:
        """Call this once the ranks are gone. A process that outlives the job is no part of it, and must not wait."""
        self.extend(math.inf)
        os.close(self._file)
