"""Starts this node's ranks as the plan says."""

import os

from ..job.build import Node
from ..node.requests import Start
from ..system.signals import FORWARDED
from .environment import for_python, rank_environment, with_probe
from .extra_args import ExtraArgs, batch_extra_args
from .logs import Routes
from .output import Output
from .resume_args import ResumeArgs
from .sources import kept_facts
from .standbys import RankCommand

# Anything else may be read while a library is imported, so a change in it needs a cold start.
_VARIABLES_READ_LATE = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"}
_OVERRIDES_READ_LATE = {
    *("find_unused_parameters", "static_graph", "collective_timeout", "workers", "prefetch", "taken_port"),
    *("batch", "accumulation", "expect", "roll_back", "spares", "trust_own_checkpoints"),
}


class CannotStart(Exception):
    """The message says why, for the user."""


class Launcher:
    def __init__(self, node: Node, order: Start, channel: str, resume: ResumeArgs) -> None:
        self.outputs: list[Output] = []
        self._node, self._order, self._channel, self._resume = node, order, channel, resume
        self._plan, self._script = order.state.plan_for(node.cluster.me.name), order.state.script
        self._first_rank = order.state.first_rank(node.cluster.me.id)
        self._ranks: list[tuple[dict[str, str], Routes]] = []

    def start(self, error_files: dict[int, str]) -> None:
        node, order, settings = self._node, self._order, self._node.settings
        if settings.master_port and order.port != settings.master_port and order.state.attempt == 1:
            node.warn(f"port {settings.master_port} is taken, so the ranks meet on a free one")
        node.gpus.before_attempt(
            lambda done, seconds: node.loop.run_until(lambda: node.signals.stopped_by or done(), seconds)
        )
        inherited = {**for_python(os.environ, settings.python), **self._plan.env}
        if gpus := node.gpus.for_probe(self._plan):
            inherited["CUDA_VISIBLE_DEVICES"] = ",".join(gpus["names"].values())
        assignment = order.state.assignment_of(node.cluster.me.id)
        envs = (
            [rank_environment(settings, inherited, order, assignment.id, n) for n in range(assignment.ranks)]
            if assignment
            else []
        )
        routes = node.logs.route(envs) if envs else []
        self._ranks = [
            (inherited if settings.starts_own_ranks else env, route) for env, route in zip(envs, routes, strict=True)
        ]
        node.standbys.mind_edits(node.experiment.stamps())
        warm = 0
        try:
            for slot, (env, _) in enumerate(self._ranks):
                error_files[self._first_rank + slot] = env.get("TORCHELASTIC_ERROR_FILE", "")
                warm += self._start_rank(slot)
        finally:
            node.standbys.close()
        if warm:
            node.journal.write("standbys", called_up=warm)

    def standby_commands(self) -> dict[int, RankCommand]:
        """A standby must not speak on the running attempt's channel."""
        return {slot: self._command(slot, channel=f"{self._channel}-none") for slot in range(len(self._ranks))}

    def _start_rank(self, slot: int) -> bool:
        """Returns whether a standby became the rank."""
        node, recipe = self._node, self._command(slot)
        standby = node.standbys.activate(slot, recipe)
        if not standby and node.standbys.needs_imports(slot, recipe.setting):
            recipe = self._command(slot, note_imports=os.getpid())
        output = standby.output if standby else Output(node.console, recipe.routes)
        self.outputs.append(output)
        try:
            command, streams = [*recipe.command, *recipe.args], (output.stdout, output.stderr)
            node.processes.adopt(
                standby.process
                if standby
                else node.processes.spawn(command, recipe.env, *streams, recipe.cpus, recipe.ignored)
            )
        except OSError as error:
            raise CannotStart(_why_not(recipe.command[0], error)) from None
        finally:
            output.start(recipe.routes)
        return standby is not None

    def _command(self, slot: int, **for_probe: object) -> RankCommand:
        node, plan, rendezvous = self._node, self._plan, self._node.settings.rendezvous
        env, routes = self._ranks[slot]
        given = ExtraArgs(plan.args, {}, plan.options)
        given += batch_extra_args(plan, node.settings.batch_args, self._script)
        given += self._resume.for_rank(self._first_rank + slot)
        args = [word.replace("${local_rank}", str(slot)) for word in (*node.settings.args, *given.args)]
        # Under torchrun, a script may name the static endpoint as its own store.
        endpoint = {"taken_port": rendezvous.port} if rendezvous and rendezvous.backend == "static" else {}
        probe_plan = {
            "job": node.job,
            "token": node.token,
            "channel": self._channel,
            "slot": slot,
            "rank": self._first_rank + slot,
            "port": self._order.port,
            "eager": self._order.state.attempt > 1,
            "overrides": {**endpoint, **plan.overrides},
            "options": given.options_by_program(self._script),
            "gpus": node.gpus.for_probe(plan),
            "visible": env.get("CUDA_VISIBLE_DEVICES"),
            "base_step": plan.checkpoint.step if plan.checkpoint else 0,
            "earlier": kept_facts(self._script),
            **given.for_adapters,
            "resuming": self._resume.expected,
            **node.checkpoints.for_probe(),
            **(
                {"drill": {"began": node.drill.began, "folder": f"{node.journal.folder}/before-drill"}}
                if node.drill
                else {}
            ),
            **for_probe,
        }
        setting = (
            {name: value for name, value in env.items() if name not in _VARIABLES_READ_LATE},
            {name: value for name, value in plan.overrides.items() if name not in _OVERRIDES_READ_LATE},
            probe_plan["gpus"],
            plan.args,
        )
        # SLURM may send its warning to every process. A shell could not trap a signal that it finds ignored.
        ignored = FORWARDED if node.allocation and node.settings.runs_python else ()
        env = with_probe({**env, **given.env}, probe_plan)
        return RankCommand(setting, node.settings.command, args, env, routes, node.cpus[slot], ignored)


def _why_not(program: str, error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and os.path.exists(program):
        return f"cannot run {program!r}: its #! line names no program, or ends in a Windows line break"
    return f"cannot run {program!r}: {error.strerror}"
