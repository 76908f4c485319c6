"""The environment of a rank, as torchrun would set it, plus what brings in the probe."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from .. import probe
from ..node.requests import Start
from ..probe.runtime.plan import VARIABLE
from ..settings import Settings
from ..system.errors import UsageError

_BOOT = os.path.join(os.path.dirname(os.path.abspath(probe.__file__)), "boot")


def rank_environment(
    settings: Settings, inherited: Mapping[str, str], order: Start, node: str, slot: int
) -> dict[str, str]:
    state = order.state
    group = [assignment.id for assignment in state.assignments].index(node)
    of_role = [
        assignment.ranks * (role == settings.role)
        for assignment, role in zip(state.assignments, order.roles, strict=True)
    ]
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **inherited}
    if settings.ranks > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    env.update(
        RANK=str(state.first_rank(node) + slot),
        LOCAL_RANK=str(slot),
        GROUP_RANK=str(group),
        ROLE_RANK=str(sum(of_role[:group]) + slot),
        WORLD_SIZE=str(state.plan.world_size),
        LOCAL_WORLD_SIZE=str(state.assignments[group].ranks),
        GROUP_WORLD_SIZE=str(len(state.assignments)),
        ROLE_WORLD_SIZE=str(sum(of_role)),
        ROLE_NAME=settings.role,
        MASTER_ADDR=order.master or settings.master_addr,
        MASTER_PORT=str(order.port),
        TORCHELASTIC_RESTART_COUNT=str(state.history.restarts),
        TORCHELASTIC_MAX_RESTARTS=str(settings.limits.max_restarts or 0),
        TORCHELASTIC_RUN_ID=settings.run_id,
        TORCHELASTIC_USE_AGENT_STORE="False",  # rank 0 hosts the store, so each attempt has a fresh one
        TORCHELASTIC_SIGNALS_TO_HANDLE=",".join(number.name for number in settings.stop_signals),
    )
    if settings.virtual_local_rank:
        env.update(LOCAL_RANK="0", CUDA_VISIBLE_DEVICES=_own_gpu(env.get("CUDA_VISIBLE_DEVICES"), slot))
    return env


def for_python(env: Mapping[str, str], python: str) -> dict[str, str]:
    """Where the ranks have a Python of their own, tools that they start by name come from its environment."""
    folder = os.path.dirname(os.path.abspath(python))
    if python == sys.executable or os.sep not in python or not os.path.basename(python).startswith("python"):
        return dict(env)
    kept = {name: value for name, value in env.items() if (name, value) != ("VIRTUAL_ENV", sys.prefix)}
    path = env.get("PATH", os.defpath).split(os.pathsep)
    ours = os.path.dirname(sys.executable) if sys.prefix != sys.base_prefix else None
    return {**kept, "PATH": os.pathsep.join([folder, *(entry for entry in path if entry not in (ours, folder))])}


def with_probe(env: Mapping[str, str], plan: Mapping[str, Any]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (_BOOT, env.get("PYTHONPATH"))))
    return {**env, "PYTHONPATH": path, VARIABLE: json.dumps(plan)}


def _own_gpu(visible: str | None, slot: int) -> str:
    if visible is None:
        return str(slot)
    if slot >= len(visible.split(",")):
        raise UsageError(f"--virtual-local-rank needs a GPU for each rank, but CUDA_VISIBLE_DEVICES={visible}")
    return visible.split(",")[slot].strip()
