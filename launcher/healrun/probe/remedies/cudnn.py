"""Turns cuDNN's autotuner off, or cuDNN itself, and keeps it off when the script turns it on again."""

from __future__ import annotations

import sys
from typing import Any

from ..runtime import channel, events
from ..runtime.hooks import on_import
from ..runtime.plan import PLAN


def install() -> None:
    on_import("torch.backends.cudnn", _hold_off)
    events.optimizer_made.subscribe(_report)
    events.first_step.subscribe(_report)
    events.error_reported.subscribe(_report)


def _hold_off(_: Any) -> None:
    cudnn = sys.modules["torch.backends.cudnn"]  # the module puts another object in its own place
    for name in PLAN.at_import["cudnn_off"]:
        setattr(cudnn, name, False)
        setattr(type(cudnn), name, property(lambda self: False, lambda self, value: None))


def _report(*_: object) -> None:
    if getattr(sys.modules.get("torch.backends.cudnn"), "benchmark", False):
        channel.fact("cudnn_benchmark", True)
