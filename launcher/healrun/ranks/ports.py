"""Reserves the port on which rank 0 will host the ranks' store."""

import contextlib
import socket


class Port:
    """The port asked for if it is free, else any free one. No other job gets it until it is released."""

    def __init__(self, wanted: int | None) -> None:
        self._held = contextlib.ExitStack()
        try:
            self.number = self._reserve(wanted or 0)
        except OSError:
            self.number = self._reserve(0)

    def release(self) -> None:
        self._held.close()

    def _reserve(self, number: int) -> int:
        with contextlib.ExitStack() as held:
            # Bound but not listening: the kernel hands the port to nobody else, yet the store can listen on it.
            holder = held.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", number))
            number = int(holder.getsockname()[1])
            # Another healrun that names the same port could bind it too. This name it cannot take.
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0healrun-port-{number}")
            self._held = held.pop_all()
        return number
