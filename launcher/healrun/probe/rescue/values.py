"""Watches what the script's own code does with tensors, between the operations.

It logs the values that leave them, and the scalars that running totals are made of. A replay answers both from the log.
"""

from __future__ import annotations

import collections
import functools
import os
import pickle
import sys
import zlib
from typing import Any

from ..protocol.process import PROBE
from ..runtime.compiler import compiling
from . import copies, hand_over, stand_ins
from .current import BACKWARD, CALL, READ, SCALAR, WAIT, current, or_give_up, tell
from .replayer import Replayer, correct, scalar_of
from .stand_ins import READS, StandIn, tensors_in

torch: Any = sys.modules["torch"]

_MOST_READ = 1 << 14  # numbers
_MOST_SCALARS = 32  # from one line, between two calls or backward passes
_MOST_READS = 4096  # likewise. They wait in memory for the next operation
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray")  # which do not ask the class of what they are given
_SHARE_MEMORY = ("numpy", "__array__")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_HERE = os.path.dirname(__file__)


class _Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """torch calls this mode in place of each of its functions. It is taken off during an operation, to cost nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.has_begun = False
        self.was_taken_off = False
        self.counts: collections.Counter[int] = collections.Counter()  # of the reads and scalars of each line

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compiling() or current.kind is not None or current.log is None:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in READS:
            return _read(function, name, args, kwargs)
        if getattr(function, "__module__", "") == "torch.distributed.distributed_c10d":
            return _collective(function, name, args, kwargs)
        if args and stand_ins.changes_its_first(function, name):
            return _write(function, name, args, kwargs)
        if name.endswith(("_loss", "cross_entropy")) and stand_ins.is_among(args):
            logged = _logged_scalar(_site(name), next(tensors_in(args)))
            return function(*args, **kwargs) if logged is None else logged
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and name not in ("__get__", "__getitem__"):
            return _note_result(result, name, args)
        return result


_watch = _Watch()


def enter(kind: str) -> None:
    current.kind = kind
    depth = torch._C._len_torch_function_stack()
    if not _watch.has_begun:
        _watch.has_begun = _watch.was_taken_off = _can_begin(depth)
    elif depth and torch._C._get_function_stack_at(depth - 1) is _watch:
        torch._C._pop_torch_function_stack()
        _watch.was_taken_off = True
    if kind in (CALL, BACKWARD):
        _watch.counts.clear()


def _can_begin(depth: int) -> bool:
    """The watch must be below a mode that a block will take off, and above that of the default device.

    torch takes a mode off while it is in that mode's code, so the stack does not show all of them.
    """
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", torch._GLOBAL_DEVICE_CONTEXT)
    if not isinstance(default, torch.overrides.TorchFunctionMode):
        return not depth
    return depth == 1 and torch._C._get_function_stack_at(0) is default


def leave() -> None:
    if _watch.was_taken_off and current.log:
        torch._C._push_on_torch_function_stack(_watch)
    _watch.was_taken_off = False
    current.kind = None


class Inside:
    """This is a block in which an operation, or other work that needs no watching, is under way."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __enter__(self) -> None:
        enter(self._kind)

    def __exit__(self, *_: Any) -> None:
        leave()


def _site(name: str) -> int | None:
    """Return a number for the line that has called this function of torch, or None if that is the probe's."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _HERE)):
        frame = frame.f_back
    return _number(frame.f_code.co_filename, frame.f_lineno, name)


@functools.lru_cache(maxsize=4096)
def _number(file: str, line: int, name: str) -> int | None:
    return None if file.startswith(PROBE) else zlib.crc32(os.fsencode(f"{os.path.basename(file)} {line} {name}"))


def _read(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    site = _site(name)
    if site is None or (name in ("tolist", *_SHARE_MEMORY) and _size(args[0]) > _MOST_READ):
        return function(*args, **kwargs)
    _watch.counts[site] += 1
    if _watch.counts[site] > _MOST_READS:
        return function(*args, **kwargs)
    entry = _logged(READ, site)
    is_wanted = stand_ins.is_among(args) or (current.is_replaying and name not in _SHARE_MEMORY)
    value = pickle.loads(entry.data) if entry and is_wanted else function(*args, **kwargs)
    tell("note_value", READ, site, pickle.dumps(value, 4))
    return value


def _note_result(result: Any, name: str, args: Any) -> Any:
    if name in _CONSTRUCTORS and args and isinstance(args[0], StandIn):
        stand_ins.mark(result)
    with torch._C.DisableTorchFunction():
        is_scalar = result.numel() == 1 and result._base is None and result.layout == torch.strided
        is_scalar = is_scalar and any(each.numel() > 1 for each in tensors_in(args))
    site = _site(name) if is_scalar else None
    if site is None:
        return result
    _watch.counts[site] += 1
    if _watch.counts[site] > _MOST_SCALARS:
        return result
    if isinstance(result, StandIn):
        logged = _logged_scalar(site, result)
        return result if logged is None else logged
    if (entry := _logged(SCALAR, site)) and current.is_replaying:
        correct(result, entry.data)
    if copies.is_plain(result):
        tell("note_value", SCALAR, site, result)
    return result


def _logged_scalar(site: int | None, like: Any) -> Any:
    entry = _logged(SCALAR, site)
    if not entry:
        return None
    scalar = scalar_of(entry, like)
    tell("note_value", SCALAR, site, scalar)
    return scalar


def _write(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Changes to the model after an update are counted, so that a replay knows which of them the donor had made."""
    hand_over.wait_if_held()
    if current.is_replaying or _may_write(next(tensors_in(args[0]), None)) is not False:
        return function(*args, **kwargs)
    return None if name in ("__set__", "__setitem__") else args[0]


def _collective(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    with Inside(WAIT):
        tell("begin", WAIT, name)
        result = function(*args, **kwargs)
        tell("end", WAIT, name)
        return result


def _size(tensor: Any) -> int:
    with torch._C.DisableTorchFunction():
        return int(tensor.numel())


@or_give_up
def _logged(kind: str, site: int | None) -> Any:
    return current.log.value(kind, site) if isinstance(current.log, Replayer) else None


@or_give_up
def _may_write(target: Any) -> bool:
    model = None if target is None else current.recorder.state.owner_of(target)
    return model is None or bool(current.log.note_write(model))
