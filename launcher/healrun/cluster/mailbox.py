"""Mail through the leader's store: letters to the leader, and bulletins from it to every node.

A poll is one call, however many nodes there are, so the store's load grows only with their number.
"""

import collections
import json
import zlib
from datetime import timedelta
from typing import Any

LARGEST_MESSAGE = 64 << 20
_SECONDS_KEPT = 60.0  # a node that is further behind than this has long been given up


def open_store(host: str, port: int, seconds: float) -> Any:
    """With port 0, a new store that this process hosts."""
    from torch.distributed import TCPStore

    return TCPStore(host, port, is_master=not port, timeout=timedelta(seconds=seconds), wait_for_workers=False)


class LeaderMailbox:
    def __init__(self, store: Any) -> None:
        self._store = store
        self._letters = 0
        self._unwritten: dict[int, float] = {}  # numbers that a node has drawn, and when we learnt of it
        self._bulletins: collections.deque[tuple[int, float]] = collections.deque()
        self._published = 0

    def letters(self, now: float) -> list[Any]:
        drawn = self._store.add("letters", 0)
        self._unwritten.update(dict.fromkeys(range(self._letters + 1, drawn + 1), now))
        self._letters = drawn
        letters = []
        for number, since in list(self._unwritten.items()):
            if written := self._store.check([f"letter/{number}"]):
                letters += _unpack(self._store.get(f"letter/{number}"))
                self._store.delete_key(f"letter/{number}")
            if written or now > since + _SECONDS_KEPT:
                del self._unwritten[number]
        return letters

    def publish(self, bulletin: Any, now: float) -> None:
        self._published += 1
        self._store.set(f"bulletin/{self._published}", _pack(bulletin))
        self._store.add("bulletins", 1)
        self._bulletins.append((self._published, now))
        while self._bulletins[0][1] < now - _SECONDS_KEPT:
            self._store.delete_key(f"bulletin/{self._bulletins.popleft()[0]}")


class FollowerMailbox:
    def __init__(self) -> None:
        self._read: int | None = None  # outlasts a connection, so that a new one misses nothing

    def bulletins(self, store: Any) -> list[Any]:
        published = store.add("bulletins", 0)
        first = published if self._read is None else self._read
        bulletins = [each for n in range(first + 1, published + 1) for each in _unpack(store.get(f"bulletin/{n}"))]
        self._read = published
        return bulletins

    def send(self, store: Any, letter: Any) -> None:
        store.set(f"letter/{store.add('letters', 1)}", _pack(letter))


def _pack(value: Any) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _unpack(data: bytes) -> list[Any]:
    """The message, or nothing if it is damaged or too large."""
    try:
        return [json.loads(zlib.decompressobj().decompress(data, 2 * LARGEST_MESSAGE))]  # several may go together
    except (zlib.error, ValueError, RecursionError):
        return []
