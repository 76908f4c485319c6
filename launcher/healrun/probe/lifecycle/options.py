"""Reports the options of the script's argparse parser, and gives some of them the plan's values.

Values go in after parsing, not on the command line. There they would be swallowed by a trailing
REMAINDER, land on the wrong side of a subcommand, or be dropped by a shell wrapper.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ..protocol.messages import Options, ScriptOption
from ..runtime import channel
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from ..runtime.plan import PLAN

_OPTIONS_A_MESSAGE = 50
_OFF = ("false", "0", "no", "off")  # any other text turns a switch on, the empty one too
_reported: set[tuple[str, ...]] = set()


def install() -> None:
    on_import("argparse", _patch_argparse)


def _patch_argparse(argparse: Any) -> None:
    patch(argparse.ArgumentParser, "parse_known_args", _parse_known_args)


def _parse_known_args(real: Any, parser: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = real(parser, *args, **kwargs)
    _apply(parser, result[0])
    _report(parser, result[0], lenient=sys._getframe(2).f_code.co_name not in ("parse_args", "__call__"))
    return result


def _program() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv else ""


@guarded
def _apply(parser: Any, namespace: Any) -> None:
    # By program, so that a tool which the script runs keeps its own --resume.
    values = dict(PLAN.late["options"].get(_program(), {}))
    for action in parser._actions:
        if action.dest not in values or not action.option_strings:
            continue
        text = values.pop(action.dest)
        if action.nargs == 0:
            setattr(namespace, action.dest, text.strip().lower() not in _OFF)
        else:
            setattr(namespace, action.dest, parser._get_value(action, text))


@guarded
def _report(parser: Any, namespace: Any, lenient: bool) -> None:
    dests = tuple(action.dest for action in parser._actions)
    if dests in _reported:
        return
    _reported.add(dests)
    options = [_describe(action, getattr(namespace, action.dest, None)) for action in parser._actions]
    if lenient:  # it takes words that it does not know, as a trailing list would
        options.append(ScriptOption("", "", "list", None, (), "", _program()))
    for start in range(0, len(options), _OPTIONS_A_MESSAGE):
        channel.send(Options(options=options[start : start + _OPTIONS_A_MESSAGE]))


def _describe(action: Any, value: Any) -> ScriptOption:
    positive = [flag for flag in action.option_strings if not flag.startswith(("--no-", "--no_"))]
    plain = value is None or isinstance(value, (bool, int, float))
    return ScriptOption(
        flag=max(positive or action.option_strings, key=len, default=""),
        dest=action.dest,
        kind=_kind(action, value),
        value=value if plain else str(value)[:200],
        choices=tuple(str(choice)[:50] for choice, _ in zip(action.choices or (), range(20))),
        help=str(action.help or "")[:150],
        program=_program(),
    )


def _kind(action: Any, value: Any) -> str:
    if action.nargs == 0:
        turns_on = action.const is True or type(action).__name__ == "BooleanOptionalAction"
        return "switch" if turns_on else "other"
    if action.nargs not in (None, "?") or isinstance(value, list):
        return "list"
    if isinstance(value, bool) or "bool" in getattr(action.type, "__name__", ""):
        return "bool"
    for number in (int, float):
        if action.type is number or isinstance(value, number):
            return number.__name__
    return "text"
