"""Turns cuDNN's autotuner off, or cuDNN itself, and keeps it off when the script turns it on again."""

from __future__ import annotations

import sys
from typing import Any

from ..runtime import channel, errors
from ..runtime.hooks import guarded, on_import
from ..runtime.plan import OVERRIDES
from ..training import steps


def install() -> None:
    on_import("torch.backends.cudnn", _hold_off)
    steps.on_optimizer.append(_report)
    steps.at_first_step.append(_report)
    errors.after_report.append(lambda *_: _report())


def _hold_off(_: Any) -> None:
    cudnn = sys.modules["torch.backends.cudnn"]  # the module puts another object in its own place
    for name in OVERRIDES.get("cudnn_off", ()):
        setattr(cudnn, name, False)
        setattr(type(cudnn), name, property(lambda self: False, lambda self, value: None))


@guarded
def _report() -> None:
    if getattr(sys.modules.get("torch.backends.cudnn"), "benchmark", False):
        channel.fact("cudnn_benchmark", True)
