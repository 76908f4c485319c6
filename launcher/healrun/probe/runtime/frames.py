"""Reads the running frames of the user's own code: where they are, and what their variables hold."""

from __future__ import annotations

import functools
import itertools
import sys
import zlib
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Callable, NamedTuple

from ..protocol.process import PROBE
from .source import is_users_code

_IS_A_FUNCTION = 0x1  # inspect.CO_OPTIMIZED
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>")
_NO_WORK = ("print", "info", "debug", "barrier", "wait_for_everyone", "empty_cache", "format", "item", "join")


class _Span(NamedTuple):
    """This is a stretch of source. Each end is a line and a column."""

    start: tuple[int, int]
    end: tuple[int, int]

    def holds(self, other: _Span) -> bool:
        return self.start <= other.start and other.end <= self.end


class _Loop(NamedTuple):
    """This is a loop in the user's source."""

    lines: range
    variables: list[str]
    last_work: int  # the line at which its last statement that calls anything begins
    comprehension: tuple[_Span, _Span] | None  # all of it, and its first iterable, which is made only once


def running() -> list[FrameType]:
    """Return the frames of the user's code in this thread, the innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users_code(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def whole_stack() -> tuple[tuple[str, int], ...]:
    """Return the file and line of each frame in this thread, but for the probe's own."""
    import traceback

    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return tuple((path, line) for path, line in lines if not path.startswith(PROBE))


def site(frames: list[FrameType]) -> str:
    """Return a short name for these lines. It is made from their text, so that an edit elsewhere leaves it."""
    import linecache

    lines = [linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip() for frame in frames]
    return f"{zlib.crc32(ascii(lines).encode()):08x}"


def loops_around(frames: list[FrameType]) -> int:
    return sum(len(_loops_around(frame)) for frame in frames)


def end_their_loops(frames: list[FrameType]) -> bool:
    """Tell whether the loops around these lines do nothing more after them, apart from logging and waiting."""
    return all(loop.last_work <= (frame.f_lineno or 0) for frame in frames for loop in _loops_around(frame))


def loop_variables(frames: list[FrameType]) -> set[str]:
    return {name for frame in frames for loop in _loops_around(frame) for name in loop.variables}


def variables(frames: list[FrameType], wanted: Callable[[str], object]) -> dict[str, Any]:
    """Return the variables that have a wanted name, and as "owner.name" such attributes of the objects in them."""
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        for name, value in _locals_of(frame).items():
            if isinstance(name, str) and wanted(name):
                found[name] = value
            for attribute, item in attributes_of(value).items():
                if isinstance(attribute, str) and wanted(attribute):
                    found[f"{name}.{attribute}"] = item
    return found


def _locals_of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & _IS_A_FUNCTION:
        return dict(frame.f_locals)
    if _takes_its_locals(code) or frame.f_trace:
        return {}  # the script, or its debugger, holds the very dictionary that a look would change
    snapshot = frame.f_locals
    values = dict(snapshot)
    if sys.getrefcount(snapshot) > 3:  # the frame's, ours and this call's. So a function that it called has kept it
        return values
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        snapshot.pop(name, None)  # or the frame would keep this step's tensors alive
    return values


@functools.lru_cache(maxsize=256)
def _takes_its_locals(code: CodeType) -> bool:
    """`vars()` does, and the common `vars(args)` does not."""
    import dis

    listed = [each for each in dis.get_instructions(code) if each.opname not in ("PRECALL", "PUSH_NULL")]
    calls_vars = any(
        a.argval == "vars" and b.opname.startswith("CALL") and not b.arg for a, b in zip(listed, listed[1:])
    )
    return calls_vars or not {"locals", "f_locals", "getargvalues"}.isdisjoint(code.co_names)


def attributes_of(value: Any) -> dict[str, Any]:
    """This runs none of the object's own code. The parsed options are passed over, as they hold no state."""
    if issubclass(type(value), (type, ModuleType, FunctionType, dict)) or type(value).__name__ == "Namespace":
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _loops_around(frame: FrameType) -> list[_Loop]:
    loops = (loop for loop in _loops_of(frame.f_code.co_filename) if frame.f_lineno in loop.lines)
    return [loop for loop in loops if not loop.comprehension or _is_inside(frame, *loop.comprehension)]


def _is_inside(frame: FrameType, comprehension: _Span, iterable: _Span) -> bool:
    """A comprehension shares its lines with other code. Where Python gives no columns, it has a frame of its own."""
    positions: Any = getattr(frame.f_code, "co_positions", tuple)()
    line, end_line, column, end_column = next(itertools.islice(positions, frame.f_lasti // 2, None), [None] * 4)
    if line is None or end_line is None or column is None or end_column is None:
        return frame.f_code.co_name in _COMPREHENSIONS
    here = _Span((line, column), (end_line, end_column))
    return comprehension.holds(here) and not iterable.holds(here)


@functools.lru_cache(maxsize=64)
def _loops_of(path: str) -> list[_Loop]:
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
    return list(map(_describe_loop, loops))


def _describe_loop(loop: Any) -> _Loop:
    import ast

    def is_work(node: Any) -> bool:
        called = node.func if isinstance(node, ast.Call) else None
        name = getattr(called, "attr", None) or getattr(called, "id", None)
        return isinstance(node, ast.Raise) or (called is not None and name not in _NO_WORK)

    def begins_at(statement: Any) -> int:
        """Only the head of a compound statement counts, since its body's statements have lines of their own."""
        heads = [node for node in ast.iter_child_nodes(statement) if not isinstance(node, ast.stmt)]
        has_work = is_work(statement) or any(is_work(node) for head in heads for node in ast.walk(head))
        return int(statement.lineno) if has_work else 0

    def span(node: Any) -> _Span:
        return _Span((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))

    comprehension = (span(loop), span(loop.generators[0].iter)) if hasattr(loop, "generators") else None
    targets = [each.target for each in getattr(loop, "generators", [loop]) if hasattr(each, "target")]
    names = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    last_work = max((begins_at(node) for node in ast.walk(loop) if isinstance(node, ast.stmt)), default=0)
    return _Loop(range(loop.lineno, (loop.end_lineno or 0) + 1), names, last_work, comprehension)
