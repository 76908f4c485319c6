"""The names and files by which the supervisor and the probe find each other in a process."""

import os
import signal

PROBE = os.path.dirname(os.path.dirname(__file__))  # the folder of all the probe's code
PLAN_VARIABLE = "_HEALRUN_PLAN"
STANDBY_VARIABLE = "_HEALRUN_STANDBY"  # the descriptor of a standby's line to the supervisor
DUMP_SIGNAL = signal.SIGRTMIN + 9  # real-time signals are the ones that scripts do not use


def scratch_file() -> int:
    """Return the descriptor of a file that has no name, and so cannot be left behind."""
    if hasattr(os, "memfd_create"):  # some conda builds lack it
        return os.memfd_create("healrun")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
