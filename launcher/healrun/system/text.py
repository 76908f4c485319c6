"""Makes text and paths fit to print."""

import os
import re

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """What a rank wrote must not steer the terminal when we quote it."""
    return _CONTROL.sub("", text)


def short(path: str) -> str:
    """Relative to here, if it is below here."""
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path
