"""One small module for each framework. Each uses what it needs of adapter.py."""

import importlib

from ..hooks import guarded

ADAPTERS = ("trainer", "lightning", "accelerate", "deepspeed", "mmengine", "mmcv", "fvcore", "dcp", "safetensors")


def install() -> None:
    for name in ADAPTERS:
        guarded(importlib.import_module(f".{name}", __name__).install)()
