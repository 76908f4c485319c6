"""Tells the script's files of results from logs and scratch files, and follows what it writes to them."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from ..protocol.counters import Counter
from ..protocol.files import path_of
from ..runtime import channel, events, ranks
from ..runtime.counters import counters
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN
from . import after_save, tables

# A log tells the story of every attempt, so it is no result.
_LOG = re.compile(r"(?<![a-z])(log|logs|logging|tfevents|stdout|stderr)(?![a-z])|\.(out|err|lock|pid|pyc)$")
_NOT_THE_SCRIPTS = re.compile(
    r"^/(dev|proc|sys|run)/|/(__pycache__|\.cache|\.config|\.triton|\.healrun|wandb|mlruns)/|/(torchinductor_|pymp-)"
)


def install() -> None:
    on_audit("open", _opening)
    events.before_backward.subscribe(tables.note_closed)


def is_log(path: str) -> bool:
    return bool(_LOG.search(os.path.basename(path).lower()))


def is_scratch(path: str) -> bool:
    return bool(_NOT_THE_SCRIPTS.search(path))


def _opening(given: Any, mode: Any, flags: int) -> None:
    if not mode or isinstance(given, int) or not PLAN.is_ready:
        return
    has_trained = counters.counts[Counter.BACKWARDS]
    if not flags & (os.O_WRONLY | os.O_RDWR):
        if not has_trained and PLAN.late["is_restart"] and not PLAN.late["resuming"]:
            tables.note_read_at_start(given)
        return
    path = None if is_log(os.fsdecode(given)) else path_of(given)
    if not path or is_scratch(path):
        return
    if not has_trained and (flags & os.O_APPEND or _is_inferring()):
        channel.fact("writes_results", channel.reported("writes_results") or path)
    if not ranks.in_loader_worker():
        after_save.note(path)
        if ranks.rank() == 0:
            tables.note_opening(path, flags, bool(has_trained))


def _is_inferring() -> bool:
    is_grad_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return bool(counters.counts[Counter.BATCHES]) or (is_grad_enabled is not None and not is_grad_enabled())
