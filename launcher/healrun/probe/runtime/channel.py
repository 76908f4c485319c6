"""The line to the supervisor: one message a packet, on a socket of each process's own.

Packets arrive whole, so threads and signal handlers can send without a lock.
"""

from __future__ import annotations

import array
import contextlib
import os
import select
import socket
import struct
from typing import Any

from ..protocol.facts import KEPT, ScriptFact
from ..protocol.messages import LARGEST_MESSAGE, Fact, Hello, Message, encode
from .plan import PLAN


class _State:
    """This holds the connection, and what has been said on it."""

    def __init__(self) -> None:
        self.line: socket.socket | None = None
        self.held_back: list[bytes] = []  # by a standby, which has no attempt to report to yet
        self.facts: dict[str, Any] = {}


_state = _State()


def send(message: Message, attach: int | None = None) -> None:
    """Tell the supervisor, if it is there. `attach` is a file descriptor to hand over."""
    if not PLAN.is_ready:
        _state.held_back.append(encode(message))
        return
    files = [] if attach is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [attach]))]
    with contextlib.suppress(OSError):
        _connect().sendmsg([encode(message)], files, socket.MSG_NOSIGNAL)


def send_held_back() -> None:
    with contextlib.suppress(OSError):
        while _state.held_back:
            _connect().send(_state.held_back.pop(0), socket.MSG_NOSIGNAL)


def fact(name: ScriptFact, value: Any) -> None:
    """Report something about the script, unless it has been reported already."""
    _send_fact(name, value)


def reported(name: ScriptFact) -> Any:
    return _state.facts.get(name)


def keep(name: str, value: str | None) -> None:
    """Have the supervisor keep a value for this process's successor, which asks `kept` for it."""
    _send_fact(KEPT + name, value)


def kept(name: str) -> str | None:
    return PLAN.late["kept_facts"].get(KEPT + name)


def kept_under(start: str) -> dict[str, str]:
    """Return the kept values whose names begin so, by the rest of their names."""
    start = KEPT + start
    facts = PLAN.late["kept_facts"] if PLAN.is_ready else {}
    return {name[len(start) :]: value for name, value in facts.items() if name.startswith(start)}


def await_reply(seconds: float) -> None:
    with contextlib.suppress(OSError):
        poller = select.poll()
        poller.register(_connect(), select.POLLIN)
        if poller.poll(seconds * 1000):
            _connect().recv(LARGEST_MESSAGE)


def _send_fact(name: str, value: Any) -> None:
    if _state.facts.get(name) != value:
        _state.facts[name] = value
        send(Fact(name, value))


def _connect() -> socket.socket:
    if _state.line is None:
        line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        line.setblocking(True)  # whatever default timeout the script has set
        try:
            line.connect("\0" + PLAN.late["channel"])
            # Once its attempt is over, the name is free for anyone to take.
            if struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.geteuid():
                raise PermissionError
            line.send(encode(Hello(PLAN.at_import["slot"], os.getppid())), socket.MSG_NOSIGNAL)
        except OSError:
            line.close()
            raise
        _state.line = line
    return _state.line


def _hang_up() -> None:
    if _state.line is not None:
        with contextlib.suppress(OSError):
            _state.line.close()
    _state.line = None


os.register_at_fork(after_in_child=_hang_up)
