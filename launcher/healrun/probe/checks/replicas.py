"""Now and then sends a fingerprint of each DDP model's weights, which should be the same on every rank."""

from __future__ import annotations

from typing import Any

from ..runtime import channel
from ..runtime.hooks import guarded
from ..training import ddp, steps, weights
from ..training.async_read import AsyncRead, capturing

_EVERY = 512  # steps; before that, at each power of two
_MOST_NUMBERS = 128

_waiting: list[tuple[dict[str, Any], AsyncRead]] = []


def install() -> None:
    steps.before_step.append(_fingerprint)


@guarded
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
            _waiting.append(({"step": step, "model": number, "names": present[:: len(parts[0])]}, AsyncRead(sums)))
    while _waiting and _waiting[0][1].ready():
        fields, late = _waiting.pop(0)
        channel.send("fingerprint", norms=late.value(), **fields)
