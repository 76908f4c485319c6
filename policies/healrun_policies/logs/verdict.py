"""Weighs a log's clues against each other. Where they show no cause, the answer is `unknown`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..diagnosis.signatures import SECONDARY_CAUSES
from ..model.causes import Cause
from .clues import Clue, Weight, clue_in
from .reader import Message, Reader

_EXPLAIN_A_CUDA_ERROR = (Cause.DEVICE_ASSERT, Cause.NON_FINITE, Cause.DEVICE_OOM, Cause.BAD_CONFIG, Cause.SHM_EXHAUSTED)
_SAID_ONCE_BY_A_RANK = (Cause.BAD_CONFIG, Cause.UNUSED_PARAMETERS, Cause.DDP_MARKED_TWICE)
_FINGERPRINT = re.compile(r"Rank (\d{1,6}) is running (?:inconsistent )?collective: \w+\((.*?)\)(?=,? but|\.|$)")
_LAST_ENQUEUED = re.compile(r"Rank (\d{1,6})\].*?last enqueued (?:NCCL )?work: (\d{1,18})", re.IGNORECASE)
_LINES_SHOWN = 4


@dataclass(frozen=True)
class Explanation:
    """This is what a log shows of a failure: the cause, the rank, and the lines that show them."""

    cause: Cause
    rank: int | None
    evidence: tuple[tuple[str, int, str], ...] = ()  # the file, the line's number, and the line


def explain(reader: Reader) -> Explanation:
    clues = [clue for message in reader.messages if (clue := clue_in(message))]
    failed_again = clues and reader.diagnosis and reader.diagnosis.restarted
    if reader.diagnosis and not failed_again and (known := _as_diagnosed(reader.diagnosis)):
        return known
    if not clues:
        return Explanation(Cause.UNKNOWN, None)
    last_attempt = [clue for clue in clues if not clue.message.restarted]
    clues = last_attempt if any(clue.weight <= Weight.BUG for clue in last_attempt) else clues
    clues = sorted(clues, key=lambda clue: not clue.message.restarted)
    best = _best(clues)
    alike = [clue for clue in clues if (clue.cause, clue.weight) == (best.cause, best.weight)]
    evidence = [(clue.message.place, clue.message.line, _headline(clue)) for clue in (best, *alike)]
    cause = best.cause
    if cause == Cause.CUDA_ERROR and reader.unfit_gpu:
        cause = Cause.BAD_CONFIG
        evidence = [("", 0, reader.unfit_gpu), *evidence]
    return Explanation(cause, _rank(best, alike, clues, reader), tuple(dict.fromkeys(evidence))[:_LINES_SHOWN])


def _as_diagnosed(message: Message) -> Explanation | None:
    """healrun saw more of the job than its log shows."""
    line = message.lines[0]
    cause = next((cause for cause in Cause if line.endswith(f"[{cause.value}]")), None)
    if not cause or cause == Cause.UNKNOWN:
        return None
    named = re.search(r"(?:step|\d): (?:a loader worker of )?rank (\d{1,6}) (\w+)", line)
    at_fault = named and (cause not in SECONDARY_CAUSES or named[2] == "hung")
    return Explanation(cause, int(named[1]) if named and at_fault else None, ((message.place, message.line, line),))


def _best(clues: Sequence[Clue]) -> Clue:
    best = min(clues, key=lambda clue: clue.weight)  # and of equals, the first
    earlier = clues[: clues.index(best)]
    if best.cause == Cause.CUDA_ERROR:
        return next((clue for clue in clues if clue.cause in _EXPLAIN_A_CUDA_ERROR), best)
    if best.cause == Cause.DISK_FULL:
        return next((clue for clue in clues if clue.cause == Cause.SHM_EXHAUSTED), best)
    if best.weight in (Weight.SIGNAL, Weight.BUG, Weight.STOPPED):
        # Once a job has hung or been told to stop, its processes are killed and its clean-up code fails.
        stop = next((c for c in earlier if c.weight in (Weight.STOPPED, Weight.NETWORK) or c.cause == Cause.HANG), None)
        bug = next((clue for clue in earlier if clue.weight == Weight.BUG), None)
        first_exit = next((clue for clue in clues if clue.weight in (Weight.SIGNAL, Weight.EXIT)), None)
        if stop and (
            best.weight != Weight.BUG or stop.cause != Cause.HANG or not best.message.ranks - stop.message.ranks
        ):
            return stop
        if bug and first_exit is not best:
            return bug
        failed = next((clue for clue in earlier if clue.cause == Cause.RENDEZVOUS), None)
        return failed if failed and best.weight == Weight.STOPPED else best
    if best.weight == Weight.SECONDARY:
        return next((clue for clue in clues if clue.cause == Cause.HANG), best)
    return best


def _rank(best: Clue, alike: Sequence[Clue], clues: Sequence[Clue], reader: Reader) -> int | None:
    """The rank at fault, which is seldom the one that a launcher names."""
    if reader.world_size == 1:
        return 0
    if best.cause == Cause.HANG:
        return _missing_rank(alike, reader)
    if best.cause == Cause.COLLECTIVE_MISMATCH:
        calls = {
            int(rank): call for c in alike for line in c.message.variants for rank, call in _FINGERPRINT.findall(line)
        }
        tally = Counter(calls.values())
        return _only({rank for rank, call in calls.items() if tally[call] == 1 and len(calls) > 2})
    if best.weight in (Weight.STOPPED, Weight.NETWORK, Weight.SECONDARY, Weight.LAST_RESORT):
        return None
    if named := {rank for clue in alike for rank in _ranks_of(clue, reader)}:
        return _only(named)
    # A GPU's fault shows in the kernel's log, and a kernel's assert on no rank's line. Its own error names the rank.
    related = [
        clue for clue in clues if clue.cause in (Cause.CUDA_ERROR, best.cause) and clue.weight != Weight.SECONDARY
    ]
    if named := {rank for clue in related for rank in _ranks_of(clue, reader)}:
        return _only(named)
    if best.message.copies > 1 and best.cause in _SAID_ONCE_BY_A_RANK:
        return None  # several ranks failed alike
    if best.cause == Cause.DEVICE_OOM and (found := re.search(r"GPU (\d{1,2})\b", " ".join(best.message.lines))):
        return (reader.first_rank or 0) + int(found[1]) if int(found[1]) else _first_to_exit(clues, reader)
    return _first_to_exit(clues, reader)


def _first_to_exit(clues: Sequence[Clue], reader: Reader) -> int | None:
    first = next((clue for clue in clues if clue.local_rank is not None), None)
    timed_out = first and any(clue.cause == Cause.HANG for clue in clues[: clues.index(first)])
    return _only(_ranks_of(first, reader)) if first and not timed_out else None


def _ranks_of(clue: Clue, reader: Reader) -> set[int]:
    message = clue.message
    first = reader.first_rank or 0
    if clue.local_rank is not None:
        return {first + clue.local_rank}
    by_pid = {reader.rank_of_pid[pid] for pid in message.pids if pid in reader.rank_of_pid}
    tasks = message.tasks if reader.first_rank is None else set()
    return message.ranks or by_pid or {first + local for local in message.local_ranks} or tasks


def _missing_rank(timeouts: Sequence[Clue], reader: Reader) -> int | None:
    lines = [line for message in reader.messages for line in (*message.variants, *message.lines[1:])]
    for line in lines:
        if found := re.search(r"Ranks? (\d{1,6}) failed to pass monitoredBarrier", line):
            return int(found[1])
    enqueued = {int(found[1]): int(found[2]) for line in lines if (found := _LAST_ENQUEUED.search(line))}
    waiting = {rank for clue in timeouts for rank in _ranks_of(clue, reader)}
    if (behind := _only(set(enqueued) - waiting)) is not None and enqueued[behind] < max(enqueued.values()):
        return behind
    size = reader.world_size or max(waiting, default=0) + 1
    return _only(set(range(size)) - waiting) if len(waiting) == size - 1 and (reader.world_size or size > 2) else None


def _only(ranks: set[int]) -> int | None:
    return min(ranks) if len(ranks) == 1 else None


def _headline(clue: Clue) -> str:
    return " ".join(clue.message.lines[0].split())
