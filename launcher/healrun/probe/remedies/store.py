"""Moves the ranks' store off a port that is taken, also where the script names that port itself."""

from __future__ import annotations

import socket
import time
from typing import Any

from ..protocol.facts import ErrorFacts
from ..runtime import events
from ..runtime.guard import guarded
from ..runtime.hooks import on_import
from ..runtime.plan import PLAN

_SECONDS_TO_BE_EAGER = 2.0

_failed = ErrorFacts()


def install() -> None:
    on_import("torch.distributed.rendezvous", _patch_rendezvous)
    events.error_details.subscribe(lambda chain, facts: facts.update(_failed))


def _patch_rendezvous(rendezvous: Any) -> None:
    real = rendezvous.TCPStore

    def open_store(host_name: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if port == PLAN.late["taken_port"]:
            port = PLAN.late["port"]
        _wait_for_server(host_name, port, args[1] if len(args) > 1 else kwargs.get("is_master"))
        try:
            return real(host_name, port, *args, **kwargs)
        except RuntimeError:
            _failed["store_port"] = port
            raise

    rendezvous.TCPStore = open_store


@guarded
def _wait_for_server(host: str, port: int, is_server: Any) -> None:
    """A client that comes too soon sleeps for half a second in torch, which is longer than a whole warm restart."""
    deadline = time.monotonic() + _SECONDS_TO_BE_EAGER
    while not is_server and PLAN.late["is_restart"] and time.monotonic() < deadline:
        try:
            return socket.create_connection((host, port), _SECONDS_TO_BE_EAGER).close()
        except ConnectionRefusedError:
            time.sleep(0.005)
        except (OSError, ValueError):
            return
