"""safetensors, whose native writer goes through neither torch.save nor Python's open."""

from __future__ import annotations

from typing import Any

from ..checkpoints import loads, saves
from ..runtime.hooks import on_import, patch


def install() -> None:
    on_import("safetensors.torch", _patch)


def _patch(module: Any) -> None:
    patch(module, "save_file", _save)
    patch(module, "load_file", _load)


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("tensors", "filename"), args), **kwargs)
    return saves.watched(lambda: real(*args, **kwargs), given.get("tensors"), given.get("filename"))


def _load(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    return loads.watched(lambda: real(*args, **kwargs), args[0] if args else kwargs.get("filename"))
