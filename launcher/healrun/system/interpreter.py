"""Questions for the ranks' Python, which may not be ours. It answers in a child, so torch stays out of here."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from .event_loop import MakeCall, call_directly

SECONDS_TO_ANSWER = 180.0  # importing torch from a cold network disk is slow
# This does not import torch.
_TORCH_VERSION = """
import importlib.util, os
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
version = {}
exec(open(os.path.join(folder, "version.py")).read(), version)
"""


def for_ranks(named: str | None, env: Mapping[str, str]) -> str:
    """--python; else PYTHON_EXEC; else our own, unless that is a tool installer's private one."""
    if named:
        return os.path.abspath(os.path.join(named, "bin", "python")) if os.path.isdir(named) else named
    private = any(os.path.exists(os.path.join(sys.prefix, name)) for name in ("pipx_metadata.json", "uv-receipt.toml"))
    on_path = private and (shutil.which("python") or shutil.which("python3"))
    return env.get("PYTHON_EXEC") or on_path or sys.executable


def ask(
    python: str,
    program: str,
    *args: str,
    env: Mapping[str, str | None] | None = None,
    make_call: MakeCall = call_directly,
) -> Any:
    """Return the value that `program` leaves in `answer`, or None if it fails or is interrupted."""
    return ask_with_errors(python, program, *args, env=env, make_call=make_call, seconds=SECONDS_TO_ANSWER)[0]


def ask_with_errors(
    python: str, program: str, *args: str, env: Mapping[str, str | None] | None, make_call: MakeCall, seconds: float
) -> tuple[Any, str]:
    """Return what `ask` does, and the standard error of a program that has failed."""
    source = f"import json, sys\n{program}\nprint('\\n' + json.dumps(answer))"
    try:
        child = subprocess.Popen(
            [python, "-c", source, *args],
            env={name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        try:
            output, errors = make_call(lambda: child.communicate(timeout=seconds))
        finally:
            child.kill()
        if child.returncode:
            return None, errors.decode(errors="replace")
        return json.loads(output.splitlines()[-1]), ""
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None, ""


def has_module(python: str, name: str) -> bool:
    # Only the top level is looked for: finding a submodule would run its package's code.
    program = "import importlib.util\nanswer = importlib.util.find_spec(sys.argv[1]) is not None"
    return ask(python, program, name.partition(".")[0]) is not False


def local_rank_flag(python: str) -> str:
    """torch 2.0 changed the spelling, and old scripts know only the old one."""
    major = ask(python, _TORCH_VERSION + 'answer = int(version["__version__"].split(".")[0])')
    return "--local_rank" if (major or 2) < 2 else "--local-rank"


def torch_is_for_rocm(python: str) -> bool:
    return bool(ask(python, _TORCH_VERSION + 'answer = version.get("hip")'))


def count_devices(python: str, kind: str) -> int:
    program = """
import torch
name = {"gpu": "cuda", "auto": "accelerator" if hasattr(torch, "accelerator") else "cuda"}.get(sys.argv[1])
devices = getattr(torch, name or sys.argv[1])
answer = devices.device_count() if devices.is_available() else 0
"""
    return int(ask(python, program, kind) or 0)


def cpus_near_gpus(python: str, mode: str, count: int, make_call: MakeCall) -> list[list[int]] | None:
    program = """
from torch.numa import binding
options = binding.NumaOptions(affinity_mode=binding.AffinityMode(sys.argv[1]))
find = binding._get_validated_logical_cpus_to_bind_to
answer = [sorted(find(gpu_index=index, numa_options=options)) for index in range(int(sys.argv[2]))]
"""
    cpus: list[list[int]] | None = ask(python, program, mode, str(count), make_call=make_call)
    return cpus
