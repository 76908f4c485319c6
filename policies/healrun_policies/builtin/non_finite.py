"""NaN: roll back and see whether it returns, while tracing where it begins."""

from ..model.causes import Advice, Cause
from ..model.evidence import Diagnosis
from ..model.facts import Overrides
from ..model.history import History
from ..model.plan import Grade, Plan, Remedy
from ..model.policy import Ladder, Stop, cures
from ..planning.gpu_remedies import swap

REMEDIES = ("trace_nan", "swap_gpus", "roll_back_further")
ADVICE = {
    Cause.NON_FINITE: Advice(
        "lower the learning rate, clip the gradients, or use bf16; check the data at that step",
        "roll back; on a repeat, swap GPUs, roll back further, and name the first bad module",
    ),
}


@cures(Cause.NON_FINITE)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    began_at = diagnosis.known.began_at
    step = diagnosis.evidence.step if began_at is None else began_at
    reason = f"the steps around {step + 1:,} are run again, with each module's output checked"
    trace = Remedy("trace_nan", Grade.EXACT, reason, overrides=Overrides(trace_nan_at=step), lasting=False)
    for swapped in swap(diagnosis, history):
        yield [swapped, trace]
    if not history.repeats(Cause.NON_FINITE):
        yield trace
    if len(diagnosis.evidence.checkpoints) > 1 and not history.recently("roll_back_further"):
        reason = "the harm may have been done before the last checkpoint, so the one before it is taken"
        yield [
            Remedy(
                "roll_back_further", Grade.EXACT, reason, overrides=Overrides(roll_back="checkpoint"), lasting=False
            ),
            trace,
        ]

    seen = [diagnosis, *(failure.diagnosis for failure in reversed(history.recent))]
    where = next((f"{d.known.first_in} " for d in seen if d.known.first_in), "")
    fix = f"look at {where}in step {step + 1:,}" if where else f"look at step {step + 1:,}"
    yield Stop("the NaN comes back each time", f"{fix}: its data, the learning rate, and any log, root or division")
