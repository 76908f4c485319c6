"""A bug in the script or its settings. Unless it may be transient, at most one restart is spent on making sure."""

from ..diagnosis.signatures import may_be_transient
from ..model.causes import Advice, Cause
from ..model.evidence import Diagnosis
from ..model.facts import Overrides
from ..model.history import History
from ..model.plan import Grade, Plan, Remedy
from ..model.policy import Ladder, Stop, cures, plain_resume, resume

REMEDIES = ("trust_own_checkpoints",)
ADVICE = {
    Cause.USER_ERROR: Advice(
        "fix the error in the script or its data",
        "retry with back-off if it may be transient; else retry once if a step was made, and stop if it comes back",
    ),
    Cause.BAD_CONFIG: Advice(
        "correct the command, or the installation",
        "stop at once if no step was made; else retry once, and stop if it comes back",
    ),
}
TRUST_OWN_CHECKPOINTS = Remedy(
    "trust_own_checkpoints",
    Grade.EXACT,
    "torch.load refused a checkpoint that this very job wrote; loading those with weights_only=False",
    fix="save only tensors and plain values, or pass weights_only=False to torch.load",
    overrides=Overrides(trust_own_checkpoints=True),
)


@cures(Cause.USER_ERROR, Cause.BAD_CONFIG)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    error = diagnosis.known.error
    fix = f"fix the error at {diagnosis.place}" if diagnosis.place else "fix the error shown above"
    refused = "Weights only load failed" in error and diagnosis.known.loading_own
    if refused and not plan.has(TRUST_OWN_CHECKPOINTS.name):
        yield TRUST_OWN_CHECKPOINTS
    if diagnosis.known.not_resumed:
        yield Stop("going on would throw the job's work away", diagnosis.known.not_resumed)
    elif may_be_transient(error):
        yield from plain_resume(diagnosis, history, fix)
    elif any(_same_bug(failure.diagnosis, diagnosis) for failure in history.recent):
        yield Stop("the same error came back, so it is a bug that no restart will cure", fix)
    elif not diagnosis.evidence.trained:
        yield Stop("it failed before its first step, and would fail the same way again", fix)
    elif history.repeats(diagnosis.cause) >= 2:
        yield Stop("it keeps failing, with no new checkpoint in between", fix)
    else:
        yield resume()


def _same_bug(earlier: Diagnosis, now: Diagnosis) -> bool:
    return (earlier.cause, earlier.place) == (now.cause, now.place)
