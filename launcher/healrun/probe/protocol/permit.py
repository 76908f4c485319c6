"""The layout of a node's permit: shared memory that says until when its processes may change files."""

import struct
import time

VARIABLE = "_HEALRUN_PERMIT"  # a token, a colon and the file's path. A job of one node has none
LAYOUT = struct.Struct("d16s")  # the time at which it runs out, and the token
_BOOT_TIME = 7  # Linux's CLOCK_BOOTTIME, whose name some builds of Python lack

_read_clock = time.clock_gettime  # as it was before a mock got to it


def now() -> float:
    """Return the time on a clock that all processes of a machine share, and that runs on while it sleeps."""
    return _read_clock(_BOOT_TIME)
