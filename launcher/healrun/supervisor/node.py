"""What a job holds on this node from its first attempt to its last."""

import os
import secrets
import time
from pathlib import Path

from ..checkpoints.checkpoints import Checkpoints
from ..gpus.gpus import Gpus
from ..record.journal import Journal
from ..settings import Settings
from ..watch.limits import KernelLimits
from . import interpreter
from .console import Console
from .events import Loop
from .experiment import Experiment
from .logs import Logs
from .processes import Processes
from .signals import Signals


class Node:
    def __init__(self, settings: Settings) -> None:
        _occupy_standard_streams()
        self.settings = settings
        self.job = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.token = secrets.token_hex(12)  # marks the job's processes
        self.logs = Logs(settings.logs, settings.run_id)
        self.console = Console()
        self._said: set[str] = set()
        self.journal = Journal(Path.cwd(), self.job, self.console.say, echo=settings.print_events)
        self.cpus = self._bind_to_numa_nodes()
        self.kernel_limits = KernelLimits()
        self.experiment = Experiment((*settings.command, *settings.args), self.warn)
        self.gpus = Gpus(settings.python, self.job, self.warn)
        self.loop = Loop(on_fault=self.warn)
        self.signals = Signals(self.loop, settings.stop_signals)
        self.processes = Processes(self.loop, self.token)
        self.checkpoints = Checkpoints(self.job, self.loop.call_soon, self.journal.write, self.warn)

    def warn(self, text: str, once_for: str = "") -> None:
        """Tell the user and the record, unless they have had this text, or another on the same topic."""
        if (once_for or text) not in self._said:
            self._said.add(once_for or text)
            self.console.say(*text.splitlines())
            self.journal.write("warning", text=text)

    def close(self) -> None:
        self.processes.close()
        self.gpus.host.monitor.close()
        self.logs.close()
        self.journal.close()
        self.loop.run_until(lambda: self.console.flush(1) or self.signals.stopped_by, tick=0)

    def _bind_to_numa_nodes(self) -> list[list[int]]:
        mode, count = self.settings.numa_binding, self.settings.ranks
        cpus = interpreter.cpus_near_gpus(self.settings.python, mode, count) if mode else None
        if mode and not cpus:
            self.console.say("--numa-binding is ignored: torch could not find the CPUs near each rank's GPU")
        return cpus or [[]] * count


def _occupy_standard_streams() -> None:
    """If one was closed, the next file opened would take its number and get the ranks' output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
