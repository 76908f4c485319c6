"""Carries out the cures for too many open files."""

from __future__ import annotations

from ..runtime.hooks import on_import
from ..runtime.plan import PLAN


def install() -> None:
    if PLAN.at_import["raise_file_limit"]:
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if PLAN.at_import["file_system_sharing"]:
        on_import("torch.multiprocessing", lambda module: module.set_sharing_strategy("file_system"))
