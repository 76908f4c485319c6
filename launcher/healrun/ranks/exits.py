"""Works out how each rank ended, from what we saw of the children and what the probes said of the rest."""

import signal
from collections.abc import Sequence

from healrun_policies import Exit

from ..system.processes import Child
from .inspection import parse_dump
from .probe_server import ProbedProcess

_SECONDS_TO_PASS_ON = 30.0
_SECONDS_TO_MISS_A_WORKER = 10.0


def exits_under(child: Child, first_rank: int, peers: Sequence[ProbedProcess], output: str, until: float) -> list[Exit]:
    """The exits of a child and of the ranks that it started. What came after `until` was our own doing."""
    family = [peer for peer in peers if peer.slot == child.slot]
    itself = next((peer for peer in reversed(family) if peer.pid == child.pid), None)
    rank = itself.best_rank if itself else first_rank + child.slot
    inner = [
        _exit(peer, peer.rank, peer.code, peer.gone_at, output, family) for peer in family if _is_inner(peer, child)
    ]
    # A script that exits 0 is content, whatever became of its children. A shell may only have ended in `| tee log`.
    last_failed = itself is None and any(inner[-max((peer.world_size or 1 for peer in family), default=1) :])
    if child.code == 0 and not last_failed:
        ran_out_after = itself.count("ran_out_after") if itself else 0
        return [Exit(rank, 0, child.ended_at, ran_out_after=ran_out_after)] if child.ended_at < until else []

    # A shell has no probe, and a script may only pass on its child's exit code. Then the child speaks.
    speaker = itself
    if child.code == 1 and not (itself and itself.error and not itself.error.chain[0].startswith("SystemExit: code")):
        helpers = [
            peer for peer in family if peer.error and peer.rank is None and not peer.is_worker and peer is not itself
        ]
        recent = [peer for peer in helpers if peer.error_at > child.ended_at - _SECONDS_TO_PASS_ON]
        speaker = max(recent, key=lambda peer: peer.error_at, default=itself)
    outer = _exit(speaker, rank, child.code, child.ended_at, output, family)

    exits = sorted((exit for exit in (*inner, outer) if exit and exit.at < until), key=lambda exit: exit.at)
    # After the first failure, a parent terminates its other children and then passes the failure on.
    return exits[:1] + [exit for exit in exits[1:] if exit is not outer and exit.code != -signal.SIGTERM]


def _is_inner(peer: ProbedProcess, child: Child) -> bool:
    return peer.rank is not None and peer.pid != child.pid


def _exit(
    peer: ProbedProcess | None,
    rank: int | None,
    code: int | None,
    at: float | None,
    output: str,
    family: list[ProbedProcess],
) -> Exit | None:
    assert rank is not None
    ran_out_after = peer.count("ran_out_after") if peer else 0
    if peer and (error := peer.fatal_error):
        return Exit(rank, code or 1, peer.error_at, error, output, (), ran_out_after, _lost_a_worker(peer, family))
    _, fatal, dump = peer.dumped().rpartition("Fatal Python error") if peer else ("", "", "")
    crash = parse_dump(dump, peer.main_thread) if peer and fatal else []
    return Exit(rank, code, at, None, output, crash[0] if crash else (), ran_out_after) if code and at else None


def _lost_a_worker(rank: ProbedProcess, family: list[ProbedProcess]) -> bool:
    killed = [peer for peer in family if peer.is_worker and peer.parent == rank.pid and peer.code == -signal.SIGKILL]
    return any((peer.gone_at or rank.error_at) > rank.error_at - _SECONDS_TO_MISS_A_WORKER for peer in killed)
