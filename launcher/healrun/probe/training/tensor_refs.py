"""Refers to the script's tensors weakly, without the script being able to tell.

torch refuses to swap a tensor that has a weak reference, and `Module.to` swaps sharded and quantised weights. So use
these in place of `weakref.ref`: they step back for a swap.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ..runtime.hooks import on_import, patch


class TensorRef:
    """Calling this returns the tensor, or None once the script has freed it."""

    def __init__(self, tensor: Any) -> None:
        self.get: Callable[[], Any] = weakref.ref(tensor)

    def __call__(self) -> Any:
        return self.get()


_by_id: weakref.WeakValueDictionary[int, TensorRef] = weakref.WeakValueDictionary()


def install() -> None:
    on_import("torch.utils", _patch_swaps)


def to(tensor: Any) -> TensorRef:
    ref = _existing(tensor)
    if ref is None:
        ref = _by_id[id(tensor)] = TensorRef(tensor)
    return ref


def _existing(tensor: Any) -> TensorRef | None:
    ref = _by_id.get(id(tensor))
    return ref if ref and ref() is tensor else None  # a freed tensor's id may be another's by now


def _patch_swaps(utils: Any) -> None:
    if hasattr(utils, "swap_tensors"):  # torch 2.2 onward
        patch(utils, "swap_tensors", _swap)


def _swap(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    ours = [(ref, tensor) for tensor in (*args, *kwargs.values()) if (ref := _existing(tensor))]
    for ref, _ in ours:
        ref.get = lambda: None
    try:
        return real(*args, **kwargs)
    finally:
        for ref, tensor in ours:
            ref.get = weakref.ref(tensor)
