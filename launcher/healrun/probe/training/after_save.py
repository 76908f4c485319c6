"""Reports the work that a script does between a save and its next step, which a resume from that save would skip."""

from __future__ import annotations

import sys
from typing import Any

from ..protocol.messages import VALIDATION, WorkAfterSave
from ..runtime import channel, compiler, events
from ..runtime.hooks import on_import, patch

_MOST_REPORTED = 16


class _State:
    """This holds what has been reported since the last save, and nothing once training has gone on."""

    def __init__(self) -> None:
        self.reported: set[str] | None = None


_state = _State()


def install() -> None:
    compiler.pass_over(_eval)
    on_import("torch.nn.modules.module", lambda module: patch(module.Module, "eval", _eval))
    events.after_batch.subscribe(_note_batch)


def begin() -> None:
    _state.reported = set()


def end() -> None:
    _state.reported = None


def note(what: str) -> None:
    reported = _state.reported
    if reported is not None and what not in reported and len(reported) < _MOST_REPORTED:
        reported.add(what)
        channel.send(WorkAfterSave(what))


def _eval(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not compiler.compiling():
        note(VALIDATION)
    return real(*args, **kwargs)


def _note_batch() -> None:
    if _state.reported is not None and not sys.modules["torch"].is_grad_enabled():
        note(VALIDATION)
