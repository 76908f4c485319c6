"""Causes with no cure of their own: resume, and back off on repeats."""

from ..causes import Cause
from ..evidence import Diagnosis
from ..history import History
from ..plan import Plan
from ..policy import Ladder, cures, plain_resume

_FIXES = {
    Cause.KILLED: "find what sends the signal: the kernel's log (dmesg), the scheduler, another user",
    Cause.SEGFAULT: "look at the native code that the line shown above calls",
    Cause.NETWORK: "check the network between the ranks; NCCL_DEBUG=INFO shows the interfaces in use",
    Cause.UNKNOWN: "read the rank's last output above",
    Cause.RENDEZVOUS: "check that every rank reaches init_process_group",
}


@cures(*_FIXES)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    return plain_resume(diagnosis, history, _FIXES[diagnosis.cause])
