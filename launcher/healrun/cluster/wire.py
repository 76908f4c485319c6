"""The supervisor's end of its link, and the JSON that passes through it."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from healrun_policies.units import size

from ..settings import Rendezvous
from ..system.errors import UsageError
from ..system.event_loop import EventLoop
from ..system.signals import ignore_signals
from .mailbox import LARGEST_MESSAGE

Value = TypeVar("Value")
Hear = Callable[[dict[str, Any]], None]


def write(value: Any) -> str:
    # Not msgspec's own encoder, which refuses the lone surrogates that stand for a path's undecodable bytes.
    return json.dumps(msgspec.to_builtins(value, str_keys=True, enc_hook=str))


def read(value: Any, kind: type[Value]) -> Value:
    return msgspec.convert(value, kind, str_keys=True)


def read_question(method: Callable[..., Any], value: Any) -> Any:
    return read(value, next(iter(_hints(getattr(method, "__func__", method)).values())))


def read_answer(method: Callable[..., Any], value: Any) -> Any:
    return read(value, _hints(getattr(method, "__func__", method))["return"])


@functools.cache
def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(function)


class Wire:
    def __init__(self, loop: EventLoop, channel: socket.socket, on_message: Hear) -> None:
        self._loop, self._channel, self._on_message = loop, channel, on_message
        self._unread = bytearray()
        loop.watch(channel, self._receive)

    def command(self, **command: Any) -> None:
        line = write(command).encode() + b"\n"
        if len(line) > LARGEST_MESSAGE:
            raise UsageError(f"a message for the other nodes is larger than {size(LARGEST_MESSAGE)}")
        with contextlib.suppress(OSError):
            self._channel.sendall(line, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Waits until the link has sent what it holds."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
            self._channel.settimeout(5)
            while self._channel.recv(1 << 20):
                pass

    def _receive(self) -> None:
        try:
            data = self._channel.recv(1 << 20)
        except OSError:
            data = b""
        if not data:
            self._loop.unwatch(self._channel)
            self._on_message({"kind": "broken", "text": "the process that holds its link has died"})
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for event in map(json.loads, lines):
                if event["kind"] == "ping":
                    self.command()
                self._loop.guard(functools.partial(self._on_message, event))


def open_link(loop: EventLoop, rendezvous: Rendezvous, node: str, on_message: Hear) -> Wire:
    ours, theirs = socket.socketpair()
    # Not `-m`, which would let a file in the user's folder stand in for a module.
    boot = "import runpy, sys; del sys.path[0]; runpy.run_module('healrun.cluster.link', run_name='__main__')"
    with theirs:
        subprocess.Popen(
            [sys.executable, "-c", boot, str(theirs.fileno()), node],
            env={**os.environ, "_HEALRUN_RENDEZVOUS": write(rendezvous), "PYTHONSAFEPATH": ""},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # torch prints a stack for every connection that fails
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            preexec_fn=ignore_signals,
        )
    return Wire(loop, ours, on_message)
