"""Reads the running frames of the user's own code: where they are, and what their variables hold."""

from __future__ import annotations

import functools
import sys
import zlib
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable

from .source import is_users_code

_IS_A_FUNCTION = 0x1  # inspect.CO_OPTIMIZED


def running() -> list[FrameType]:
    """Return the frames of the user's code in this thread, the innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users_code(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def site(frames: list[FrameType]) -> str:
    """Return a short name for these lines. It is made from their text, so that an edit elsewhere leaves it."""
    import linecache

    lines = [linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip() for frame in frames]
    return f"{zlib.crc32(ascii(lines).encode()):08x}"


def loops_around(frames: list[FrameType]) -> int:
    return sum(frame.f_lineno in lines for frame in frames for lines in _loops_of(frame.f_code.co_filename))


def variables(frames: list[FrameType], wanted: Callable[[str], object]) -> dict[str, Any]:
    """Return the variables that have a wanted name, and as "owner.name" such attributes of the objects in them."""
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        for name, value in _locals_of(frame).items():
            if isinstance(name, str) and wanted(name):
                found[name] = value
            for attribute, item in _attributes_of(value).items():
                if isinstance(attribute, str) and wanted(attribute):
                    found[f"{name}.{attribute}"] = item
    return found


def _locals_of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & _IS_A_FUNCTION:
        return dict(frame.f_locals)
    if "locals" in code.co_names or frame.f_trace:
        return {}  # the script, or its debugger, holds the very dictionary that a look would change
    snapshot = frame.f_locals
    values = dict(snapshot)
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        snapshot.pop(name, None)  # or the frame would keep this step's tensors alive
    return values


def _attributes_of(value: Any) -> dict[str, Any]:
    """This runs none of the object's own code. The parsed options are passed over, as they hold no state."""
    if issubclass(type(value), (type, ModuleType, FunctionType, dict)) or type(value).__name__ == "Namespace":
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


@functools.lru_cache(maxsize=64)
def _loops_of(path: str) -> list[range]:
    import ast
    import linecache
    import warnings

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    loops = [node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While, ast.ListComp, ast.DictComp))]
    return [range(loop.lineno, (loop.end_lineno or 0) + 1) for loop in loops]
