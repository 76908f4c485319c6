"""Prints the commands' own output."""

import json
import sys
from collections.abc import Iterable

from ..system.text import printable


def print_lines(lines: Iterable[str]) -> None:
    """The lines may quote a rank, whose text must neither steer the terminal nor trip over its encoding."""
    output = "".join(f"{printable(line)}\n" for line in lines)
    sys.stdout.buffer.write(output.encode(sys.stdout.encoding, "backslashreplace"))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
