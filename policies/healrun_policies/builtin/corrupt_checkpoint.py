"""A checkpoint that failed to load and failed its check: set it aside, and take the one before."""

from ..model.causes import Advice, Cause
from ..model.evidence import Diagnosis
from ..model.history import History
from ..model.plan import Grade, Plan, Remedy
from ..model.policy import BACK_OFF, Ladder, Stop, cures

REMEDIES = ("set_aside_checkpoint",)
ADVICE = {
    Cause.CORRUPT_CHECKPOINT: Advice(
        "resume from an earlier checkpoint", "set the file aside, and take the one before"
    ),
}


@cures(Cause.CORRUPT_CHECKPOINT)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    path = diagnosis.known.loading or "the file"
    # Only a file that the job's own checkpoints can replace is ours to move. It could be the user's data.
    if diagnosis.known.replaceable and history.repeats(diagnosis.cause) < len(BACK_OFF):
        reason = f"{path} is damaged, so the checkpoint before it is taken"
        yield Remedy("set_aside_checkpoint", Grade.EXACT, reason, lasting=False)
    yield Stop("no good checkpoint can take the damaged file's place", f"replace or remove {path}")
