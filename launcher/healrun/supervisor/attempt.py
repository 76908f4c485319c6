"""One start of all ranks: start them, watch them, end them, and gather the evidence."""

import os
import signal
import time
from dataclasses import replace
from functools import partial
from typing import Any

from healrun_policies import Cause, Diagnosis, Evidence, Exit, History, Plan, Script
from healrun_policies.diagnose import diagnose

from ..checkpoints import damage
from ..checkpoints.proof import ResumeProof
from ..checkpoints.resume import Resume
from ..settings import UsageError
from ..watch.diagnostics import Diagnostics
from ..watch.effects import Effects
from ..watch.gpus import GpuHealth
from ..watch.memory import Memory
from ..watch.non_finite import NonFinite
from ..watch.progress import Progress
from ..watch.replicas import Replicas
from ..watch.stragglers import Stragglers
from ..watch.watcher import Scene, Watcher
from . import processes
from .environment import for_python, rank_environment, with_probe
from .exits import exits_under
from .node import Node
from .output import Output
from .ports import Port
from .probes import Message, Peer, Probes
from .request import Request, batch_request
from .shutdown import GRACE, Shutdown

WATCHERS = (GpuHealth, NonFinite, Memory, Progress, Effects, Diagnostics, Stragglers, Replicas)


class Attempt:
    def __init__(self, node: Node, plan: Plan, history: History, script: Script) -> None:
        self.error_files: dict[int, str] = {}
        self._node, self._plan, self._restarts = node, plan, history.restarts
        self._script = script
        self._examined: dict[str, dict[str, Any]] = {}
        self._outputs: list[Output] = []
        self._finding: Diagnosis | None = None
        self._port = Port(node.settings.master_port)
        self._probes = Probes(node.loop, [self._hear])
        self._resume = Resume(node.checkpoints.chosen, node.settings.resume_arg, script)
        scene = Scene(node, self._probes, plan, history)
        self._proof = ResumeProof(scene, self._resume)
        self._watchers: list[Watcher] = [self._proof, *(watcher(scene) for watcher in WATCHERS)]
        self._shutdown = Shutdown(
            node.loop, node.processes, self._probes, node.signals, self._saving, node.settings.shutdown_timeout
        )

    def run(self) -> Evidence:
        node = self._node
        node.signals.target = self
        try:
            self._start()
            node.loop.run_until(self._over, tick=0.1)
            # If only victims have spoken so far, the culprit is probably still on its way out.
            node.loop.run_until(self._culprit_known, GRACE, tick=0.05)
            self._let_watchers_revise()
        finally:
            self._end()
        evidence = self._gather()
        node.signals.target = None
        node.processes.forget_leaders()
        self._probes.close()
        return evidence

    @property
    def world_size(self) -> int:
        return max((peer.world_size or 0 for peer in self._probes.ranks), default=0) or self._plan.world_size

    def _start(self) -> None:
        node, plan, settings = self._node, self._plan, self._node.settings
        if settings.master_port and self._port.number != settings.master_port and not self._restarts:
            node.warn(f"port {settings.master_port} is taken, so the ranks meet on a free one")
        node.gpus.before_attempt(
            lambda done, seconds: node.loop.run_until(lambda: node.signals.stopped_by or done(), seconds)
        )
        inherited = {**for_python(os.environ, settings.python), **plan.env}
        if gpus := node.gpus.for_probe(plan):
            inherited["CUDA_VISIBLE_DEVICES"] = ",".join(gpus["names"].values())
        envs = [
            rank_environment(settings, inherited, slot, plan.world_size, self._restarts, self._port.number)
            for slot in range(plan.world_size)
        ]
        for slot, routes in enumerate(node.logs.route(envs)):
            command, env = self._command(slot, inherited if settings.starts_own_ranks else envs[slot])
            self.error_files[slot] = env.get("TORCHELASTIC_ERROR_FILE", "")
            output = Output(node.console, routes)
            self._outputs.append(output)
            try:
                node.processes.start(command, env, output.stdout, output.stderr, node.cpus[slot])
            except OSError as error:
                self._cannot_start(command[0], error)
                return
            finally:
                output.start()

    def _command(self, slot: int, env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        node, plan = self._node, self._plan
        given = Request(plan.args, {}, plan.options)
        given += batch_request(plan, node.settings.batch_args, self._script)
        given += self._resume.for_rank(slot)
        words = (*node.settings.args, *given.args)
        probe_plan = {
            "job": node.job,
            "token": node.token,
            "channel": self._probes.address,
            "slot": slot,
            "port": self._port.number,
            "overrides": plan.overrides,
            "options": given.options_by_program(self._script),
            "gpus": node.gpus.for_probe(plan),
            "visible": env.get("CUDA_VISIBLE_DEVICES"),
            "base_step": plan.checkpoint.step if plan.checkpoint else 0,
            "earlier": {
                name: value for name, value in self._script.facts.items() if name.startswith("keep:") and value
            },
            **given.for_adapters,
            "resuming": self._resume.expected,
            **node.checkpoints.for_probe(),
        }
        command = [*node.settings.command, *(word.replace("${local_rank}", str(slot)) for word in words)]
        return command, with_probe({**env, **given.env}, probe_plan)

    def _cannot_start(self, program: str, error: OSError) -> None:
        problem = f"cannot run {program!r}: {error.strerror}"
        if isinstance(error, FileNotFoundError) and os.path.exists(program):
            problem = f"cannot run {program!r}: its #! line names no program, or ends in a Windows line break"
        if not self._restarts:
            raise UsageError(problem)
        self._finding = Diagnosis(Cause.UNKNOWN, None, problem)

    def _hear(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "fault":
            self._node.warn(f"the probe's hook {message['hook']} failed and is off: {message['error']}")
        self._node.experiment.hear(message, self._restarts)
        self._node.checkpoints.hear(peer, message, self._probes)
        for watcher in self._watchers:
            watcher.hear(peer, message)

    def _over(self) -> bool:
        codes = [leader.code for leader in self._node.processes.leaders]
        if self._node.signals.stopped_by or any(codes):
            return True
        if None not in codes:
            self._probes.drain()  # NaN in the very last step is still a failure
            findings = (self._node.loop.guard(watcher.last_look) for watcher in self._watchers)
            self._finding = next(filter(None, findings), None)
            return True
        for watcher in self._watchers:
            self._finding = self._finding or self._node.loop.guard(partial(watcher.look, time.monotonic()))
        return self._finding is not None

    def _culprit_known(self) -> bool:
        if self._finding or self._node.signals.stopped_by:
            return True
        self._probes.drain()
        all_ended = all(leader.code is not None for leader in self._node.processes.leaders)
        return all_ended or diagnose(Evidence(self._exits())).rank is not None

    def _saving(self) -> bool:
        return self._node.checkpoints.writing.worth_waiting_for(time.monotonic())

    def _end(self) -> None:
        node = self._node
        if survivors := self._shutdown.run():
            node.warn(f"processes {survivors} outlived SIGKILL; they are stuck in a driver or a file system")
        self._probes.drain()
        self._port.release()
        node.loop.run_until(lambda: self._output_finished() or node.signals.stopped_by, tick=0.01)
        node.loop.run_until(self._output_finished, 2, tick=0.01)

    def _output_finished(self) -> bool:
        return all([output.finish() for output in self._outputs])  # noqa: C419 - each must be asked

    def _exits(self) -> tuple[Exit, ...]:
        until = self._shutdown.began_at
        return tuple(
            exit
            for leader, output in zip(self._node.processes.leaders, self._outputs, strict=False)
            for exit in exits_under(leader, self._probes.peers, output.tail, until)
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

    def _let_watchers_revise(self) -> None:
        self._probes.drain()
        if self._node.signals.stopped_by or not (first := self._diagnosis()):
            return
        revised = first
        for watcher in self._watchers:
            revised = self._node.loop.guard(partial(watcher.revise, revised)) or revised
        if revised is not first:
            self._finding = revised

    def _gather(self) -> Evidence:
        node, steps = self._node, self._probes.steps
        diagnosis = self._diagnosis()
        self._proof.conclude()
        node.checkpoints.end_attempt(finished=all(leader.code == 0 for leader in node.processes.leaders))
        node.loop.run_until(lambda: not node.checkpoints.checker.busy or node.signals.stopped_by)
        node.loop.run_until(lambda: not node.checkpoints.checker.busy or node.signals.hurry, GRACE)
        return Evidence(
            exits=diagnosis.evidence.exits if diagnosis else self._exits(),
            step=node.checkpoints.base_step + steps,
            trained=steps > 0,
            script=self._probes.script(),
            checkpoints=node.checkpoints.good(),
            spare_bytes=node.checkpoints.spares.releasable_bytes(),
            finding=self._finding,
        )

    def _with_file_examined(self, exit: Exit) -> Exit:
        if not (exit.error and "loading" in exit.error.facts):
            return exit
        path = exit.error.facts["loading"]
        if path not in self._examined:
            self._examined[path] = damage.examine(self._node.checkpoints.catalog, path, self._node.checkpoints.attempt)
        facts = {**exit.error.facts, **self._examined[path]}
        return replace(exit, error=replace(exit.error, facts=facts))

    # What Signals asks of the running attempt.

    def forward(self, number: signal.Signals) -> None:
        pids = {leader.pid for leader in self._node.processes.leaders if leader.code is None}
        # A shell that traps the signal passes it on by itself, or means to keep it.
        trapping = {leader.slot for leader in self._node.processes.leaders if processes.handles(leader.pid, number)}
        pids |= {peer.pid for peer in self._probes.living_ranks if peer.slot not in trapping}
        handlers = [pid for pid in pids if processes.handles(pid, number)]
        processes.send(handlers, number)
        if not handlers:
            self._node.warn(f"{number.name} was not passed on: no rank handles it, and it would kill them")

    def signal_all(self, number: signal.Signals) -> None:
        processes.send(self._node.processes.alive(), number)

    def resize(self) -> None:
        for output in self._outputs:
            output.resize()
