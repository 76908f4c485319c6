"""Checks what a policy yields, once, so that the launcher, the record and the other nodes can trust its types."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..model.plan import Grade, Remedy
from ..model.policy import Stop


def checked_rung(rung: object) -> Stop | tuple[Remedy, ...]:
    """Return the rung with its numbers turned into text. Raise TypeError or ValueError if it cannot be applied."""
    if isinstance(rung, Stop):
        return Stop(_prose(rung.reason), _prose(rung.fix))
    remedies = rung if isinstance(rung, Iterable) else [rung]
    return tuple(map(_checked_remedy, remedies))


def _checked_remedy(remedy: object) -> Remedy:
    if not isinstance(remedy, Remedy):
        raise TypeError(f"it yielded {remedy!r}, which is neither a Remedy nor a Stop")
    if not isinstance(remedy.wait, int | float) or not math.isfinite(remedy.wait):
        raise TypeError(f"wait must be a number of seconds, not {remedy.wait!r}")
    if isinstance(remedy.args, str):
        raise TypeError("args must be a list of words, not one text")
    env = _words_by_name(remedy.env, "env")
    if any(not name or "=" in name for name in env):
        raise ValueError("a name in env is empty, or has an = in it")
    return Remedy(
        name=_prose(remedy.name),
        grade=Grade(remedy.grade),
        reason=_prose(remedy.reason),
        fix=_prose(remedy.fix),
        cost=_prose(remedy.cost),
        env=env,
        args=tuple(_word(word, "args") for word in remedy.args),
        options=_words_by_name(remedy.options, "options"),
        overrides=_as_json(remedy.overrides),
        wait=max(remedy.wait, 0),
        undoes=_prose(remedy.undoes),
        lasting=bool(remedy.lasting),
    )


def _prose(value: object) -> str:
    return "" if value is None else str(value)


def _word(value: object, field: str) -> str:
    is_path = hasattr(value, "__fspath__")
    if not (isinstance(value, str | int | float) or is_path) or "\0" in str(value):
        raise TypeError(f"{field} takes text and numbers, not {value!r}")
    return str(value)


def _words_by_name(values: object, field: str) -> dict[str, str]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{field} must be a dictionary, not {values!r}")
    return {_word(name, field): _word(value, field) for name, value in values.items()}


def _as_json(overrides: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(overrides))))
    except (TypeError, ValueError) as error:
        raise TypeError(f"overrides must hold JSON values: {error}") from None
