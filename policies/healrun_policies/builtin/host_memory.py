"""Too little host memory, shared memory or file descriptors. The loader's workers are the usual spenders."""

from ..diagnosis.footprint import Footprint
from ..model.causes import Advice, Cause
from ..model.evidence import Diagnosis
from ..model.facts import Overrides
from ..model.history import History
from ..model.plan import Grade, Plan, Remedy
from ..model.policy import Ladder, Stop, cures, resume
from ..planning.batch import batching, can_shrink, shrink, undo_rebatch
from ..units import plural, size

REMEDIES = ("restart_on_leak", "less_prefetch", "fewer_workers", "raise_file_limit", "file_system_sharing")
ADVICE = {
    Cause.HOST_OOM: Advice(
        "use fewer loader workers or more memory; dmesg can confirm that the kernel killed it",
        "lower the loaders' prefetch, then their workers, then the number of ranks",
    ),
    Cause.SHM_EXHAUSTED: Advice(
        "enlarge /dev/shm, as with docker's --shm-size",
        "lower the loaders' prefetch, then their workers, then the number of ranks",
    ),
    Cause.FD_EXHAUSTED: Advice(
        "raise `ulimit -n`", "raise the limit, then share tensors by file, then use fewer workers"
    ),
}
# What was measured was still growing, so a cure aims well below the limit.
_TARGET = 0.8


@cures(Cause.HOST_OOM, Cause.SHM_EXHAUSTED, Cause.FD_EXHAUSTED)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    ladder = {Cause.HOST_OOM: _memory, Cause.SHM_EXHAUSTED: _shared_memory, Cause.FD_EXHAUSTED: _descriptors}
    if diagnosis.known.misgraded:
        yield undo_rebatch(plan)
        yield Stop(
            "fewer ranks cannot keep the global batch", "name the script's options with --batch-arg and --accum-arg"
        )
    yield from ladder[diagnosis.cause](diagnosis, plan, history)


def _memory(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    seen = diagnosis.evidence.script.known
    workers = seen.workers
    prefetch = seen.prefetch
    used = Footprint(**diagnosis.known.footprint) if diagnosis.known.footprint else None
    progressing = diagnosis.evidence.checkpoints and not history.repeats(Cause.HOST_OOM)
    if diagnosis.known.leak and progressing:
        reason = f"a fresh start frees what has leaked, about {diagnosis.known.leak}"
        fix = "find what the script keeps from each step, such as a list of losses that are still tensors"
        yield Remedy("restart_on_leak", Grade.EXACT, reason, fix)

    if used is None:  # it came too fast to be measured
        yield from _lighter_loaders(diagnosis, workers // 2)
    else:
        target = _TARGET * min(used.room, used.total)
        in_ranks = used.total - used.in_workers - used.shared
        if workers and prefetch > 1 and used.total - used.shared * (1 - 1 / prefetch) <= target:
            yield _less_prefetch()
        if used.workers and in_ranks < 0.95 * min(used.room, used.total):
            each = used.largest_worker + used.shared / used.workers / prefetch
            yield from _lighter_loaders(diagnosis, int(workers * (target - in_ranks) / (max(each, 1) * used.workers)))
        if not diagnosis.known.leak:
            yield from _fewer_ranks(diagnosis, plan, history, int(plan.world_size * target / used.total))

    if not history.repeats(Cause.HOST_OOM) or len(history.recent[-1].remedies) > 1:
        yield resume()  # others on the host may have been to blame
    needs = f"more than {size(used.room)}" if used else "more memory"
    yield Stop("the job does not fit in memory, and nothing is left to lower", f"give it {needs}, or load less at once")


def _shared_memory(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    seen = diagnosis.evidence.script.known
    workers = seen.workers
    if workers and seen.prefetch > 1:
        yield _less_prefetch()
    yield from _lighter_loaders(diagnosis, workers // 2)
    if workers == 1 and not seen.needs_a_worker:  # without workers, no batch passes through /dev/shm
        yield _fewer_workers(diagnosis, 0)
    if workers:
        yield from _fewer_ranks(diagnosis, plan, history, plan.world_size // 2)
    if not history.repeats(Cause.SHM_EXHAUSTED):
        yield resume()
    yield Stop("/dev/shm is too small for this job", "enlarge /dev/shm; in Docker, with --shm-size")


def _descriptors(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    soft = diagnosis.known.file_limit
    hard = diagnosis.known.highest_file_limit
    workers = diagnosis.evidence.script.known.workers
    if not plan.has("raise_file_limit") and (soft < hard or not hard):
        reason = f"ranks may now open {hard:,} files" if hard else "ranks may now open as many files as is allowed"
        yield Remedy(
            "raise_file_limit", Grade.EXACT, reason, "raise `ulimit -n`", overrides=Overrides(raise_file_limit=True)
        )
    if workers and not plan.has("file_system_sharing"):
        yield Remedy(
            "file_system_sharing",
            Grade.EXACT,
            "batches now pass from the workers by name, and hold no file open",
            fix="call torch.multiprocessing.set_sharing_strategy('file_system'), or clone the batches that are kept",
            overrides=Overrides(file_system_sharing=True),
        )
    if workers > 1:
        yield _fewer_workers(diagnosis, workers // 2)
    if diagnosis.evidence.checkpoints and not history.repeats(Cause.FD_EXHAUSTED):
        yield resume()  # a leak starts again from nothing
    yield Stop("the job keeps running out of file descriptors", "close the files that the script opens")


def _lighter_loaders(diagnosis: Diagnosis, wanted: int) -> Ladder:
    seen = diagnosis.evidence.script.known
    workers = seen.workers
    remedies = [_less_prefetch()] if workers and seen.prefetch > 1 else []
    if workers > 1:
        yield [*remedies, _fewer_workers(diagnosis, min(max(wanted, 1), workers - 1))]
    yield remedies


def _less_prefetch() -> Remedy:
    reason = "each loader worker now keeps one batch ready"
    return Remedy(
        "less_prefetch",
        Grade.EXACT,
        reason,
        "pass prefetch_factor=1",
        "a slow batch may stall",
        overrides=Overrides(prefetch=1),
    )


def _fewer_workers(diagnosis: Diagnosis, count: int) -> Remedy:
    seen = diagnosis.evidence.script.known
    # Workers split an iterable data set among themselves, so their number decides what is in each batch.
    iterable = seen.iterable_in_workers
    return Remedy(
        "fewer_workers",
        Grade.ALTERING if iterable else Grade.EQUIVALENT,
        f"each loader now has {plural(count, 'worker')} instead of {seen.workers}"
        + (", which changes the batches of an iterable data set" if iterable else ""),
        fix=f"pass num_workers={count}",
        cost="data loading may hold up the steps",
        overrides=Overrides(workers=count),
    )


def _fewer_ranks(diagnosis: Diagnosis, plan: Plan, history: History, wanted: int) -> Ladder:
    script = diagnosis.evidence.script
    nodes = diagnosis.evidence.nodes
    if plan.world_size > nodes and can_shrink(script):
        fix = "share the data between the ranks, as with a memory-mapped file"
        most = max(min(wanted, plan.world_size - 1) // nodes, 1) * nodes  # every node must be relieved
        yield from shrink(batching(script, plan, history), most, "the ranks do not all fit in memory", fix)
