"""Tells the user's own code from libraries and from ours."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..protocol.process import PROBE

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_MOST_FILES = 500


def is_users_code(path: str) -> bool:
    return not (path.startswith((PROBE, _STANDARD_LIBRARY, "<")) or "-packages/" in path)


def contents_of(module: object) -> dict[str, Any]:
    """Return a module's names without getattr, which would make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}


def users_files() -> list[str]:
    """Return the source files of the user's modules that have been imported so far."""
    paths = [contents_of(module).get("__file__") for module in list(sys.modules.values())]
    own = {os.path.abspath(p): None for p in paths if isinstance(p, str) and p.endswith(".py") and is_users_code(p)}
    return list(filter(os.path.isfile, own))[:_MOST_FILES]
