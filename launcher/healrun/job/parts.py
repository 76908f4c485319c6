"""Opens the objects that last for a whole job on one node. Only the code that builds a job sees these groups."""

import os
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..checkpoints.backups import Backups
from ..checkpoints.catalog import Catalog
from ..checkpoints.restore import Restorer
from ..checkpoints.sharing import Sharing
from ..checkpoints.tracker import Tracker
from ..cluster.cluster import Cluster
from ..cluster.node_info import NodeInfo, host_name
from ..cluster.permit import Permit
from ..gpus.assignment import Gpus
from ..gpus.host import Host
from ..gpus.monitor import Monitor
from ..gpus.vendors import find_vendor
from ..node.evidence import wait_for_checks
from ..probe.protocol.permit import VARIABLE as PERMIT_VARIABLE
from ..ranks.caches import Caches
from ..ranks.command import CommandBuilder
from ..ranks.file_timers import PATH_VARIABLE as TIMER_VARIABLE
from ..ranks.file_timers import FileTimers
from ..ranks.launch import Launcher
from ..ranks.logs import Logs
from ..ranks.sources import Sources
from ..ranks.standbys import Standbys
from ..record.events import Event
from ..record.journal import Journal
from ..record.status import StatusFile
from ..record.warnings import Warn, Warnings
from ..settings import Settings
from ..stores.buckets import BUCKETS
from ..system import disk, interpreter, threads
from ..system.cgroups import MemoryLimits
from ..system.console import Console
from ..system.disk_waiter import DiskWaiter
from ..system.event_loop import EventLoop
from ..system.processes import Processes
from ..system.signals import FORWARDED, Signals


@dataclass(frozen=True)
class Core:
    """These are the supervisor's event loop, its record, and its link to the other nodes."""

    console: Console
    journal: Journal
    warn: Warn
    loop: EventLoop
    signals: Signals
    cluster: Cluster
    status: StatusFile


@dataclass(frozen=True)
class CheckpointParts:
    """These look after the job's checkpoints."""

    tracker: Tracker
    restorer: Restorer
    sharing: Sharing
    wait_for_checks: Callable[[], None]


@dataclass(frozen=True)
class Machine:
    """These stand for what the ranks run on, and start them there."""

    gpus: Gpus
    memory: MemoryLimits
    processes: Processes
    sources: Sources
    standbys: Standbys
    launcher: Launcher
    timers: FileTimers | None


def open_core(settings: Settings, stack: ExitStack) -> Core:
    threads.reserve()
    console = Console()
    journal = Journal(Path.cwd(), console.say, echo=settings.print_events)
    warn = Warnings(console.say, journal.write).warn
    loop = EventLoop(on_fault=warn)
    signals = Signals(loop, settings.stop_signals)
    disk.wait_with(
        DiskWaiter(loop, signals, settings.shutdown_timeout, console.say, partial(_report_exit, console, journal))
    )
    stack.callback(signals.wait, until=lambda: console.flush(1), tick=0)
    stack.callback(journal.close)
    cluster = Cluster(loop, _node_info(settings, journal), settings.rendezvous, settings.limits.strict, warn)
    core = Core(console, journal, warn, loop, signals, cluster, StatusFile(journal))
    if not cluster.alone:
        _open_permit(cluster, stack)
    if settings.notify:
        _start_alerts(settings, core, stack)
    if settings.metrics:
        _serve_metrics(*settings.metrics, core)
    if settings.health_check:
        _serve_health_check(*settings.health_check, core, stack)
    stack.callback(core.status.close)
    return core


def open_checkpoints(settings: Settings, core: Core) -> CheckpointParts:
    BUCKETS.python = settings.python
    BUCKETS.longest_wait = settings.limits.max_wait
    BUCKETS.say = core.console.say
    BUCKETS.record = lambda: core.journal.folder
    catalog = Catalog()
    backups = Backups(catalog, shared=not core.cluster.alone)
    tracker = Tracker(catalog, backups, core.loop.call_soon, core.journal.write)
    return CheckpointParts(
        tracker,
        Restorer(tracker, core.journal.write, core.warn),
        Sharing(tracker, core.cluster.me.id),
        partial(wait_for_checks, tracker.checker, core.loop, core.signals),
    )


def open_machine(
    settings: Settings, core: Core, logs: Logs, catalog: Catalog, under_slurm: bool, stack: ExitStack
) -> Machine:
    sources = Sources(time.time())
    sources.note_command((*settings.command, *settings.args))
    until_signalled = partial(core.loop.in_thread, give_up=lambda: core.signals.stopped_by)
    mode = settings.numa_binding
    cpus = interpreter.cpus_near_gpus(settings.python, mode, settings.ranks, until_signalled) if mode else None
    if mode and not cpus:
        core.console.say("--numa-binding is ignored: torch could not find the CPUs near each rank's GPU")
    vendor = find_vendor(settings.python)
    monitor = Monitor(core.loop, vendor)
    stack.callback(monitor.close)
    gpus = Gpus(Host(monitor, settings.python, core.warn, until_signalled, vendor), core.signals, core.warn)

    timers = _open_timers(core, stack) if settings.file_timer else None
    caches = Caches()
    stack.callback(caches.close)  # once the ranks are gone
    token = secrets.token_hex(12)  # marks the job's processes
    processes = Processes(core.loop, token)  # after our helpers, which it then knows to be no ranks
    stack.callback(processes.close)
    standbys_wanted = settings.standbys and settings.runs_python
    standbys = Standbys(core.loop, processes, core.console, standbys_wanted, core.journal.write)
    stack.callback(standbys.close)
    # SLURM may send its warning to every process. A shell could not trap a signal that it finds ignored.
    ignored = FORWARDED if under_slurm and settings.runs_python else ()
    builder = CommandBuilder(settings, logs, catalog, caches, token, cpus or [[]] * settings.ranks, ignored)
    launcher = Launcher(builder, processes, standbys, sources, core.console, core.journal.write)
    return Machine(gpus, MemoryLimits(), processes, sources, standbys, launcher, timers)


def _report_exit(console: Console, journal: Journal, reason: str) -> None:
    if journal.report["outcome"] == "running":
        journal.write("end", outcome="stopped", reason=reason, fix="")
    console.say(f"stopped: {reason}")
    console.flush(1)


def _node_info(settings: Settings, journal: Journal) -> NodeInfo:
    name = host_name()
    info = NodeInfo(secrets.token_hex(6), name, settings.ranks, role=settings.role)
    if not (rendezvous := settings.rendezvous):
        return info
    script, *args = journal.redact([settings.command[-1], *settings.args])
    return replace(info, node_rank=rendezvous.node_rank, nodes=rendezvous.nodes, script=script, args=tuple(args))


def _open_permit(cluster: Cluster, stack: ExitStack) -> None:
    permit = Permit()
    stack.callback(permit.close)
    cluster.on_permit = permit.extend
    os.environ[PERMIT_VARIABLE] = permit.address  # every process of the job inherits it, standbys too


def _open_timers(core: Core, stack: ExitStack) -> FileTimers | None:
    path = os.environ.get(TIMER_VARIABLE)
    try:
        path = path or os.path.join(disk.off_loop(tempfile.gettempdir)(), f"healrun-timers-{secrets.token_hex(8)}")
        timers = FileTimers(path, core.loop)
    except OSError as error:
        core.warn(f"the job runs without torchrun's file timer, since its pipe {path} cannot be made: {error.strerror}")
        return None
    stack.callback(timers.close)
    os.environ[TIMER_VARIABLE] = path
    return timers


def _serve_health_check(host: str, port: int, core: Core, stack: ExitStack) -> None:
    from ..system.health_check import HealthCheck

    try:
        stack.callback(HealthCheck(host, port, lambda: core.loop.last_alive).close)
    except (OSError, UnicodeError, TypeError) as error:  # bind raises the last for a name that it cannot encode
        core.warn(f"the job runs without its health check, since {host}:{port} cannot be used: {error}")


def _start_alerts(settings: Settings, core: Core, stack: ExitStack) -> None:
    from ..record.alerts import Alerts

    alerts = Alerts(settings.notify, lambda text: core.loop.call_soon(partial(core.warn, text)))

    def on_event(event: Event) -> None:
        if core.cluster.leading or not core.cluster.leader:  # a node with no leader has only itself to speak for it
            alerts.on_event(event, core.journal.report)

    def wait(done: Callable[[], bool], seconds: float) -> None:
        core.loop.run_until(lambda: done() or core.signals.hurry, seconds, 0.02)

    core.journal.redact.add(settings.notify)
    core.journal.listeners.append(on_event)
    stack.callback(alerts.close, wait)


def _serve_metrics(host: str, port: int, core: Core) -> None:
    from ..record import metrics

    try:
        metrics.serve(host, port, core.journal.report, core.status)
    except (OSError, UnicodeError) as error:
        core.warn(f"the job runs without metrics, since {host}:{port} cannot be used: {error}")
