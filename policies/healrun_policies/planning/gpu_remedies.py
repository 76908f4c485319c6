"""These remedies move ranks between GPUs. A GPU is named by its UUID."""

from collections.abc import Iterator, Sequence

from ..diagnosis.gpu_faults import streak_on
from ..model.evidence import Diagnosis
from ..model.facts import Overrides
from ..model.history import History
from ..model.plan import Grade, Remedy


def arrange(name: str, reason: str, devices: Sequence[str], grade: Grade = Grade.EXACT, fix: str = "") -> Remedy:
    """Return a remedy that puts rank n on devices[n]. The rest are spare GPUs."""
    return Remedy(name, grade, reason, fix, overrides=Overrides(devices=list(devices), gpus_seen=True))


def swap(diagnosis: Diagnosis, history: History) -> Iterator[Remedy]:
    """On a repeat, move the ranks round their GPUs, to see whether the fault follows the GPU or the rank."""
    used = diagnosis.evidence.gpus
    spare_gpus = diagnosis.evidence.spare_gpus
    streak = streak_on(diagnosis, history)
    # A job that progresses between failures gets more benefit of the doubt: three in a row on one rank.
    due = history.repeats(diagnosis.cause) or (len(streak) >= 3 and len({d.rank for d in streak}) == 1)
    if diagnosis.known.gpu not in used or not due or history.recently("swap_gpus"):
        return
    if len(used) > 1:
        reason = "each rank moves to another's GPU, to see whether the fault follows the GPU"
        yield arrange("swap_gpus", reason, [*used[1:], used[0], *spare_gpus])
    elif spare_gpus:
        yield arrange(
            "swap_gpus", "the rank moves to a spare GPU, to see whether the fault stays behind", [*spare_gpus, *used]
        )


def avoid_at_start(given: Sequence[str], unfit: Sequence[str], ranks: int, may_restart: bool) -> list[Remedy]:
    """Return the remedies that keep the first attempt off unfit GPUs, if there are any and that can be done."""
    fit = [uuid for uuid in given if uuid not in unfit]
    if not unfit or not fit:
        return []
    exclude = Remedy("exclude_gpu", Grade.EXACT, "an unfit GPU is left out", overrides=Overrides(devices=fit))
    if len(fit) >= ranks or ranks > len(given):  # enough are left, or the ranks share GPUs anyway
        return [exclude]
    return [exclude, scout(len(fit))] if may_restart else []


def scout(world_size: int) -> Remedy:
    """Return a remedy that runs the script on fewer ranks only up to its first step, to learn its batch size."""
    return Remedy("scout", Grade.EXACT, "", overrides=Overrides(scout=True, world_size=world_size))
