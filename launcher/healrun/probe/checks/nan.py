"""Notices NaN: in the loss, in the weights, and behind an exception that does not mention it.

Only NaN weights are a verdict. A bad loss alone may be a GradScaler overflow, or a batch that the script skips.
The loss is read late. The weights are read, with a wait for the GPU, only once something is already amiss.
"""

from __future__ import annotations

import collections
import math
import re
import sys
from typing import Any

from ..checkpoints import saves
from ..runtime import channel, counters, errors
from ..runtime.hooks import guarded
from ..runtime.source import is_users_code
from ..training import loaders, steps, weights
from ..training.async_read import AsyncRead, capturing

_STUCK_AFTER = 50  # steps with a NaN loss: a GradScaler has by then halved its scale to nothing
_BATCHES_WITHOUT_BACKWARD = 20  # a script that skips bad batches would skip every one once its weights are NaN
_GPU_MAY_BE_STUCK = re.compile(r"nccl|gloo|cuda error|out of memory", re.IGNORECASE)

_losses: collections.deque[tuple[int, AsyncRead]] = collections.deque(maxlen=64)
_suspect_step: int | None = None
_streak = 0
_streak_fingerprint = 0.0
_batches_at_backward = 0
_norms: AsyncRead | None = None


def install() -> None:
    steps.on_loss.append(_watch_loss)
    steps.at_first_step.append(_note_placeholders)
    loaders.after_batch.append(_after_batch)
    saves.on_nan.append(_check_weights)
    errors.after_report.append(_look_behind_error)


@guarded
def _watch_loss(loss: Any) -> None:
    global _batches_at_backward
    _batches_at_backward = counters.counts[counters.BATCHES]
    if capturing():
        return
    part = weights.local(loss[0] if isinstance(loss, (list, tuple)) and loss else loss)
    if part is not None and part.numel() == 1 and part.device.type in ("cpu", "cuda"):
        _losses.append((steps.position(), AsyncRead(part.reshape(()))))
    while _losses and _losses[0][1].ready():
        step, late = _losses.popleft()
        _judge(step, late.value())


def _stuck_after() -> int:
    return _STUCK_AFTER * int(channel.facts.get("accumulation", 1))


def _judge(step: int, loss: float) -> None:
    global _streak, _streak_fingerprint, _suspect_step
    _streak = _streak + 1 if math.isnan(loss) else 0
    if _streak > _stuck_after():
        return  # the loss has a NaN term that gives no gradient, and the training goes on
    if _suspect_step is not None and step > _suspect_step and not _check_weights():
        channel.send("weights_sound", step=step)
        _suspect_step = None
    if not math.isfinite(loss) and _suspect_step is None:
        _suspect_step = step
        channel.send("bad_loss", step=step)
        _check_weights()
    if _streak == 1:
        _streak_fingerprint = weights.fingerprint(steps.trained_weights())
    elif _streak == _stuck_after() and _streak_fingerprint == weights.fingerprint(steps.trained_weights()) != 0:
        channel.send("non_finite", what=f"{_streak} NaN losses in a row, and no update")


@guarded
def _check_weights() -> bool:
    poisoned = weights.with_nan(steps.trained_weights())
    if poisoned:
        channel.send("non_finite", what="NaN weights")
    return bool(poisoned)


@guarded
def _note_placeholders() -> None:
    """A parameter that is never used may never have been initialised either. Its NaN harms nothing."""
    if _suspect_step is None and not capturing():
        found = weights.with_nan(steps.trained_weights())
        weights.placeholders.update(weights.address(weight) for weight in found if weight.grad is None)


@guarded
def _after_batch() -> None:
    global _norms
    idle = counters.counts[counters.BATCHES] - _batches_at_backward
    if idle == _BATCHES_WITHOUT_BACKWARD and steps.trained() and not capturing():
        norms = weights.norms([w for w in steps.trained_weights() if weights.address(w) not in weights.placeholders])
        _norms = None if norms is None else AsyncRead(norms.sum())
    if _norms and _norms.ready():
        if math.isnan(_norms.value()):
            _check_weights()
        _norms = None


@guarded
def _look_behind_error(error: BaseException | None, frames: list[Any]) -> None:
    """NaN often surfaces as an assertion about boxes, or as a complaint from SciPy."""
    if "torch" not in sys.modules or not hasattr(sys.modules["torch"], "Tensor"):
        return
    if isinstance(error, (LookupError, AttributeError, NameError, TypeError, OSError, ImportError, MemoryError)):
        return
    if _GPU_MAY_BE_STUCK.search(str(error)[:2000]):
        return
    if weights.with_nan(steps.trained_weights()):  # so it began in an earlier step, and perhaps on another rank
        channel.send("nan_behind_error", what="NaN weights")
        return
    for frame in reversed(frames):
        if is_users_code(frame.f_code.co_filename) or frame is frames[-1]:
            for name, value in list(frame.f_locals.items()):
                if weights.with_nan(_outputs_in(value)):
                    channel.send("bad_loss", step=steps.position())
                    channel.send("nan_behind_error", what=f"NaN in `{name}`")
                    return


def _outputs_in(value: Any, depth: int = 0) -> list[Any]:
    """Tensors that the model computed. Others may hold NaN on purpose, as missing labels do."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return [value] if value.grad_fn is not None else []
    if depth < 2 and isinstance(value, (dict, list, tuple)) and len(value) <= 64:
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _outputs_in(item, depth + 1)]
    return []
