"""Judges a job that has stalled. Killing a healthy job is worse than waiting."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .. import units
from ..model import stacks
from ..model.causes import Cause
from ..model.evidence import Diagnosis, Error, Evidence, Exit
from ..model.facts import Facts
from ..model.history import History
from ..model.stacks import Stack, is_in
from .diagnose import diagnose

DEADLINES_IF_BUSY = 5
_LONGEST_TICK = 3.0  # a longer gap between two looks means that we were suspended, and the job with us
_WARM_UP_STEPS = 3
_SECONDS_UNTIL_SHOWN = 60.0  # without a --hang-timeout
_LONGEST_UNSHOWN = 300.0
_SECONDS_TO_START = 60.0  # imports show no activity, so a short --stall-timeout would end every start


class StallTimer:
    """This measures how long nothing in the job has moved, and how long that may last."""

    def __init__(self, timeout: float) -> None:
        self.seconds = 0.0
        self.last_tick = 0.0
        self.steps = 0
        self._timeout = timeout
        self._activity: object = None
        self._longest = 0.0
        self._longest_warming_up = 0.0
        self._fetching_for = 0.0
        self._keeps_waiting = False
        self._fed = False

    @property
    def deadline(self) -> float:
        warming_up = self._longest_warming_up if self.steps < _WARM_UP_STEPS else 0
        return max(self._timeout, 3 * self._longest, 3 * warming_up)

    def is_overdue(self, stall_timeout: float, has_ranks: bool, excused: float = 0) -> bool:
        limit = stall_timeout if has_ranks else max(stall_timeout, _SECONDS_TO_START)
        return bool(stall_timeout) and self.seconds - excused >= limit

    def is_worth_showing(self, stall_timeout: float = 0) -> bool:
        """Tell whether `healrun status` should call the job stalled."""
        usual = min(self.deadline, _LONGEST_UNSHOWN)
        return self.seconds >= min(max(usual, self._timeout or _SECONDS_UNTIL_SHOWN), stall_timeout / 2 or math.inf)

    def tick(self, now: float, activity: object, steps: int, fetching: bool = False, fed: bool = True) -> None:
        """`fed` says that the script has had its first batch, which is where start-up ends."""
        gap = now - self.last_tick
        self.last_tick = now
        if activity == self._activity and gap <= _LONGEST_TICK:
            self.seconds += gap
            self._fetching_for += gap * fetching
            return
        self._longest = max(
            self._longest, self._fetching_for, self.seconds if self.steps and not self._keeps_waiting else 0
        )
        if not self.steps and self._fed:
            # The first step may compile. It says how long a step can take only until real ones have been seen.
            self._longest_warming_up = max(self._longest_warming_up, self.seconds)
        self.seconds = 0.0
        self._fetching_for = 0.0
        self.steps = steps
        self._activity = activity
        self._fed = fed
        self._keeps_waiting = False

    def keep_waiting(self) -> None:
        """This wait is no step, so it says nothing about how long steps take."""
        self._keeps_waiting = True


@dataclass(frozen=True)
class Fetch:
    """This describes the batch for which a rank waits, and where its loader is."""

    stack: Stack = ()  # of the loader worker, if one is fetching
    sample: int | None = None
    batch_key: int = 0
    dataset_size: int = 0


@dataclass(frozen=True)
class RankView:
    """This is what a look at one living rank has shown: where it is, and what it waits for."""

    rank: int
    stack: Stack = ()
    other_stacks: tuple[Stack, ...] = ()
    stopped: bool = False
    traced: bool = False
    busy: bool = False  # CPU, a busy child, or I/O that moves
    groups: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # collectives enqueued and completed
    pending: Sequence[Mapping[str, Any]] | None = None  # unfinished collectives, where they could be listed
    fetch: Fetch | None = None
    batch: int = 0  # batches taken since its last step
    ran_out_after: int = 0  # batches, if its loader has just ended
    passes_reached: int | None = None  # backward passes that its GPU has begun; the host may have queued more
    error: Error | None = None  # that it had in hand when it called destroy_process_group, where it still is
    joined: bool = True  # False for a process that has yet to join a process group or train

    @property
    def own_stack(self) -> Stack:
        return (self.fetch and self.fetch.stack) or self.stack

    @property
    def in_debugger(self) -> bool:
        return self.traced or any(is_in(stacks.DEBUGGER, stack) for stack in (self.stack, self.own_stack))

    @property
    def in_a_step(self) -> bool:
        compiling = any(is_in(stacks.COMPILER, stack) for stack in (self.stack, self.own_stack, *self.other_stacks))
        inside = is_in(stacks.FETCH, self.stack) or is_in(stacks.PASS, self.stack)
        return inside and not compiling and not is_in(stacks.SAVE, self.stack)

    def completed_by(self, closer: "RankView | None") -> "RankView":
        """Add what only a closer look could show: a stopped rank's stack, and NCCL's entries and true counts."""
        if not closer:
            return self
        return replace(
            self, stack=self.stack or closer.stack, groups=closer.groups or self.groups, pending=closer.pending
        )


@dataclass(frozen=True)
class KeepWaiting:
    """The wait may be honest."""

    warning: str = ""
    topic: str = ""  # the same for as long as the same rank is at the same place


def judge(
    views: Sequence[RankView], stall: StallTimer, step: int, history: History, sure: bool = False
) -> Diagnosis | KeepWaiting | None:
    """Return the verdict on a stalled job, or None if it is too soon to say."""
    if any(view.in_debugger for view in views) or (len(views) > 1 and all(view.stopped for view in views)):
        return KeepWaiting()  # someone is at work on the job, and needs no telling
    late = awaited(views)
    if not late and (raised := _error_behind_teardown(views)):
        return raised if sure or stall.seconds >= stall.deadline else None
    stopped = next((view for view in views if view.stopped), None)
    maybe_honest = [view for view in late if not (view.in_a_step and _under_way(view, stall, history))]
    if not late:  # old torch also counts sends and receives, so that a pipeline's middle stage is always ahead
        maybe_honest = [view for view in views if not (view.in_a_step or _waits(view, [view]))]
    if not stopped and (maybe_honest or not (late or stall.steps)):
        view = min(maybe_honest or views, key=lambda view: view.rank)
        where = f"rank {view.rank} is at {stacks.place(view.own_stack) or '?'}"
        head = f"no progress for {stall.seconds:.0f} s: {where}; it may be at honest work, so healrun waits"
        return KeepWaiting("\n".join([head, *stacks.lines(view.own_stack, 6)]), where)

    found = _hang(late[0], views, step) if late else _deadlock(views, step)
    deadlines = DEADLINES_IF_BUSY if any(view.busy for view in late) and not stopped else 1
    # The wait may have been honest after all, so each verdict at a place doubles the patience there.
    deadlines *= 2 ** sum(bool(found.place) and failure.diagnosis.place == found.place for failure in history.recent)
    return found if sure or stall.seconds >= deadlines * stall.deadline else None


def is_held(views: Sequence[RankView]) -> bool:
    """Tell whether someone holds the job on purpose, in a debugger or by suspending it."""
    return any(view.in_debugger for view in views) or (bool(views) and all(view.stopped for view in views))


def awaited(views: Sequence[RankView]) -> list[RankView]:
    """Return the ranks that wait for no other, the likeliest culprit first."""
    late = [view for view in views if not _waits(view, views)]
    return sorted(late, key=lambda view: (not view.stopped, view.busy, view.fetch is None))


def explain_stall(views: Sequence[RankView], seconds: float, step: int) -> Diagnosis:
    """Return the verdict on a job that has run into --stall-timeout, for which no wait is honest."""
    head = f"no activity for {seconds:.0f} s, past --stall-timeout"
    views = [view for view in views if view.joined]
    if not views:
        return Diagnosis(Cause.HANG, None, f"{head}, with no rank in a process group or in training")
    late = awaited(views)
    if not late and (raised := _error_behind_teardown(views)):
        return raised
    found = _hang(late[0], views, step, anywhere=True) if late else _deadlock(views, step)
    return replace(found, summary=f"{head}: {found.summary}")


def explain_timeout(views: Sequence[RankView], step: int) -> Diagnosis | None:
    """Return why a collective ran into torch's own timeout, given the ranks that did not time out."""
    late = next((view for view in views if not _waits(view, views)), None)
    if late is None:
        return _error_behind_teardown(views)
    found = _hang(late, views, step)
    doing = "was still working" if late.busy else "did not come"
    found = found.with_facts(Facts(timed_out=True, working=late.busy))
    return replace(found, summary=f"a collective timed out because rank {late.rank} {doing}")


def _error_behind_teardown(views: Sequence[RankView]) -> Diagnosis | None:
    """A rank has raised, and its teardown waits for the peers that wait for it."""
    exits = tuple(Exit(view.rank, 1, error=view.error) for view in views if view.error)
    return diagnose(Evidence(exits, trained=True)) if exits else None


def _under_way(view: RankView, stall: StallTimer, history: History) -> bool:
    """Tell whether the rank is past start-up. So is a retry that has come straight back to where it hung."""
    place = stacks.place(view.own_stack)
    return bool(stall.steps) or any(
        f.diagnosis.cause == Cause.HANG and f.diagnosis.place == place for f in history.recent
    )


def _waits(view: RankView, views: Sequence[RankView]) -> bool:
    if view.stopped or is_in(stacks.FETCH, view.stack):
        return False
    if stacks.collective_call(view.stack):  # the recorders miss gloo's send and recv
        return True
    if view.pending or view.error:
        return True
    for name, (enqueued, completed) in view.groups.items():
        # Old torch counts only what was enqueued: a rank that is ahead of another is waiting for it.
        behind = [other.groups[name][0] for other in views if name in other.groups]
        if enqueued > (min(behind) if completed is None else completed):
            return True
        if name.startswith("nccl:") and enqueued != completed:  # sends and receives have numbers of their own
            return True
    return False


def _hang(culprit: RankView, views: Sequence[RankView], step: int, anywhere: bool = False) -> Diagnosis:
    fetch = culprit.fetch
    skip = None
    if culprit.stopped:
        what = "was stopped by a signal"
    elif anywhere and not culprit.in_a_step:
        what = "stalled"
    elif fetch and fetch.sample is not None:
        what = f"hung while loading sample {fetch.sample}"
        skip = {"dataset_size": fetch.dataset_size, "sample": fetch.sample}
    elif is_in(stacks.FETCH, culprit.stack):
        what = "hung while loading a batch"
        skip = {"dataset_size": fetch.dataset_size, "batch_key": fetch.batch_key} if fetch and fetch.batch_key else None
    else:
        what = f"hung in a {'forward' if any(f.function == '_call_impl' for f in culprit.stack) else 'backward'} pass"
        skip = {"rank": culprit.rank, "step": step, "batch": culprit.batch} if culprit.batch else None
    waiting = [view for view in views if view is not culprit and _waits(view, views)]
    if waiting:
        what += f", with {units.ranks([view.rank for view in waiting])} waiting in {_collective(waiting[0])}"
    shown_by = "\n".join([f"Rank {culprit.rank} is at:", *stacks.lines(culprit.own_stack)]) if culprit.own_stack else ""
    facts = _record(views) | Facts(skip=skip)
    place = stacks.place(culprit.own_stack)
    return Diagnosis(Cause.HANG, culprit.rank, f"rank {culprit.rank} {what}", shown_by, place, facts)


def _deadlock(views: Sequence[RankView], step: int) -> Diagnosis:
    """Every rank waits. Either they wait in different collectives, or the network has failed them."""
    calls = {view.rank: _call(view) for view in views}
    tally = Counter(calls.values())
    groups = stacks.grouped((view.rank, view.stack) for view in views)
    shown_by = "\n".join(
        line for ranks, stack in groups[:3] for line in (f"{units.ranks(ranks).capitalize()}:", *stacks.lines(stack, 6))
    )
    if len(tally) == 1:
        summary = f"every rank waits in {_collective(views[0])}, which does not complete"
        rank = _gpu_behind(views)
        summary += "" if rank is None else f": rank {rank}'s GPU is behind"
        return Diagnosis(Cause.HANG, rank, summary, shown_by, stacks.place(views[0].stack), _record(views))
    odd = min(views, key=lambda view: (tally[calls[view.rank]], not view.ran_out_after))
    other = next(view for view in views if calls[view.rank] != calls[odd.rank])
    sites = " but ".join(f"rank {v.rank} is in {_collective(v)} at {stacks.place(v.stack)}" for v in (odd, other))
    ran_out = bool(odd.ran_out_after) and not other.ran_out_after
    summary = sites
    if ran_out:
        summary = f"rank {odd.rank} ran out of data after {units.plural(odd.ran_out_after, 'batch')}: {sites}"
    alone = ran_out or tally[calls[odd.rank]] < tally[calls[other.rank]]
    facts = _record(views) | Facts(ran_out=ran_out)
    return Diagnosis(Cause.COLLECTIVE_MISMATCH, odd.rank if alone else None, summary, shown_by, "", facts)


def _gpu_behind(views: Sequence[RankView]) -> int | None:
    """A host queues a collective even if its GPU is stuck, so only the GPUs' own progress tells the ranks apart."""
    reached = {view.rank: view.passes_reached for view in views if view.passes_reached is not None}
    if len(reached) < len(views):
        return None
    last, *others = sorted(reached, key=lambda rank: reached[rank])
    # Pipeline stages differ from each other by design, so the rest must agree.
    ahead = {reached[rank] for rank in others}
    return last if len(ahead) <= 1 and reached[last] not in ahead else None


def _call(view: RankView) -> tuple[str, str]:
    """Return what must be the same on every rank for the collective to match."""
    if not view.pending:
        return _operation(view), ""
    first = view.pending[0]
    if first["number"] is None or first["operation"] == "coalesced":
        return "point to point", ""  # a send is matched by a receive
    if first["operation"] not in ("all_reduce", "broadcast"):
        return first["operation"], ""  # sizes may differ by design
    return first["operation"], first["sizes"]


def _operation(view: RankView) -> str:
    if view.pending:
        return str(view.pending[0]["operation"])
    return stacks.collective_call(view.stack) or ("all_reduce" if is_in(stacks.PASS, view.stack) else "a collective")


def _collective(view: RankView) -> str:
    number = view.pending[0]["number"] if view.pending else None
    return f"{_operation(view)} #{number}" if number else _operation(view)


def _record(views: Sequence[RankView]) -> Facts:
    groups = stacks.grouped((view.rank, (*(view.fetch.stack if view.fetch else ()), *view.stack)) for view in views)
    return Facts(
        stacks=[{"ranks": ranks, "frames": [f"{f.file}:{f.line} in {f.function}" for f in s]} for ranks, s in groups],
        collectives={str(view.rank): dict(view.groups) for view in views},
    )
