"""What the user asked for, checked and in final form."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field

from healrun_policies.decide import Limits

from .template import Template

STDOUT, STDERR = 1, 2  # both the file descriptors, and the bits of --redirects and --tee


class UsageError(Exception):
    """The command cannot be run as given. The message is one line for the user."""


@dataclass(frozen=True)
class LogSettings:
    folder: str | None = None
    redirects: int | Mapping[int, int] = 0
    tee: int | Mapping[int, int] = 0
    shown_ranks: frozenset[int] = frozenset()  # empty: all
    duplicate_filters: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by stream
    specs: str | None = None


@dataclass(frozen=True)
class Settings:
    command: tuple[str, ...]  # what starts one rank, up to and including the script
    args: tuple[str, ...]
    python: str
    ranks: int = 1
    starts_own_ranks: bool = False  # under `healrun exec`, where the command gets no rank's environment
    role: str = "default"
    run_id: str = "none"
    master_addr: str = "localhost"
    master_port: int | None = None
    virtual_local_rank: bool = False
    numa_binding: str | None = None
    stop_signals: tuple[signal.Signals, ...] = ()
    shutdown_timeout: float = 30
    print_events: bool = False
    logs: LogSettings = LogSettings()
    limits: Limits = field(default_factory=Limits)
    resume_arg: Template | None = None
    batch_args: Mapping[str, Template] = field(default_factory=dict)  # for "batch" and "accumulation"
    hang_timeout: float = 60
    memory_limit: int | None = None
