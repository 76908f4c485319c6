"""Tells the state of the global random generators, and which of them the training draws from."""

from __future__ import annotations

import sys
import zlib
from typing import Any

from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch

_untouched: dict[str, int] = {}  # the checksum that each would have if the run had not drawn from it


def install() -> None:
    on_import("torch.utils.data.dataloader", _patch_loaders)


def checksums() -> dict[str, int]:
    torch = sys.modules["torch"]
    found = {"torch": _of_torch()}
    if torch.cuda.is_initialized():
        found["cuda"] = _checksum(torch.cuda.get_rng_state().tolist())
    if random := sys.modules.get("random"):
        found["random"] = _checksum(random.getstate())
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        state = get_state(legacy=False)["state"]
        found["numpy"] = _checksum([each.tolist() if hasattr(each, "tolist") else each for each in state.values()])
    return found


def begin_run() -> None:
    _untouched.clear()
    _untouched.update(checksums())


def drawn(now: dict[str, int]) -> tuple[str, ...]:
    return tuple(name for name in now if _untouched.get(name) != now[name])


def _of_torch() -> int:
    return zlib.crc32(bytes(sys.modules["torch"].get_rng_state().tolist()))


def _checksum(state: Any) -> int:
    return zlib.crc32(repr(state).encode())


def _patch_loaders(module: Any) -> None:
    patch(module._SingleProcessDataLoaderIter, "__init__", _begin_pass)


def _begin_pass(real: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    """Each pass of a loader draws a seed for its workers. With no workers, nothing uses that draw."""
    was_untouched = _is_untouched()
    real(iterator, *args, **kwargs)
    if was_untouched:
        _pass_over_draw()


@guarded
def _is_untouched() -> bool:
    if "torch" in _untouched and _of_torch() != _untouched["torch"]:
        del _untouched["torch"]  # so that later passes cost nothing
    return "torch" in _untouched


@guarded
def _pass_over_draw() -> None:
    _untouched["torch"] = _of_torch()
