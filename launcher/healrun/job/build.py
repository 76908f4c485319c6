"""Makes each of a job's objects once, connects them, runs the job, and closes them again."""

import contextlib
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..cluster.lease import Lease
from ..node import requests
from ..node.after_attempt import AfterAttempt
from ..node.agent import NodeAgent
from ..node.before_attempt import BeforeAttempt
from ..node.check_setup import check_setup
from ..node.current_job import CurrentJob
from ..node.ending import NodeEnder
from ..node.exchange import CheckpointExchange, SharingWatcher
from ..node.reporter import Invocation, JobReporter
from ..node.requests import AttemptStatus
from ..preflight.tester import Tester
from ..ranks.logs import Logs
from ..settings import Rendezvous, Settings
from ..slurm.allocation import Allocation, current_allocation
from ..system.console import occupy_standard_streams
from ..system.disk import off_loop
from ..system.errors import UsageError
from ..watchers.drill import DRILL_NEWS, Drill
from ..watchers.watcher import AttemptContext, Watcher
from . import clean_up, state_file
from .analysis import FailureAnalysis
from .build_attempt import AttemptBuilder, MakeWatchers, Observations
from .continuation import Continuation
from .corruption import CorruptionWatcher, ReplicasSoFar
from .endings import SECONDS_FOR_NODES_TO_END, Endings
from .leader import Leader, take_part
from .look_back import LookBack
from .membership import Membership
from .newcomers import NewcomerWatcher
from .parts import CheckpointParts, Core, open_checkpoints, open_core, open_machine
from .placement import Placer
from .planned_save import PlannedSave
from .planner import Planner
from .plug_ins import load_policies
from .preflight import Preflight
from .reports import ReportCollector
from .requeue import AllocationWatcher, Requeue
from .starter import Starter
from .state_keeper import RequeuePlace, StateKeeper, StateWatcher
from .stragglers import StragglerWatcher


def run_job(settings: Settings, command: Sequence[str], drill: Drill | None = None) -> int:
    """Run this node's part of a job, and return the exit code."""
    occupy_standard_streams()
    with ExitStack() as stack:
        logs = Logs(settings.logs, settings.run_id)
        stack.callback(logs.close)
        core = open_core(settings, stack)
        cluster = core.cluster
        allocation = current_allocation(settings.shutdown_timeout, core.loop.in_thread, settings.spares)
        checkpoints = open_checkpoints(settings, core)
        lease = Lease(cluster.me.id)
        job = _current_job(settings, command, core, checkpoints, logs, allocation)
        if drill:
            drill.report = core.journal.report
            cluster.listen(DRILL_NEWS, partial(drill.hear, core.signals))

        exchange = CheckpointExchange(cluster, job, checkpoints.sharing, lease, checkpoints.wait_for_checks)
        # A drill neither continues nor is continued, and is not requeued.
        key = None if drill else state_file.command_key(settings, os.environ)
        leader, leaders_watchers = _leader(
            settings, key, core, checkpoints, job, lease, None if drill else allocation, drill
        )
        _listen(core, job, exchange, leader)
        cluster.listen(requests.HOLD, checkpoints.tracker.backups.hold)
        # From here on the event loop may run, and news from other nodes may come.
        machine = open_machine(settings, core, logs, checkpoints.tracker.catalog, allocation is not None, stack)

        def job_watchers(context: AttemptContext, seen: Observations) -> list[Watcher]:
            sharing = SharingWatcher(context, cluster, job, checkpoints.tracker, exchange)
            return [sharing, *leaders_watchers(context, seen)] if cluster.leading else [sharing]

        look_back = LookBack(key, settings.continues, core.loop, core.signals, core.console.say)
        attempts = AttemptBuilder(
            settings, core, machine, checkpoints, job.reporter.say, job_watchers, drill, look_back.unfinished_files
        )
        setup = partial(check_setup, settings, cluster, job, machine.gpus)
        tester = Tester(cluster, core.loop, core.signals, machine.processes, setup)
        before = BeforeAttempt(
            cluster, job, checkpoints.restorer, machine.gpus, tester, attempts.build, settings.master_port, core.warn
        )
        after = AfterAttempt(
            cluster, job, checkpoints.sharing, machine.gpus, machine.sources, core.signals, settings.limits
        )
        ender = NodeEnder(cluster.me.id, job, checkpoints.restorer, lease, core.signals)
        agent = NodeAgent(cluster, job, ender, core.loop, core.signals, settings.shutdown_timeout)
        cluster.handle(requests.INSPECT, agent.inspect)
        cluster.handle(requests.STOP_RANKS, after.stop_ranks)
        cluster.handle(requests.GET_SNAPSHOT, lambda _: job.snapshot())
        cluster.handle(requests.TAKE_OVER_FILES, exchange.take_over_files)
        cluster.handle(requests.POOL_CHECKPOINTS, exchange.pool)
        cluster.handle(requests.LOOK_BACK, look_back.find)
        cluster.handle(requests.GET_EARLIER, look_back.snapshot)
        cluster.handle(requests.REVIEW, after.review)
        cluster.handle(requests.PREPARE, before.prepare)
        cluster.handle(requests.START, before.start)
        cluster.handle(requests.END, ender.end)

        stack.callback(cluster.close)  # before the rest, so that no news comes to a job that has ended
        stack.callback(before.release_port)
        stack.callback(tester.end_round)
        stack.callback(job.stop_ranks, AttemptStatus())
        try:
            code = take_part(cluster, leader, agent, ender)
        except UsageError as error:
            job.reporter.refused(job.state.job, str(error))
            raise
        if drill:
            _end_drill(drill, core)
        return code


def _end_drill(drill: Drill, core: Core) -> None:
    """No file may be put back while another node still sets the checkpoints in order. The leader leaves after that."""
    cluster = core.cluster
    drill.leads = cluster.leading
    if drill.files and cluster.leader and not cluster.leading:
        term = cluster.term
        core.loop.run_until(lambda: cluster.term != term or core.signals.hurry, SECONDS_FOR_NODES_TO_END)


def _current_job(
    settings: Settings,
    command: Sequence[str],
    core: Core,
    checkpoints: CheckpointParts,
    logs: Logs,
    allocation: Allocation | None,
) -> CurrentJob:
    invocation = Invocation(
        command,
        program=settings.command[0] if settings.starts_own_ranks else None,
        log_folder=logs.folder if settings.logs.redirects or settings.logs.tee else None,
        slurm_job=allocation.id if allocation else None,
        continues=settings.continues,
    )
    reporter = JobReporter(core.journal, core.console, core.cluster, invocation)
    job_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    return CurrentJob(job_id, core.cluster.me.id, reporter, checkpoints.tracker.catalog, checkpoints.sharing)


def _leader(
    settings: Settings,
    key: str | None,
    core: Core,
    checkpoints: CheckpointParts,
    job: CurrentJob,
    lease: Lease,
    allocation: Allocation | None,
    drill: Drill | None,
) -> tuple[Leader, MakeWatchers]:
    """Every node has a leader's objects, since any may come to lead."""
    cluster = core.cluster
    signals = core.signals
    warn = core.warn
    limits = settings.limits
    rendezvous = settings.rendezvous or Rendezvous()
    membership = Membership(cluster, job, rendezvous, lease, signals, warn, under_slurm=allocation is not None)
    path = state_file.requeue_path(allocation.id if allocation else "", settings, os.environ)
    place = RequeuePlace(path, allocation.id, allocation.restarts) if allocation else None
    keeper = StateKeeper(key, place, job, checkpoints.tracker, cluster, core.loop, signals, core.journal.redact, warn)
    requeue = Requeue(allocation, path, keeper, job, cluster, signals, warn)
    placer = Placer(cluster, job, membership, requeue, limits)
    planned_save = PlannedSave(cluster, job, core.loop, signals, settings.shutdown_timeout, core.console.say)
    rescue = None
    if settings.rescue:
        from ..rescue.planner import RescuePlanner

        rescue = RescuePlanner(job, checkpoints.tracker.catalog, settings, warn, drill)
    leader = Leader(
        membership,
        planned_save,
        ReportCollector(cluster, job, checkpoints.sharing, requeue, signals),
        FailureAnalysis(cluster, job, checkpoints.restorer, requeue, signals, settings),
        Preflight(cluster, job, requeue, signals, core.console.say, limits, settings.preflight),
        Planner(cluster, job, off_loop(load_policies)(warn), placer, membership, limits),
        Starter(cluster, checkpoints.restorer, membership, requeue, signals, limits.strict),
        requeue,
        Endings(cluster, job, membership, requeue, keeper, signals),
        Continuation(cluster, job, limits),
        partial(_tidy_up, core),
        rescue,
    )

    best_at_arrival: dict[str, int] = {}
    replicas = ReplicasSoFar()

    def watchers(context: AttemptContext, seen: Observations) -> list[Watcher]:
        tracker = checkpoints.tracker
        newcomers = NewcomerWatcher(context, cluster, job, tracker.catalog, placer, planned_save, best_at_arrival)
        time_limit = [AllocationWatcher(context, requeue)] if allocation else []
        nodes = job.state.nodes
        corruption = CorruptionWatcher(context, cluster, nodes, seen.replicas, tracker, seen.resumability, replicas)
        stragglers = StragglerWatcher(
            context, cluster, job, seen.times, tracker.catalog, placer, seen.resumability, limits
        )
        return [corruption, StateWatcher(context, keeper), *time_limit, newcomers, stragglers]

    return leader, watchers


def _tidy_up(core: Core) -> None:
    with contextlib.suppress(OSError):  # a signal interrupts it
        if words := core.loop.in_thread(partial(clean_up.enforce_bound, Path.cwd()), lambda: core.signals.stopped_by):
            core.warn(words)


def _listen(core: Core, job: CurrentJob, exchange: CheckpointExchange, leader: Leader) -> None:
    cluster = core.cluster
    cluster.on_join = leader.membership.welcome
    cluster.listen(requests.CHECKPOINTS, exchange.receive)
    cluster.listen(requests.SCRIPT, job.learn)
    cluster.listen(requests.SNAPSHOT, job.catch_up)
    cluster.listen(requests.RESULT, job.conclude)
    cluster.listen(requests.WARNING, core.warn)
