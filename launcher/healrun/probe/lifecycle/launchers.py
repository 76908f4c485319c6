"""Lets other launchers inside the job start ranks, but leaves the restarts to healrun."""

from __future__ import annotations

import os
from typing import Any

from ..protocol.messages import ChildExit, IsLauncher
from ..runtime import channel, ranks
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch

_AGENT = "_HEALRUN_AGENT"  # the pid of the torchrun whose children are ranks


def install() -> None:
    on_import("torch.distributed.launcher.api", lambda module: patch(module, "launch_agent", _launch_agent))
    on_import("accelerate.commands.launch", lambda module: patch(module, "launch_command", _accelerate_launch))
    on_import("subprocess", lambda module: patch(module.Popen, "_handle_exitstatus", _exited))
    if os.environ.get(_AGENT) == str(os.getppid()) and "RANK" in os.environ:
        ranks.announce(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def _launch_agent(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    _take_over_restarts(args[0] if args else kwargs.get("config"))
    return real(*args, **kwargs)


def _accelerate_launch(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    channel.send(IsLauncher())  # its options, --gradient_accumulation_steps among them, are not the script's
    return real(*args, **kwargs)


@guarded
def _take_over_restarts(config: Any) -> None:
    config.max_restarts = 0  # its restarts would multiply ours, and come with no checked checkpoint
    os.environ[_AGENT] = str(os.getpid())
    channel.send(IsLauncher())


def _exited(real: Any, child: Any, /, *args: Any, send: Any = channel.send, **kwargs: Any) -> None:
    real(child, *args, **kwargs)
    if child.returncode:
        send(ChildExit(pid=child.pid, code=child.returncode))
