"""Makes text and paths fit to print."""

import math
import os
import re
from collections.abc import Sequence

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


def encoding_of(data: bytes, others: Sequence[str] = ()) -> str:
    """Return the encoding of a file that begins so: one of Unicode's, or one of these others."""
    from charset_normalizer import from_bytes  # not before a file is read, since it would slow every start

    # With no threshold, since colour codes and progress bars look like a wrong encoding to it.
    found = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32", *others], threshold=math.inf).best()
    return found.encoding if found and found.encoding != "utf_8" else "utf_8_sig"
