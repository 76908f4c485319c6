"""This node's part of one start of all ranks: watch them, end them, and gather the evidence."""

import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from healrun_policies import Cause, Diagnosis, Evidence, Exit, Script
from healrun_policies.diagnosis.across import NodeEvidence
from healrun_policies.diagnosis.diagnose import diagnose

from ..checkpoints import damage
from ..job.build import Node
from ..ranks.exits import exits_under
from ..ranks.launch import CannotStart, Launcher
from ..ranks.messages import Message
from ..ranks.ports import Port
from ..ranks.probe_server import ProbedProcess, ProbeServer
from ..ranks.resume_args import ResumeArgs
from ..ranks.shutdown import GRACE, Shutdown
from ..system import processes
from ..system.errors import UsageError
from ..watchers.batch_check import BatchCheck
from ..watchers.drill import DrillWatcher
from ..watchers.gpus import GpuWatcher
from ..watchers.hangs import HangWatcher
from ..watchers.launch_blocking import LaunchBlockingLimit
from ..watchers.memory import MemoryWatcher
from ..watchers.non_finite import NanWatcher
from ..watchers.replicas import DriftWatcher
from ..watchers.resume_check import ResumeCheck
from ..watchers.standbys import StandbyStarter
from ..watchers.status import StatusUpdater
from ..watchers.stragglers import StragglerWatcher
from ..watchers.watcher import AttemptContext, Watcher
from .requests import AttemptStatus, Start

WATCHERS = (
    GpuWatcher,
    NanWatcher,
    MemoryWatcher,
    BatchCheck,
    LaunchBlockingLimit,
    StragglerWatcher,
    DriftWatcher,
    StatusUpdater,
    DrillWatcher,
)
_STEPS_TO_HEED_A_WARNING = 2  # a script that trains on for longer after saving has not stopped because of it


class Attempt:
    def __init__(self, node: Node, order: Start, port: Port | None, lookout: Callable[[], Diagnosis | None]) -> None:
        self.error_files: dict[int, str] = {}
        self.why_ended = AttemptStatus()
        self.finished = self.completed = self.all_succeeded = self.ended_on_warning = False
        state, me = order.state, node.cluster.me
        self._node, self._state, self._port, self._lookout = node, state, port, lookout
        self._examined: dict[str, dict[str, Any]] = {}
        self._finding: Diagnosis | None = None
        self._found_at: float | None = None
        self._failed_at = float("inf")
        self._condition, self._evidence = AttemptStatus(), Evidence()
        self._warned_at: int | None = None  # the step at which the ranks got a USR1 or USR2
        self._probes = ProbeServer(node.loop, self._on_message, node.warn, state.first_rank(me.id))
        resume = ResumeArgs(node.checkpoints.chosen, node.settings.resume_arg, state.script)
        self._launch = Launcher(node, order, self._probes.address, resume)
        context = AttemptContext(node, self._probes, state.plan_for(me.name), state.history)
        self._proof, self._progress = (
            ResumeCheck(context, resume),
            HangWatcher(context, [assignment.id for assignment in state.assignments]),
        )
        self._watchers: list[Watcher] = [self._proof, *(watcher(context) for watcher in WATCHERS), self._progress]
        self._watchers.append(StandbyStarter(context, self._launch.standby_commands))
        self._shutdown = Shutdown(
            node.loop, node.processes, self._probes, node.signals, self._saving, node.settings.shutdown_timeout
        )

    def watch(self, outdated: Callable[[], bool]) -> None:
        """Starts this node's ranks, and returns when the attempt is over for the whole job."""
        node, term = self._node, self._node.cluster.term
        node.signals.target, node.status.attempt = self, self._state.attempt
        try:
            self._launch.start(self.error_files)
        except CannotStart as error:
            if self._state.attempt == 1 and node.cluster.alone:
                raise UsageError(str(error)) from None
            self._find(Diagnosis(Cause.UNKNOWN, None, str(error)))
        node.loop.run_until(lambda: self._over() or node.cluster.term != term or outdated(), tick=self._tick)

    def finish(self, why: AttemptStatus) -> None:
        """Ends this node's ranks, and gathers the evidence."""
        if self.finished:
            return
        node = self._node
        try:
            if not why.signal:
                self._let_watchers_revise(why)
        finally:
            self._end(why.signal)
            self.finished = True
        self.completed = all(c.code == 0 and c.ended_at < self._shutdown.began_at for c in node.processes.children)
        self._evidence = self._gather()
        node.signals.target, node.status.ranks = None, []
        node.processes.clear_up({peer.pid: peer.gone_at for peer in self._probes.peers if peer.gone_at})
        self._probes.close()

    def node_evidence(self) -> NodeEvidence:
        ahead = self._node.cluster.clock_ahead
        exits = tuple(replace(exit, at=exit.at - ahead) for exit in self._evidence.exits)
        ranks = {*self.error_files, *(peer.best_rank for peer in self._probes.ranks)}
        found_at = None if self._found_at is None else self._found_at - ahead
        return NodeEvidence(self._node.cluster.me.name, tuple(ranks), replace(self._evidence, exits=exits), found_at)

    @property
    def world_size(self) -> int:
        return max((peer.world_size or 0 for peer in self._probes.ranks), default=0)

    @property
    def script(self) -> Script:
        return self._probes.script()

    def _on_message(self, peer: ProbedProcess, message: Message) -> None:
        match message["kind"]:
            case "fault":
                self._node.warn(f"the probe's hook {message['hook']} failed and is off: {message['error']}")
            case "temporary_folder":
                self._node.processes.note_temporary_folder(message["path"])
            case "options":  # a secret may be an option's default
                self._node.journal.redact.learn((o.dest, o.value) for o in peer.options if isinstance(o.value, str))
        self._node.experiment.on_message(message, self._state.attempt)
        self._node.checkpoints.on_message(peer, message, self._probes)
        for watcher in self._watchers:
            watcher.on_message(peer, message)

    def _tick(self) -> float:
        return 0.1 if self._condition.cause else min(watcher.seconds_between_looks for watcher in self._watchers)

    def _over(self) -> bool:
        cluster, condition = self._node.cluster, self._look()
        if condition != self._condition:
            self._condition = condition
            cluster.note("condition", condition)
        if not cluster.leading:
            self._node.loop.guard(self._progress.answer)
            called_off = cluster.request and cluster.request.topic != self._progress.describe_ranks.__name__
            return bool(self._node.signals.stopped_by or called_off)
        others, assignments = cluster.notes("condition", AttemptStatus), self._state.assignments
        conditions = [
            condition,
            *(
                others.get(assignment.id, AttemptStatus())
                for assignment in assignments
                if assignment.id != cluster.me.id
            ),
        ]
        failed = sorted((s for s in conditions if s.cause or s.signal), key=lambda s: (not s.signal, not s.conclusive))
        all_ended = all(condition.ended for condition in conditions)
        self.all_succeeded = all_ended and not failed
        if failed:
            self.why_ended, self._failed_at = failed[0], min(self._failed_at, time.monotonic())
        # If only victims have spoken so far, the culprit is probably still on its way out.
        settled = self.why_ended.conclusive or self.why_ended.signal or time.monotonic() > self._failed_at + GRACE
        return bool(settled or all_ended or any(not cluster.is_present(assignment.id) for assignment in assignments))

    def _look(self) -> AttemptStatus:
        node = self._node
        codes = [child.code for child in node.processes.children]
        ended = None not in codes
        if node.signals.stopped_by:
            return AttemptStatus(ended, signal=node.signals.stopped_by)
        if any(codes) and not self._finding:
            self._probes.drain()
            found = diagnose(Evidence(self._exits()))
            # After a timeout there is no culprit to wait for, and the late rank must be seen before it moves on.
            timed_out = found.cause == Cause.HANG and not node.cluster.alone
            return AttemptStatus(ended, found.cause, conclusive=found.rank is not None or timed_out)
        if ended and codes and not self._condition.ended and not self._finding:
            self._probes.drain()  # NaN in the very last step is still a failure
            for watcher in self._watchers:
                self._find(self._finding or node.loop.guard(watcher.on_success))
        # Other nodes' ranks may still run, and be in need of watching.
        for watcher in self._watchers if not ended else [self._progress] * (not node.cluster.alone):
            self._find(self._finding or node.loop.guard(partial(watcher.poll, time.monotonic())))
        if not (ended and node.cluster.alone):
            self._find(self._finding or node.loop.guard(self._lookout))
        if not (found_by_us := self._finding):
            return AttemptStatus(ended)
        grace = signal.SIGTERM if found_by_us.cause == Cause.PREEMPTED else 0
        return AttemptStatus(ended, found_by_us.cause, True, judged=bool(found_by_us.known.stacks), signal=grace)

    def _find(self, finding: Diagnosis | None) -> None:
        if finding and not self._finding:
            self._finding, self._found_at = finding, time.monotonic()

    def _saving(self) -> bool:
        return self._node.checkpoints.writing.worth_waiting_for(time.monotonic())

    def _end(self, passed_on: int) -> None:
        node = self._node
        if survivors := self._shutdown.run(passed_on):
            node.warn(f"processes {survivors} outlived SIGKILL; they are stuck in a driver or a file system")
        self._probes.drain()
        if self._port:
            self._port.release()
        node.loop.run_until(lambda: self._output_finished() or node.signals.stopped_by, tick=0.01)
        node.loop.run_until(self._output_finished, 2, tick=0.01)

    def _output_finished(self) -> bool:
        return all([output.finish() for output in self._launch.outputs])  # noqa: C419 - each must be asked

    def _exits(self) -> tuple[Exit, ...]:
        until = self._shutdown.began_at
        return tuple(
            exit
            for child, output in zip(self._node.processes.children, self._launch.outputs, strict=False)
            for exit in exits_under(child, self._probes.first_rank, self._probes.peers, output.tail, until)
        )

    def _diagnosis(self) -> Diagnosis | None:
        """Why the attempt failed, from what is known so far; None if it has not."""
        exits = self._exits()
        if not (self._finding or any(exit.code for exit in exits)):
            return None
        steps = self._probes.steps
        if not steps:
            exits = tuple(map(self._with_file_examined, exits))
        return diagnose(Evidence(exits, trained=steps > 0, finding=self._finding))

    def _let_watchers_revise(self, why: AttemptStatus) -> None:
        self._probes.drain()
        first = self._diagnosis()
        # What failed on another node may have begun on this one.
        echo = not first or (first.cause == Cause.NETWORK and first.rank is None)
        if echo and why.cause in (Cause.HANG, Cause.NON_FINITE) and not why.judged:
            first = Diagnosis(why.cause, None, "the weights or the loss are NaN" * (why.cause != Cause.HANG))
        if self._node.signals.stopped_by or not first:
            return
        revised = first
        for watcher in self._watchers:
            revised = self._node.loop.guard(partial(watcher.inspect, revised)) or revised
        if revised is not first:
            self._finding = revised

    def _gather(self) -> Evidence:
        node, steps = self._node, self._probes.steps
        diagnosis = self._diagnosis()
        self._proof.conclude()
        finished = node.cluster.alone and all(child.code == 0 for child in node.processes.children)
        node.checkpoints.end_attempt(finished)
        node.wait_for_checks()
        if (warned_at := self._warned_at) is not None:
            saves = [s.step for s in node.checkpoints.catalog.sets if s.attempt == self._state.attempt]
            due = min((step for step in saves if step >= warned_at), default=warned_at)
            self.ended_on_warning = node.checkpoints.base_step + steps <= due + _STEPS_TO_HEED_A_WARNING
        return Evidence(
            exits=diagnosis.evidence.exits if diagnosis else self._exits(),
            step=node.checkpoints.base_step + steps,
            trained=steps > 0,
            script=self._probes.script(),
            spare_bytes=node.checkpoints.backups.releasable_bytes(),
            finding=self._finding,
        )

    def _with_file_examined(self, exit: Exit) -> Exit:
        if not (exit.error and exit.error.known.loading):
            return exit
        path = exit.error.known.loading
        if path not in self._examined:
            self._examined[path] = damage.examine(self._node.checkpoints.catalog, path, self._node.checkpoints.attempt)
        facts = {**exit.error.facts, **self._examined[path]}
        return replace(exit, error=replace(exit.error, facts=facts))

    # What Signals asks of the running attempt.

    def forward(self, number: signal.Signals) -> None:
        pids = {child.pid for child in self._node.processes.children if child.code is None}
        # A shell that traps the signal passes it on by itself, or means to keep it.
        trapping = {child.slot for child in self._node.processes.children if processes.handles(child.pid, number)}
        pids |= {peer.pid for peer in self._probes.living_ranks if peer.slot not in trapping}
        handlers = [pid for pid in pids if processes.handles(pid, number)]
        processes.send(handlers, number)
        if handlers:
            self._warned_at = self._node.checkpoints.base_step + self._probes.steps
        elif pids:
            self._node.warn(f"{number.name} was not passed on: no rank handles it, and it would kill them")

    def signal_all(self, number: signal.Signals) -> None:
        processes.send(self._node.processes.alive(), number)

    def resize(self) -> None:
        for output in self._launch.outputs:
            output.resize()
