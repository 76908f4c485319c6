"""Where the training thread stands, and the two ways in which a rescue ends early."""

from __future__ import annotations

import _thread
import contextlib
import errno
import functools
import os
import sys
import time
from typing import Any, NoReturn, cast

from ..protocol.messages import HookFault, NoRescue, Refused
from ..protocol.plan import RescuePlan
from ..runtime import channel
from ..runtime.guard import Hook, raised_by_signal_handler
from ..runtime.plan import PLAN

# The operations, which a replay skips.
BATCH = "batch"
CALL = "call"
BACKWARD = "backward"
UPDATE = "update"
OPERATIONS = (BATCH, CALL, BACKWARD, UPDATE)
# The other kinds of entry in a step log. A script may go by the clock for these, so a replay need not meet them all.
PASS = "pass"  # over a loader
WAIT = "wait"  # a sleep, a collective or a point for a tracker
SAVE = "save"
READ = "read"  # a value that leaves a tensor
SCALAR = "scalar"  # a tensor of one number, which is computed from larger ones
RANDOM = "random"  # the generators' states after the operation before
END = "end"  # of a step

sleep = time.sleep  # as it was before a replay got to it


class Unsupported(Exception):
    """The script does something that a rescue cannot follow. The text is for the user."""


class Current:
    """This is what the hooks of one rank share."""

    def __init__(self) -> None:
        self.log: Any = None  # the Recorder or the Replayer, once training has begun
        self.is_off = False
        self.thread = _thread.get_ident()
        self.kind: str | None = None  # of what is under way; None in the script's own code
        self.step = 0  # how many have been made in the job
        self.backwards = 0  # since the last of them
        self.is_updating = False  # so the state is that of no step
        self.is_replaying = False  # and the state has yet to be put back

    @property
    def recorder(self) -> Any:
        """Return what writes the log. A replay has nothing that does until the state is back."""
        return getattr(self.log, "recorder", self.log)

    def turn_off(self) -> None:
        self.log = None
        self.is_off = True
        self.is_replaying = False


current = Current()
os.register_at_fork(after_in_child=current.turn_off)


def plan() -> RescuePlan:
    rescue = PLAN.late["rescue"]
    assert rescue
    return rescue


def program() -> str:
    """Return what tells the process that trains from its parents and its tools."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    is_child = bool(multiprocessing and multiprocessing.parent_process())
    return f"{sys.argv[0]} {is_child}"


def refuse(reason: str) -> NoReturn:
    """End the replay. The rank waits to be stopped, so that neither the script nor its peers can act on that."""
    current.turn_off()
    channel.send(Refused(reason))
    while True:
        sleep(60)


def give_up(reason: str, frees_the_disk: bool = False) -> None:
    """A job that is being replayed cannot go on. Any other does, with no rescue."""
    if current.is_replaying:
        refuse(reason)
    log = current.log
    if not current.is_off:
        current.turn_off()
        channel.send(NoRescue(reason))
    if log:
        with contextlib.suppress(OSError):
            log.close(frees_the_disk)


def or_give_up(hook: Hook) -> Hook:
    """A log with a gap is of no use, so any fault in the hook ends the logging. None reaches the script."""

    @functools.wraps(hook)
    def guard(*args: Any) -> Any:
        try:
            return hook(*args)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            # torch's own errors are RuntimeErrors, and the script meets those of the GPU at its next call.
            if not isinstance(error, (Unsupported, OSError, RuntimeError)):
                channel.send(HookFault(f"rescue.{hook.__name__}", repr(error)[:500]))
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)  # and the script needs the room
            give_up(str(error).partition("\n")[0][:300], frees_the_disk=is_full)
            return None

    return cast(Hook, guard)


@or_give_up
def tell(what: str, *args: Any) -> Any:
    """Call this method of the recorder or the replayer, if there is one."""
    return current.log and getattr(current.log, what)(*args)
