"""This host's list of GPUs that were found bad, so that the next job avoids them.

One file for each GPU, replaced whole. So concurrent jobs need no lock, and cannot lose each other's entries.
"""

import contextlib
import json
import os
import re
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from ..system.files import read_small, write_atomically

FORMAT = 1
DURATION = 24 * 3600


@dataclass(frozen=True)
class Entry:
    """This says why a GPU was put in quarantine, by which job, and when."""

    uuid: str
    reason: str
    job: str
    since: float
    until: float


class Quarantine:
    """The quarantine is the list on this host's disk of the GPUs that later jobs are to avoid."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._folder = Path(state, "healrun", "quarantine", _file_name(socket.gethostname()))
        self._warn = warn

    def entries(self, now: float) -> dict[str, Entry]:
        found = {}
        paths = []
        with contextlib.suppress(OSError):
            paths = sorted(self._folder.glob("*.json"))
        for path in paths:
            try:
                fields = json.loads(read_small(path))  # which also takes a BOM, and UTF-16
                texts = (str(fields[name]) for name in ("uuid", "reason", "job"))
                entry = Entry(*texts, float(fields["since"]), float(fields["until"]))  # type: ignore[call-arg,arg-type]
            except FileNotFoundError:
                continue  # released this very moment
            except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                self._warn(f"the quarantine file {path} cannot be read, and is ignored: {error!r}")
                continue
            if entry.until > now:
                found[entry.uuid] = entry
        return found

    def add(self, uuid: str, reason: str, job: str, now: float) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            entry = Entry(uuid, reason, job, now, now + DURATION)
            write_atomically(self._path(uuid), json.dumps({"format": FORMAT, **asdict(entry)}))
        except OSError as error:
            self._warn(f"the next job will not know to avoid {uuid}: cannot write to {self._folder}: {error.strerror}")

    def release(self, uuid: str) -> None:
        self._path(uuid).unlink(missing_ok=True)

    def _path(self, uuid: str) -> Path:
        return self._folder / f"{_file_name(uuid)}.json"


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)
