"""Mail through the leader's store: messages to the leader, and broadcasts from it to every node.

A poll is one call, however many nodes there are, so the store's load grows only with their number.
"""

import collections
import json
import zlib
from datetime import timedelta
from typing import Any

LARGEST_MESSAGE = 64 << 20
_SECONDS_KEPT = 60.0  # a node that is further behind than this has long been given up
# The keys in the store. They are the same in every release, so that a node of another is heard, and told so.
_TO_LEADER = "letter"
_TO_LEADER_COUNT = "letters"
_FROM_LEADER = "bulletin"
_FROM_LEADER_COUNT = "bulletins"


def open_store(host: str, port: int, seconds: float) -> Any:
    """Connect to a store. With port 0, open a new one that this process hosts."""
    from torch.distributed import TCPStore

    return TCPStore(host, port, is_master=not port, timeout=timedelta(seconds=seconds), wait_for_workers=False)


class LeaderMailbox:
    """This is the leader's end of its store, where it reads the followers' messages and leaves its own."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._messages = 0
        self._unwritten: dict[int, float] = {}  # numbers that a node has drawn, and when we learnt of it
        self._broadcasts: collections.deque[tuple[int, float]] = collections.deque()
        self._published = 0

    def messages(self, now: float) -> list[Any]:
        drawn = self._store.add(_TO_LEADER_COUNT, 0)
        self._unwritten.update(dict.fromkeys(range(self._messages + 1, drawn + 1), now))
        self._messages = drawn
        messages = []
        for number, since in list(self._unwritten.items()):
            if written := self._store.check([f"{_TO_LEADER}/{number}"]):
                messages += _unpack(self._store.get(f"{_TO_LEADER}/{number}"))
                self._store.delete_key(f"{_TO_LEADER}/{number}")
            if written or now > since + _SECONDS_KEPT:
                del self._unwritten[number]
        return messages

    def publish(self, broadcast: Any, now: float) -> None:
        self._published += 1
        self._store.set(f"{_FROM_LEADER}/{self._published}", _pack(broadcast))
        self._store.add(_FROM_LEADER_COUNT, 1)
        self._broadcasts.append((self._published, now))
        while self._broadcasts[0][1] < now - _SECONDS_KEPT:
            self._store.delete_key(f"{_FROM_LEADER}/{self._broadcasts.popleft()[0]}")


class FollowerMailbox:
    """This is a follower's end of the leader's store. It remembers how far it has read."""

    def __init__(self) -> None:
        self._read: int | None = None  # outlasts a connection, so that a new one misses nothing

    def broadcasts(self, store: Any) -> list[Any]:
        published = store.add(_FROM_LEADER_COUNT, 0)
        first = published if self._read is None else self._read
        broadcasts = [
            each for n in range(first + 1, published + 1) for each in _unpack(store.get(f"{_FROM_LEADER}/{n}"))
        ]
        self._read = published
        return broadcasts

    def send(self, store: Any, message: Any) -> None:
        store.set(f"{_TO_LEADER}/{store.add(_TO_LEADER_COUNT, 1)}", _pack(message))


def _pack(value: Any) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _unpack(data: bytes) -> list[Any]:
    """The message, or nothing if it is damaged or too large."""
    try:
        return [json.loads(zlib.decompressobj().decompress(data, 2 * LARGEST_MESSAGE))]  # several may go together
    except (zlib.error, ValueError, RecursionError):
        return []
