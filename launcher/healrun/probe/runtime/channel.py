"""The line to the supervisor: one JSON object a packet, on a socket of each process's own.

Packets arrive whole, so threads and signal handlers can send without a lock.
"""

from __future__ import annotations

import array
import contextlib
import json
import os
import select
import socket
import struct
import time
from typing import Any

from .plan import PLAN

LARGEST_MESSAGE = 128 * 1024

_line: socket.socket | None = None
_held_back: list[bytes] | None = None
facts: dict[str, Any] = {}


def send(kind: str, /, attach: int | None = None, **fields: Any) -> None:
    """Tell the supervisor, if it is there. `attach` is a file descriptor to hand over."""
    packet = json.dumps({"kind": kind, "at": time.monotonic(), **fields}, default=str).encode()
    if _held_back is not None:
        _held_back.append(packet)
        return
    files = [] if attach is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [attach]))]
    with contextlib.suppress(OSError):
        _connect().sendmsg([packet], files, socket.MSG_NOSIGNAL)


def hold_back() -> None:
    """A standby has no attempt to report to yet."""
    global _held_back
    _held_back = []


def let_go() -> None:
    global _held_back
    packets, _held_back = _held_back or [], None
    with contextlib.suppress(OSError):
        for packet in packets:
            _connect().send(packet, socket.MSG_NOSIGNAL)


def fact(name: str, value: Any) -> None:
    """Report something about the script, unless it has been reported already."""
    if facts.get(name) != value:
        facts[name] = value
        send("fact", name=name, value=value)


def await_reply(seconds: float) -> None:
    with contextlib.suppress(OSError):
        poller = select.poll()
        poller.register(_connect(), select.POLLIN)
        if poller.poll(seconds * 1000):
            _connect().recv(LARGEST_MESSAGE)


def _connect() -> socket.socket:
    global _line
    if _line is None:
        line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        line.setblocking(True)  # whatever default timeout the script has set
        try:
            line.connect("\0" + PLAN.get("channel", ""))
            # Once its attempt is over, the name is free for anyone to take.
            if struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.geteuid():
                raise PermissionError
            hello = {"kind": "hello", "slot": PLAN.get("slot"), "parent": os.getppid()}
            line.send(json.dumps(hello).encode(), socket.MSG_NOSIGNAL)
        except OSError:
            line.close()
            raise
        _line = line
    return _line


def _hang_up() -> None:
    global _line
    if _line is not None:
        with contextlib.suppress(OSError):
            _line.close()
    _line = None


os.register_at_fork(after_in_child=_hang_up)
