"""healrun's own options from outside the command line: HEALRUN_* variables, then a TOML file."""

import difflib
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..system.errors import UsageError
from ..system.files import read_small
from ..system.text import encoding_of

PREFIX = "HEALRUN_"


def suggestion(word: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, known, 1, cutoff)), None)


def settings(env: Mapping[str, str], names: Collection[str], folder: Path) -> dict[str, tuple[list[str], str]]:
    """Return each option's values as text, and where they were found."""
    return dict([*_from_file(folder, names), *_from_variables(env, names)])


def _from_variables(env: Mapping[str, str], names: Collection[str]) -> Iterator[tuple[str, tuple[list[str], str]]]:
    known = {PREFIX + name.upper().replace("-", "_"): name for name in names}
    for variable, text in env.items():
        if variable in known and text:
            yield known[variable], ([text], variable)
        # A variable that resembles none of ours may be the user's own.
        elif text and variable.startswith(PREFIX) and (close := suggestion(variable, known, cutoff=0.9)):
            raise UsageError(f"unknown variable {variable}; did you mean {close}?")


def _from_file(folder: Path, names: Collection[str]) -> Iterator[tuple[str, tuple[list[str], str]]]:
    path, table = _table(folder)
    for key, value in table.items():
        name = key.replace("_", "-")
        if name not in names:
            hint = f"did you mean {close}?" if (close := suggestion(name, names)) else "see healrun run --help"
            raise UsageError(f"unknown key {key!r} in {path}; {hint}")
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str | int | float) for each in values):
            raise UsageError(f"bad {key} in {path}: expected text, a number, true or false")
        yield name, (list(map(str, values)), f"{key} in {path}")


def _table(folder: Path) -> tuple[str, dict[str, Any]]:
    for name in "healrun.toml", "pyproject.toml":
        try:
            data = read_small(folder / name)
        except FileNotFoundError:
            continue
        except OSError as error:
            if name == "pyproject.toml":
                break
            raise UsageError(f"cannot read {name}: {error.strerror}") from None
        text = _text_of(data)
        if name == "pyproject.toml" and "tool.healrun" not in text:  # whatever else is wrong with it is not ours
            break
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        try:
            table = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name} is not valid TOML: {error}") from None
        if name == "pyproject.toml" or "tool" in table:
            table = table.get("tool", {}).get("healrun", {}) if isinstance(table.get("tool", {}), dict) else table
        if not isinstance(table, dict):
            raise UsageError(f"tool.healrun in {name} must be a table")
        return name, table
    return "", {}


def _text_of(data: bytes) -> str:
    text = data.decode(encoding_of(data, ["cp1252"]), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ")  # the last as pasted from a page
