"""The cures for too many open files."""

from __future__ import annotations

from ..runtime.hooks import on_import
from ..runtime.plan import OVERRIDES


def install() -> None:
    if OVERRIDES.get("raise_file_limit"):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if OVERRIDES.get("file_system_sharing"):
        on_import("torch.multiprocessing", lambda module: module.set_sharing_strategy("file_system"))
