"""Keeps the record of a long job small, on the disk and in the supervisor's memory."""

import json
from typing import Any

from .report import Report

MOST_WARNINGS = 1000
_LONGEST_WARNING = 2000  # characters
_LONGEST_TEXT = 16_000
_LARGEST_FACTS = 64_000  # as JSON. A hang's stacks grow with the number of ranks
_ATTEMPTS_KEPT_WHOLE = 10
_BULKY = ("samples", "shown_by", "facts")


class Pace:
    """This spaces out a recurring event, to a thirtieth of the attempt's age apart, and at most `longest`."""

    def __init__(self, began: float, longest: float = float("inf")) -> None:
        self._began = began
        self._longest = longest
        self._next = began

    def take(self, now: float) -> bool:
        """Tell whether one may be written now."""
        if now < self._next:
            return False
        self._next = now + min((now - self._began) / 30, self._longest)
        return True


def clipped(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    most = _LONGEST_WARNING if kind == "warning" else _LONGEST_TEXT
    fields = {name: _clip(value, most) if isinstance(value, str) else value for name, value in fields.items()}
    return {**fields, "facts": _smallest(fields["facts"])} if "facts" in fields else fields


def abridge(report: Report) -> None:
    """Shorten the supervisor's own copy of the report. The journal still has what is dropped here."""
    for attempt in report["attempts"][:-_ATTEMPTS_KEPT_WHOLE]:
        for name in _BULKY:
            attempt.pop(name, None)


def _clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def _smallest(facts: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: len(json.dumps(value)) for name, value in facts.items()}
    while sum(sizes.values()) > _LARGEST_FACTS:
        del sizes[max(sizes, key=sizes.__getitem__)]
    left_out = [name for name in facts if name not in sizes]
    return {name: facts[name] for name in sizes} | ({"too_large": left_out} if left_out else {})
