"""Our code inside each rank. It reports, and carries out its part of the plan.

Standard library only, Python 3.8 and torch 1.9 onward, relative imports only.
Importing it changes nothing; boot/sitecustomize.py calls install().
"""

import importlib
import os

HOOKS = (
    "runtime.ranks",
    "runtime.errors",
    "lifecycle.options",
    "runtime.compiler",
    "training.steps",
    "training.losses",
    "training.tensor_refs",
    "remedies.store",
    "remedies.descriptors",
    "lifecycle.imports",
    "lifecycle.temp_folders",
    "lifecycle.shutdown",
    "checkpoints.fence",  # before any hook of ours that changes a file
    "checkpoints.saves",
    "checkpoints.loads",
    "checkpoints.backups",
    "checkpoints.sidecars",
    "checkpoints.hide_folder",
    "checkpoints.originals",
    "runtime.stacks",
    "training.heartbeat",
    "training.collectives",
    "training.loaders",
    "training.passes",
    "training.ddp",
    "training.ddp_buckets",
    "training.gpu_progress",
    "training.compute_time",
    "checks.replicas",
    "checks.nan",
    "checks.nan_trace",
    "checks.leaps",
    "training.devices",
    "lifecycle.build_locks",
    "lifecycle.direct_sigterm",
    "remedies.shortest_rank",
    "remedies.lone_evaluation",
    "remedies.spawn",
    "remedies.cudnn",
    "remedies.recompute",
    "adapters",
    "lifecycle.sources",
    "lifecycle.experiment",
    "lifecycle.launchers",  # it may announce a rank, so all the others come first
)


def install() -> None:
    from .protocol.process import STANDBY_VARIABLE
    from .runtime.guard import guarded
    from .runtime.plan import PLAN

    if not PLAN.is_ready and STANDBY_VARIABLE not in os.environ:
        return  # a tool that a standby's import has started, which will never get the rest of the plan
    for name in HOOKS:
        guarded(importlib.import_module(f".{name}", __name__).install)()
    if PLAN.at_import["rescue"]:  # last, so that its hooks are the outermost
        guarded(importlib.import_module(".rescue", __name__).install)()
