"""Causes with no cure of their own: resume, and back off on repeats."""

from ..model.causes import Advice, Cause
from ..model.evidence import Diagnosis
from ..model.history import History
from ..model.plan import Plan
from ..model.policy import Ladder, cures, own_exit_code, plain_resume

REMEDIES = ()
ADVICE = {
    Cause.KILLED: Advice(
        "find what sent the signal: the kernel's log (dmesg), the scheduler, another user",
        "resume from the last good checkpoint",
    ),
    Cause.SEGFAULT: Advice(
        "look at the native code that crashes; PYTHONFAULTHANDLER=1 shows the line that calls it",
        "show its stack, and resume from the last good checkpoint",
    ),
    Cause.NETWORK: Advice(
        "check the links between the nodes; NCCL_DEBUG=INFO shows the interfaces in use",
        "resume from the last good checkpoint",
    ),
    Cause.UNKNOWN: Advice("read each rank's last output, for the first failure", "see every rank's exit and error"),
    Cause.RENDEZVOUS: Advice(
        "check that every rank starts, and can reach the others", "say who is missing and why, and try again"
    ),
}


@cures(*ADVICE)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    if diagnosis.known.deliberate and diagnosis.cause == Cause.UNKNOWN:
        return [own_exit_code()]
    return plain_resume(diagnosis, history, ADVICE[diagnosis.cause].fix)
