"""A node or a whole allocation was taken away. That is worth a resume for as long as the job gets anywhere."""

from ..model.causes import Advice, Cause
from ..model.evidence import Diagnosis
from ..model.history import History
from ..model.plan import Plan
from ..model.policy import Ladder, Stop, cures, resume

REMEDIES = ()
ADVICE = {
    Cause.PREEMPTED: Advice(
        "save often, and let the job be requeued; on a terminal, use tmux so that it outlives the login",
        "give the ranks their grace time; under SLURM, requeue and resume",
    ),
}
MOST_WITHOUT_A_SAVE = 3


@cures(Cause.PREEMPTED)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    if history.repeats(Cause.PREEMPTED) + 1 < MOST_WITHOUT_A_SAVE:
        yield resume()
    yield Stop(
        f"it was cut off {MOST_WITHOUT_A_SAVE} times in a row before it saved a checkpoint",
        "make the script save more often, or ask for a longer allocation",
    )
