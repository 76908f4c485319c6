"""Moves the ranks' store off a port that is taken, also where the script names that port itself."""

from __future__ import annotations

from typing import Any

from . import errors
from .hooks import on_import
from .plan import OVERRIDES, PLAN

_failed: dict[str, Any] = {}


def install() -> None:
    on_import("torch.distributed.rendezvous", _patch_rendezvous)
    errors.witnesses.append(lambda chain: _failed)


def _patch_rendezvous(rendezvous: Any) -> None:
    real = rendezvous.TCPStore

    def open_store(host_name: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if port == OVERRIDES.get("taken_port"):
            port = PLAN["port"]
        try:
            return real(host_name, port, *args, **kwargs)
        except RuntimeError:
            _failed["store_port"] = port
            raise

    rendezvous.TCPStore = open_store
