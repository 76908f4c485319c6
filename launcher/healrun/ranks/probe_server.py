"""The supervisor's end of the probes' channel, and what is known of each process that has called."""

import contextlib
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from healrun_policies import Error, Option, Script
from healrun_policies.model.facts import ScriptFacts
from healrun_policies.units import size

from ..probe.runtime import counters
from ..probe.runtime.channel import LARGEST_MESSAGE
from ..system.event_loop import EventLoop
from ..system.processes import dying_code
from .messages import Message, parse

_MOST_GONE_HELPERS = 64  # a job may start and end helper processes without limit
_MOST_OPTIONS = 5000
_LONGEST_QUEUE = 4096


@dataclass(eq=False)
class ProbedProcess:
    """A process with a probe in it."""

    pid: int
    line: socket.socket
    first_rank: int = 0  # of its node
    slot: int = 0  # the child of ours that it is, or descends from
    parent: int = 0
    rank: int | None = None  # None until it joins a process group or trains
    world_size: int | None = None
    steps_before: int = 0  # made by processes that trained and ended before it, as in a script with stages
    code: int | None = None  # as its parent reported it
    gone_at: float | None = None
    error: Error | None = None
    error_at: float = 0.0
    backwards_at_error: int = 0
    counters_file: int | None = None
    uncaught: bool = False  # whether its error reached the top of the script
    is_launcher: bool = False  # such as a torchrun inside the job
    is_worker: bool = False  # of a DataLoader
    stack_file: int | None = None
    heart: int | None = None  # the kernel's id of the heartbeat's thread
    main_thread: int | None = None  # Python's id of the thread that trains
    description: Message | None = None  # its answer to the last request
    options: list[Option] = field(default_factory=list)

    def count(self, name: str) -> int:
        raw = b"" if self.counters_file is None else os.pread(self.counters_file, 8, 8 * counters.FIELDS.index(name))
        return int(struct.unpack("q", raw)[0]) if len(raw) == 8 else 0

    @property
    def best_rank(self) -> int:
        return self.first_rank + self.slot if self.rank is None else self.rank

    @property
    def steps(self) -> int:
        return self.steps_before + (self.count("steps") or self.count("backwards"))

    def set(self, name: str, value: int) -> None:
        if self.counters_file is not None:
            os.pwrite(self.counters_file, struct.pack("q", value), 8 * counters.FIELDS.index(name))

    @property
    def activity(self) -> bytes:
        return b"" if self.counters_file is None else os.pread(self.counters_file, 8 * (counters.COMPLETED + 1), 0)

    def dumped(self) -> str:
        """What its faulthandler has written."""
        if self.stack_file is None:
            return ""
        return os.pread(self.stack_file, os.fstat(self.stack_file).st_size, 0).decode("ascii", "replace")

    def close_files(self) -> None:
        for descriptor in self.counters_file, self.stack_file:
            if descriptor is not None:
                os.close(descriptor)
        self.counters_file = self.stack_file = None

    @property
    def fatal_error(self) -> Error | None:
        """Its error, unless it caught that and trained on."""
        return self.error if self.count("backwards") == self.backwards_at_error else None

    def reply(self) -> None:
        with contextlib.suppress(OSError):
            self.line.send(b"{}", socket.MSG_NOSIGNAL)


class ProbeServer:
    """One attempt's channel. Its socket has no file, and takes calls only from our own user."""

    def __init__(
        self,
        loop: EventLoop,
        on_message: Callable[[ProbedProcess, Message], None],
        warn: Callable[[str], None],
        first_rank: int = 0,
    ) -> None:
        self.first_rank = first_rank
        self.address = f"healrun-{secrets.token_hex(12)}"
        self.peers: list[ProbedProcess] = []
        self.facts = ScriptFacts()
        self._loop, self._on_message, self._warn = loop, on_message, warn
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind(f"\0{self.address}")
        self._server.listen(_LONGEST_QUEUE)
        self._server.setblocking(False)
        loop.watch(self._server, self._accept)

    @property
    def ranks(self) -> list[ProbedProcess]:
        return [peer for peer in self.peers if peer.rank is not None]

    @property
    def living_ranks(self) -> list[ProbedProcess]:
        return [peer for peer in self.ranks if peer.gone_at is None]

    @property
    def steps(self) -> int:
        return max((peer.steps for peer in self.ranks), default=0)

    def script(self) -> Script:
        """Options count only from ranks and their parents, not from tools that the script runs."""
        pids = {pid for peer in self.ranks for pid in (peer.pid, peer.parent)}
        owners = [peer for peer in self.peers if peer.pid in pids or peer.parent == os.getpid()]
        owners = [peer for peer in owners if not peer.is_launcher]
        return Script(facts=self.facts) | Script(tuple(option for peer in reversed(owners) for option in peer.options))

    def drain(self) -> None:
        """Take in everything that has been sent so far."""
        self._accept()
        for peer in list(self.peers):
            self._receive(peer)

    def close(self) -> None:
        self._loop.unwatch(self._server)
        self._server.close()
        for peer in list(self.peers):
            self._hang_up(peer)
            peer.close_files()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for _ in range(_LONGEST_QUEUE):  # so that a flood of calls cannot keep us here
                line, _ = self._server.accept()
                pid, user, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user != os.geteuid():
                    line.close()
                    continue
                line.setblocking(False)
                peer = ProbedProcess(pid, line, self.first_rank)
                self.peers.append(peer)
                self._loop.watch(line, partial(self._receive, peer))

    def _receive(self, peer: ProbedProcess) -> None:
        for _ in range(1000):  # more than the socket holds, yet a flood cannot keep us here
            if peer.gone_at is not None:
                return
            try:
                packet, files, _, _ = socket.recv_fds(peer.line, LARGEST_MESSAGE, 1)
            except BlockingIOError:
                return
            except ConnectionResetError:  # it died with a reply unread; its own messages still follow
                continue
            if not packet:
                self._hang_up(peer)
                return
            if message := parse(packet):
                self._loop.guard(partial(self._take, peer, message, files))
            else:
                self._warn(f"a probe's message was ignored: it is malformed, or larger than {size(LARGEST_MESSAGE)}")
            for unwanted in files:
                os.close(unwanted)

    def _take(self, peer: ProbedProcess, message: Message, files: list[int]) -> None:
        match message["kind"]:
            case "hello":
                peer.slot, peer.parent = message["slot"], message["parent"]
            case "rank":
                if peer.rank is None:
                    peer.steps_before = max((other.steps for other in self.ranks if other.gone_at), default=0)
                peer.rank, peer.world_size = message["rank"], message["world_size"] or peer.world_size
            case "board" if files and peer.counters_file is None:
                peer.counters_file = files.pop()
            case "stack_file" if files and peer.stack_file is None:
                peer.stack_file = files.pop()
            case "heart":
                peer.heart, peer.main_thread = message["thread"], message["main"]
            case "launcher":
                peer.is_launcher = True
            case "worker":
                peer.is_worker = True
            case "description" if message["asked"] == peer.count("asked"):
                peer.description = message
            case "error" if not (message.get("bare") and peer.fatal_error):  # such an exit only passes an error on
                chain = tuple(message["chain"]) or ("",)
                peer.error = Error(chain, message.get("traceback", ""), message["place"], message["facts"])
                peer.error_at, peer.backwards_at_error = message["at"], peer.count("backwards")
                peer.uncaught = bool(message.get("uncaught"))
            case "child_exit":
                self._accept()
                for child in self.peers:
                    if child.pid == message["pid"]:
                        child.code = message["code"]
            case "options" if len(peer.options) < _MOST_OPTIONS:
                peer.options += [Option(**{**o, "choices": tuple(o.get("choices", ()))}) for o in message["options"]]
            case "fact":
                self.facts[message["name"]] = message["value"]
        self._on_message(peer, message)

    def _hang_up(self, peer: ProbedProcess) -> None:
        if peer.gone_at is not None:
            return
        peer.gone_at = time.monotonic()
        self._loop.unwatch(peer.line)
        peer.line.close()
        if peer.rank is None:
            peer.close_files()
        if peer.rank is not None or peer.is_worker:
            peer.code = peer.code or dying_code(peer.pid)
        helpers = [other for other in self.peers if other.gone_at is not None and other.rank is None]
        if len(helpers) > _MOST_GONE_HELPERS:
            self.peers.remove(helpers[0])
