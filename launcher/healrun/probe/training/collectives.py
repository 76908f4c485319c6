"""Reads how far each process group has got, and gives it the plan's timeout."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from datetime import timedelta
from typing import Any

from ..runtime import channel
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch, with_arguments
from ..runtime.plan import PLAN

# The flight recorders, and whether listing their entries is safe. NCCL's queries CUDA, which can hang.
_RECORDERS = {"nccl": ("_dump_nccl_trace_json", False), "gloo": ("_dump_fr_trace_json", True)}
_MOST_PENDING = 20
_BATCH = "nccl:coalesced"  # the entry of a whole batch_isend_irecv
_SECONDS_TO_FIRST_USE = 2.0  # of a group that is made during the training


class _State:
    """This holds what is known of groups that the flight recorder has yet to list."""

    def __init__(self) -> None:
        self.made_at = -math.inf  # the latest one; infinite while it is being made
        self.had_an_unused_one = False


_state = _State()


def install() -> None:
    on_import("torch.distributed.distributed_c10d", _patch_c10d)
    on_import("torch.version", _set_defaults_of_old_torch)


def _patch_c10d(c10d: Any) -> None:
    patch(c10d, "init_process_group", _join)
    patch(c10d, "_new_process_group_helper", _new_group)


def _set_defaults_of_old_torch(version: Any) -> None:
    release = tuple(map(int, version.__version__.split(".")[:2]))
    # Its own torchrun sets this variable under its old name. Without it, an NCCL collective never times out.
    if release < (2, 2) and "TORCH_NCCL_ASYNC_ERROR_HANDLING" in os.environ:
        os.environ.setdefault("NCCL_ASYNC_ERROR_HANDLING", "1")
    # These releases have a flight recorder that we can read, but may leave it off.
    if (2, 5) <= release < (2, 11) and "TORCH_FR_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")


def may_list_a_new_group(has_trained: bool) -> bool:
    """Tell whether the recorder may be adding a group, as it does when that is made and at its first collective.

    torch reads those lists with no lock, so `status` could then crash the process.
    """
    if has_trained and time.monotonic() > _state.made_at + _SECONDS_TO_FIRST_USE:
        return False
    had_one = _state.had_an_unused_one
    _state.had_an_unused_one = any(not number for number, _ in _sequence_numbers().values())
    return had_one or _state.had_an_unused_one or _state.made_at == math.inf


def status() -> dict[str, list[Any]]:
    """Return the last collective enqueued and the last completed, by group. Old torch does not know the second."""
    groups: dict[str, list[Any]] = {}
    for backend, (reader, _) in _RECORDERS.items():
        for number, group in _read(reader, entries=False).get("pg_status", {}).items():
            counts = group["last_enqueued_collective"], group["last_completed_collective"]
            if backend != "nccl" or int(counts[0]) >= 0:  # under TORCH_NCCL_BLOCKING_WAIT it counts nothing
                groups[f"{backend}:{number}"] = [max(0, int(count)) for count in counts]
    return groups or _sequence_numbers()


def pending(groups: dict[str, list[Any]], certain_hang: bool) -> list[dict[str, Any]]:
    """List the collectives that have not finished, oldest first, as far as that is safe. This corrects `groups`."""
    found = []
    for backend, (reader, safe) in _RECORDERS.items():
        own = [counts for name, counts in groups.items() if name.startswith(f"{backend}:")]
        if own and (safe or certain_hang):
            # gloo leaves finished entries in the state "scheduled".
            entries = _read(reader, entries=True).get("entries", ())
            unfinished = [e for e in entries if not e.get("retired") and e.get("state") != "completed"]
            if any(entry["profiling_name"] == _BATCH for entry in entries):  # its parts are never marked finished
                unfinished = [e for e in unfinished if not e.get("is_p2p") or e["profiling_name"] == _BATCH]
            found += unfinished
            for counts in () if unfinished else own:
                counts[1] = counts[0]  # the last to complete need not be the last that was enqueued
    return [_describe(entry) for entry in found[:_MOST_PENDING]]


@guarded
def has_failed() -> bool:
    """Tell whether NCCL's watchdog has given up on a collective. Before torch 2.7 that cannot be asked.

    The watchdog aborts the collective before it ends the process. Meanwhile the script goes on, with wrong values.
    """
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    for group in list(getattr(c10d, "_pg_names", ())):
        try:
            if group._get_backend(sys.modules["torch"].device("cuda")).get_error().name != "SUCCESS":
                return True
        except (AttributeError, RuntimeError):  # another backend
            continue
    return False


def _describe(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        "group": str(entry["process_group"][0]),
        "number": None if entry.get("is_p2p") else entry.get("collective_seq_id"),
        "operation": entry["profiling_name"].partition(":")[2],
        "sizes": str(entry.get("input_sizes"))[:100],
        "started": entry.get("state") == "started" if _is_timed(entry) else None,
    }


def _is_timed(entry: dict[str, Any]) -> bool:
    """Without an event at its start, a collective stays "scheduled" until it has completed."""
    return entry["profiling_name"].startswith("nccl:") and os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"


def _read(reader: str, entries: bool) -> Any:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), reader, None)
    return json.loads(dump(entries, False)) if dump else {}


def _sequence_numbers() -> dict[str, list[Any]]:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    groups: dict[str, list[Any]] = {}
    for group, name in list(getattr(c10d, "_pg_names", {}).items()):
        try:
            groups[str(name)] = [group._get_sequence_number_for_group(), None]
        except (AttributeError, RuntimeError):  # a backend that keeps no count
            continue
    return groups


def _join(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _with_store_timeout(real, args, kwargs) or (args, kwargs)
    return real(*args, **kwargs)


@guarded
def _with_store_timeout(real: Any, args: Any, kwargs: Any) -> Any:
    """The store gets this call's timeout. Ranks wait in it for rank 0, to meet and for NCCL's first collective."""
    import inspect

    try:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
    except TypeError:  # the script's own mistake
        return None
    uses_nccl = "nccl" in str(given.get("backend")).lower()
    channel.fact("uses_nccl", uses_nccl or channel.reported("uses_nccl"))
    has_short_default = uses_nccl and hasattr(sys.modules["torch.distributed.constants"], "default_pg_nccl_timeout")
    own = given.get("timeout") or timedelta(minutes=10 if has_short_default else 30)
    if not isinstance(own, timedelta):
        return None
    timeout = _at_least_planned(own)
    return with_arguments(real, args, kwargs, timeout=timeout) if timeout > own else None


def _at_least_planned(given: timedelta) -> timedelta:
    timeout = max(given, timedelta(seconds=PLAN.late["collective_timeout"] or 0))
    shortest = channel.reported("collective_timeout") or float("inf")
    channel.fact("collective_timeout", min(shortest, timeout.total_seconds()))
    return timeout


def _new_group(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _with_timeout(real, args, kwargs) or (args, kwargs)
    _state.made_at = math.inf
    try:
        return real(*args, **kwargs)
    finally:
        _state.made_at = time.monotonic()
        _state.had_an_unused_one = True


@guarded
def _with_timeout(real: Any, args: Any, kwargs: Any) -> Any:
    given = kwargs.get("timeout")
    return None if given is None else with_arguments(real, args, kwargs, timeout=_at_least_planned(given))
