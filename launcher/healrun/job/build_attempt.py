"""Makes the objects of one attempt, its watchers among them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from healrun_policies.planning.rescue import log_of

from ..node.attempt import Attempt
from ..node.before_attempt import world_of
from ..node.evidence import EvidenceCollector
from ..node.monitor import AttemptMonitor
from ..node.planned_save import SAVE_ORDER, NodeSave
from ..node.requests import Start
from ..probe.protocol.plan import DrillPlan, LeftBehind, RescuePlan
from ..ranks.group import RankGroup
from ..ranks.open_saves import OpenSaves
from ..ranks.probe_server import ProbeServer
from ..ranks.resume_args import ResumeArgs
from ..ranks.shutdown import Shutdown
from ..ranks.spec import LaunchSpec
from ..settings import Settings
from ..watchers.bad_samples import BadSampleWatcher
from ..watchers.batch_check import BatchCheck
from ..watchers.buckets import BucketWatcher
from ..watchers.build_locks import BuildLockWatcher
from ..watchers.checkpoint_events import CheckpointEvents
from ..watchers.drill import Drill, DrillWatcher
from ..watchers.experiment import FolderWatcher, SourceWatcher
from ..watchers.file_timers import FileTimerWatcher
from ..watchers.gpus import GpuWatcher
from ..watchers.hangs import DESCRIBE_RANKS, HangWatcher
from ..watchers.housekeeping import Housekeeping
from ..watchers.launch_blocking import LaunchBlockingLimit
from ..watchers.left_behind import LeftBehindWatcher
from ..watchers.loss_leaps import LeapsSoFar, LossLeapWatcher
from ..watchers.memory import MemoryWatcher
from ..watchers.non_finite import NanWatcher
from ..watchers.replicas import VERDICT, ReplicaWatcher
from ..watchers.resumability import Resumability
from ..watchers.resume_check import ResumeCheck
from ..watchers.resume_judge import ResumeJudge
from ..watchers.resume_verdicts import RESUME_CHECKED, ResumeRecorder
from ..watchers.standbys import StandbyStarter
from ..watchers.status import StatusUpdater
from ..watchers.stragglers import TimesWatcher
from ..watchers.watcher import AttemptContext, Watcher
from .parts import CheckpointParts, Core, Machine

_MOST_SET_ASIDE = 100  # paths that a rank is told of


@dataclass(frozen=True)
class Observations:
    """This is what the leader's watchers take from its own node's."""

    replicas: ReplicaWatcher
    times: TimesWatcher
    resumability: Resumability


MakeWatchers = Callable[[AttemptContext, Observations], list[Watcher]]


@dataclass(frozen=True)
class AttemptBuilder:
    """The builder gives each object of a new attempt just those of the job's parts that it uses."""

    settings: Settings
    core: Core
    machine: Machine
    checkpoints: CheckpointParts
    say: Callable[[str], None]  # what every node has to say alike
    job_watchers: MakeWatchers  # those that concern the whole job
    drill: Drill | None
    unfinished_files: list[str]  # of other jobs in the folder; they are known before the first attempt
    output_folders: list[str] = field(default_factory=list)
    leaps: LeapsSoFar = field(default_factory=LeapsSoFar)

    def build(self, order: Start) -> Attempt:
        settings = self.settings
        core = self.core
        machine = self.machine
        state = order.state
        tracker = self.checkpoints.tracker
        alone = core.cluster.alone
        tracker.begin_attempt(state.attempt)
        machine.gpus.begin_attempt()

        probes = ProbeServer(core.loop, core.warn, state.first_rank(core.cluster.me.id))
        spec = self._spec(order, probes.address)
        saves = OpenSaves()
        shutdown = Shutdown(core.loop, machine.processes, probes, core.signals, saves, settings.shutdown_timeout)
        ranks = RankGroup(spec, machine.launcher, machine.processes, probes, shutdown, core.signals, core.warn)

        may_intervene = settings.limits.spent(state.history.after_progress()) is None
        context = AttemptContext(probes, spec.plan, state.history, may_intervene, core.warn)
        seen = Observations(
            ReplicaWatcher(context, core.cluster, tracker, machine.gpus.usage),
            TimesWatcher(context, core.cluster, machine.gpus),
            Resumability(context, tracker, spec, settings.limits, core.journal.report),
        )
        core.cluster.listen(VERDICT, seen.replicas.hear)
        watchers = self._watchers(context, spec, saves, shutdown, state.nodes, seen)
        watchers += self.job_watchers(context, seen)
        probes.listeners += [watcher.on_message for watcher in watchers]
        save = NodeSave(state.attempt, probes, core.cluster, core.signals, settings.shutdown_timeout)
        probes.listeners.append(save.on_message)
        core.cluster.listen(SAVE_ORDER, save.hear)

        collector = EvidenceCollector(ranks, tracker, self.checkpoints.wait_for_checks, alone)
        monitor = AttemptMonitor(ranks, watchers, collector, core.loop, core.signals, alone)
        return Attempt(ranks, monitor, collector, save, core.cluster, state.nodes, core.loop)

    def _spec(self, order: Start, channel: str) -> LaunchSpec:
        state = order.state
        me = self.core.cluster.me
        plan = state.plan_for(me.name)
        replay = plan.switches.replay
        is_from_the_top = replay is not None and not replay["base"]
        chosen = None if is_from_the_top else self.checkpoints.restorer.chosen
        attempts = self.core.journal.report["attempts"] if replay else []
        rescue = RescuePlan(
            record=str(self.core.journal.folder),
            log=log_of(plan, state.attempt),
            attempt=state.attempt,
            replay_to=replay["step"] if replay else None,
            set_aside=[entry["path"] for attempt in attempts for entry in attempt["set_aside"]][-_MOST_SET_ASIDE:],
            syncs=not self.core.cluster.alone,
        )
        # One path may be another file on each node.
        originals = f"{self.core.journal.folder}/before-drill" + ("" if self.core.cluster.alone else f"/{me.name}")
        return LaunchSpec(
            job=state.job,
            attempt=state.attempt,
            restarts=state.history.restarts,
            plan=replace(plan, checkpoint=None) if is_from_the_top else plan,
            script=state.script,
            world=world_of(order, me.id, self.settings.role),
            channel=channel,
            resume=ResumeArgs(chosen, self.settings.resume_arg, state.script),
            gpus=self.machine.gpus.choice(plan),
            gpu_variables=self.machine.gpus.host.vendor.variables,
            drill=DrillPlan(began=self.drill.began, folder=originals) if self.drill else None,
            left_behind=LeftBehind(
                since=state.began,
                until=time.time(),
                of_other_jobs=self.unfinished_files,
                folder=str(self.core.journal.folder),
            ),
            rescue=rescue if self.settings.rescue else None,
        )

    def _watchers(
        self,
        context: AttemptContext,
        spec: LaunchSpec,
        saves: OpenSaves,
        shutdown: Shutdown,
        nodes: list[str],
        seen: Observations,
    ) -> list[Watcher]:
        """Return the watchers of this node's ranks. Of two findings at one poll, the earlier watcher's counts."""
        settings = self.settings
        core = self.core
        machine = self.machine
        tracker = self.checkpoints.tracker
        left_behind = LeftBehindWatcher(context, spec.job, tracker.catalog, core.journal.write)
        recorder = ResumeRecorder(spec.job, self.checkpoints.restorer, core.journal, self.say, core.warn)
        core.cluster.listen(RESUME_CHECKED, recorder.record)
        announce = partial(core.cluster.broadcast, RESUME_CHECKED, here_too=True)
        judge = ResumeJudge(context, tracker, left_behind, announce, settings.limits.strict)
        hangs = HangWatcher(context, core.cluster, nodes, core.loop, tracker, saves, settings)
        core.cluster.handle(DESCRIBE_RANKS, hangs.describe_ranks)
        pin = partial(self.checkpoints.restorer.pin, spec.job)
        watchers = [
            Housekeeping(context, machine.processes, core.journal.redact),
            SourceWatcher(context, machine.sources, has_wrapper=not settings.runs_python),
            FolderWatcher(context, self.output_folders),
            CheckpointEvents(context, tracker, saves),
            BucketWatcher(context, spec, tracker, saves, left_behind, core.journal, shutdown, core.loop.call_soon),
            left_behind,
            ResumeCheck(context, spec, judge, tracker, core.journal),
            GpuWatcher(context, machine.gpus, settings.limits.strict),
            NanWatcher(context, tracker),
            LossLeapWatcher(context, tracker, seen.resumability, settings.limits, self.leaps, pin),
            BadSampleWatcher(context),
            BuildLockWatcher(context, spec.lock_mark, settings.hang_timeout),
            MemoryWatcher(context, machine.memory, machine.processes, machine.standbys, settings.memory_limit),
            BatchCheck(context),
            LaunchBlockingLimit(context, tracker.catalog),
            seen.times,
            seen.replicas,
            StatusUpdater(context, core.status, tracker, machine.gpus, core.loop, core.journal.write),
            hangs,
            StandbyStarter(context, machine.standbys, machine.sources),
        ]
        if machine.timers:
            watchers.append(FileTimerWatcher(context, machine.timers, machine.processes, core.loop))
        if settings.rescue:
            from ..rescue.watcher import RescueWatcher

            rescue = RescueWatcher(
                context, spec, tracker, core.journal, core.console, core.loop, core.signals, settings, self.drill
            )
            watchers.insert(0, rescue)
        if self.drill:
            watchers.append(
                DrillWatcher(context, self.drill, core.cluster, nodes, tracker.catalog, machine.gpus, core.console)
            )
        return watchers
