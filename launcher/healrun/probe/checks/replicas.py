"""Now and then sends a digest of the weights that DDP should keep the same on every rank.

The ranks must take theirs at the same step, with no word between them. So that goes by the step's number, and by how
many steps have passed since the last save, of which a rank on another node may hear late.
"""

from __future__ import annotations

import atexit
import sys
import time
import zlib
from typing import Any, NamedTuple

from ..protocol.counters import Counter
from ..protocol.messages import Digest
from ..runtime import channel, events
from ..runtime.compiler import compiling
from ..runtime.counters import counters
from ..runtime.guard import guarded
from ..training import ddp, runs, steps, weights
from ..training.async_read import AsyncRead, capturing

_EVERY = 64  # steps. A digest reads each weight once, which is a small part of one step's work
_MOST_PARTS = 32
_MOST_JOINED = 1 << 16  # numbers in small weights that are summed as one, since each sum costs a call and a kernel
_SECONDS_FOR_THE_LAST = 2.0


class _Pending(NamedTuple):
    """This is a digest whose sums may still be on their way from the GPU."""

    step: int
    moment: str
    names: list[str]
    reads: list[AsyncRead]


class _State:
    """This holds the digests that are yet to be sent, and the rhythm of the saves."""

    def __init__(self) -> None:
        self.pending: list[_Pending] = []
        self.taken: tuple[int, str] | None = None
        self.last_save = 0
        self.next_save = 0  # if they keep their distance


_state = _State()


def install() -> None:
    events.before_step.subscribe(_before_update)
    events.after_batch.subscribe(_send_ready)
    events.loader_ran_out.subscribe(_after_epoch)
    events.before_teardown.subscribe(_at_end)
    events.first_step.subscribe(lambda: atexit.register(guarded(_at_end)))


def _before_update(number: int) -> None:
    if (saved := counters.counts[Counter.LAST_SAVE]) > _state.last_save:
        _state.next_save = 2 * saved - _state.last_save
        _state.last_save = saved
    since = number - _state.last_save
    is_soon_after = since < _EVERY and since & (since - 1) == 0
    follows_an_epoch = _state.taken == (number - 1, "epoch")  # and perhaps a save, of which no word has come yet
    if is_soon_after or follows_an_epoch or number % _EVERY == 0 or number == _state.next_save + 1:
        _take(number - 1, "update")
    _send_ready()


def _after_epoch() -> None:
    if steps.trained() and steps.in_training_thread():
        _take(steps.position(), "epoch")
        _send_ready()


def _at_end() -> None:
    if not steps.trained() or not steps.in_training_thread() or hasattr(sys, "last_value"):
        return
    _take(steps.position(), "end")
    _send_ready()
    deadline = time.monotonic() + _SECONDS_FOR_THE_LAST  # the GPU may be stuck
    while _state.pending and time.monotonic() < deadline:
        time.sleep(0.005)
        _send_ready()


def _take(step: int, moment: str) -> None:
    if not ddp.models or _state.taken == (step, moment) or compiling() or capturing():
        return
    _state.taken = step, moment
    alike: dict[tuple[Any, Any], dict[str, Any]] = {}
    for name, weight in _replicated().items():
        if (part := weights.local(weight)) is not None:
            alike.setdefault((part.device, part.dtype), {})[name] = part
    if alike:
        kinds = [in_groups(parts) for parts in alike.values()]
        names = [name for groups in kinds for name in groups]
        reads = [AsyncRead(weights.checksums(list(groups.values()))) for groups in kinds]
        _state.pending.append(_Pending(step, moment, names, reads))


def in_groups(parts: dict[str, Any]) -> dict[str, list[Any]]:
    """Put small neighbours together, under the first one's name, but no more than a part of the digest would have."""
    most = len(parts) // _MOST_PARTS
    groups: dict[str, list[Any]] = {}
    group: list[Any] = []
    numbers = 0
    for name, part in parts.items():
        numbers += part.numel()
        if not group or len(group) >= most or numbers > _MOST_JOINED:
            group = groups[name] = []
            numbers = part.numel()
        group.append(part)
    return groups


def _replicated() -> dict[str, Any]:
    """Under `join`, ranks make different numbers of steps, so their counts no longer name the same weights."""
    trained = {id(weight): weight for weight in runs.current_weights()}
    found: dict[str, Any] = {}
    for model, names in list(ddp.models.items()):
        if ddp.has_replicas(model) and not getattr(getattr(model, "_join_config", None), "enable", False):
            for key, name in names.items():
                if key in trained:
                    found[f"{name} of another model" if name in found else name] = trained[key]
    return found


def _send_ready() -> None:
    while _state.pending and all(read.ready() for read in _state.pending[0].reads):
        step, moment, names, reads = _state.pending.pop(0)
        sums = [int(value) for read in reads for value in read.value()]
        size = -(-len(sums) // _MOST_PARTS)
        parts = [zlib.crc32(str(sums[first : first + size]).encode()) for first in range(0, len(sums), size)]
        channel.send(Digest(step, moment, names[::size], parts))
