"""There is one small module for each framework, with an `install` function. Each uses what it needs of adapter.py."""

import importlib
import os

from ..runtime.guard import guarded


def install() -> None:
    for file in sorted(os.listdir(os.path.dirname(__file__))):
        name, extension = os.path.splitext(file)
        if extension == ".py" and name.isidentifier() and name not in ("__init__", "adapter"):
            guarded(importlib.import_module(f".{name}", __name__).install)()
