"""Now and then sends a fingerprint of each DDP model's weights, which should be the same on every rank."""

from __future__ import annotations

from ..protocol.messages import Fingerprint
from ..runtime import channel, events
from ..training import ddp, weights
from ..training.async_read import AsyncRead, capturing

_EVERY = 512  # steps; before that, at each power of two
_MOST_NUMBERS = 128

_waiting: list[tuple[Fingerprint, AsyncRead]] = []


def install() -> None:
    events.before_step.subscribe(_fingerprint)


def _fingerprint(step: int) -> None:
    due = step > 1 and (step % _EVERY == 0 or (step < _EVERY and step & (step - 1) == 0))
    if not (due or _waiting) or capturing():
        return
    for number, (model, names) in enumerate(list(ddp.models.items()) if due else ()):
        by_name = dict(model.module.named_parameters())
        present = [name for name in names if name in by_name]
        norms = weights.norms([by_name[name] for name in present]) if ddp.spans_the_world(model) else None
        if norms is not None:
            parts = norms.split(-(-len(present) // _MOST_NUMBERS))
            sums = norms if len(parts) == len(present) else weights.norms(list(parts))
            _waiting.append((Fingerprint(step, number, present[:: len(parts[0])], []), AsyncRead(sums)))
    while _waiting and _waiting[0][1].ready():
        message, read = _waiting.pop(0)
        channel.send(message._replace(norms=read.value()))
