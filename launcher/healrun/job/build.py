"""What a job holds on this node from its first attempt to its last."""

import collections
import os
import secrets
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..checkpoints.tracker import Checkpoints
from ..cluster.cluster import Cluster
from ..cluster.lease import Lease
from ..cluster.node_info import NodeInfo
from ..gpus.assignment import Gpus
from ..ranks.logs import Logs
from ..ranks.shutdown import GRACE
from ..ranks.sources import Sources
from ..ranks.standbys import Standbys
from ..record.bounds import MOST_WARNINGS
from ..record.journal import Journal
from ..record.status import StatusFile
from ..settings import Settings
from ..slurm import allocation
from ..system import interpreter
from ..system.cgroups import MemoryLimits
from ..system.console import Console
from ..system.event_loop import EventLoop
from ..system.processes import Processes
from ..system.signals import Signals

if TYPE_CHECKING:
    from ..record.alerts import Alerts
    from ..watchers.drill import Drill


class Node:
    def __init__(self, settings: Settings) -> None:
        _occupy_standard_streams()
        self.settings = settings
        self.job = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"  # until the leader gives its own
        self.token = secrets.token_hex(12)  # marks the job's processes
        self._began = time.monotonic()
        self.logs = Logs(settings.logs, settings.run_id)
        self.console = Console()
        self._said: collections.deque[int] = collections.deque(maxlen=MOST_WARNINGS)
        self.journal = Journal(Path.cwd(), self.console.say, echo=settings.print_events)
        self.loop = EventLoop(on_fault=self.warn)
        self.signals = Signals(self.loop, settings.stop_signals)
        self.cluster = Cluster(self.loop, self._node_info(), settings.rendezvous, settings.limits.strict, self.warn)
        self.status = StatusFile(self.journal)
        self.drill: Drill | None = None
        self._alerts = self._start_alerts() if settings.notify else None
        if settings.metrics:
            self._serve_metrics(*settings.metrics)
        self.lease = Lease(self.cluster.me.id)
        self.allocation = allocation.current(settings.shutdown_timeout)
        self.cpus = self._bind_to_numa_nodes()
        self.kernel_limits = MemoryLimits()
        self.experiment = Sources((*settings.command, *settings.args), self.warn)
        self.gpus = Gpus(settings.python, self.warn)
        self.processes = Processes(self.loop, self.token)
        wanted = settings.standbys and settings.runs_python
        self.standbys = Standbys(self.loop, self.processes, self.console, wanted, self.journal.write)
        self.checkpoints = Checkpoints(
            self.cluster.me.id, self.loop.call_soon, self.journal.write, self.warn, self.cluster.alone
        )

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def belong_to(self, job: str) -> None:
        self.job = self.gpus.job = self.checkpoints.job = job

    def wait_for_checks(self) -> None:
        self.loop.run_until(lambda: not self.checkpoints.checker.busy or self.signals.stopped_by)
        self.loop.run_until(lambda: not self.checkpoints.checker.busy or self.signals.hurry, GRACE)

    def warn(self, text: str, once_for: str = "") -> None:
        """Tell the user and the record, unless they have had this text, or another on the same topic."""
        if (topic := hash(once_for or text)) not in self._said:
            self._said.append(topic)
            self.console.say(*text.splitlines())
            self.journal.write("warning", text=text)

    def close(self) -> None:
        self.standbys.close()
        self.processes.close()
        self.cluster.close()
        self.gpus.host.monitor.close()
        self.logs.close()
        self.status.close()
        if self._alerts:
            self._alerts.close(
                lambda done, seconds: self.loop.run_until(lambda: done() or self.signals.hurry, seconds, 0.02)
            )
        self.journal.close()
        self.loop.run_until(lambda: self.console.flush(1) or self.signals.stopped_by, tick=0)

    def _start_alerts(self) -> "Alerts":
        from ..record.alerts import Alerts

        alerts = Alerts(self.settings.notify, lambda text: self.loop.call_soon(lambda: self.warn(text)))
        self.journal.redact.add(self.settings.notify)
        # A node with no leader has only itself to speak for it.
        self.journal.listeners.append(
            lambda event: (
                alerts.on_event(event, self.journal.report) if self.cluster.leading or not self.cluster.leader else None
            )
        )
        return alerts

    def _serve_metrics(self, host: str, port: int) -> None:
        from ..record import metrics

        try:
            metrics.serve(host, port, self.journal.report, self.status)
        except (OSError, UnicodeError) as error:
            self.warn(f"the job runs without metrics, since {host}:{port} cannot be used: {error}")

    def _node_info(self) -> NodeInfo:
        settings = self.settings
        info = NodeInfo(secrets.token_hex(6), os.environ.get("SLURMD_NODENAME") or socket.gethostname(), settings.ranks)
        if not (rendezvous := settings.rendezvous):
            return replace(info, role=settings.role)
        script, *args = self.journal.redact([settings.command[-1], *settings.args])
        return replace(
            info,
            node_rank=rendezvous.node_rank,
            nodes=rendezvous.nodes,
            role=settings.role,
            script=script,
            args=tuple(args),
        )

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
