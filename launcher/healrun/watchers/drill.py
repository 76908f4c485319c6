"""Under `healrun drill`: kills a rank once a checkpoint is good, and stops the job once it has resumed."""

import signal
from dataclasses import dataclass, field

from healrun_policies import Script

from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess
from ..system import processes
from .watcher import AttemptContext, Watcher

_STEPS_TO_PROVE = 3  # the proof of a resume compares the first two


@dataclass
class Drill:
    """What a drill has found so far."""

    began: float  # by the clock that stamps files
    deadline: float
    killed: int | None = None  # the rank
    trained_on: bool = False
    timed_out: bool = False
    script: Script = field(default_factory=Script)
    spare_gpus: int | None = None  # None if the job uses no GPU
    originals: dict[str, str] = field(default_factory=dict)  # where each file that was there before is kept


class DrillWatcher(Watcher):
    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        self._after_the_kill = bool(self.node.drill and self.node.drill.killed is not None)

    def on_message(self, peer: ProbedProcess, message: Message) -> None:
        if self.node.drill and message["kind"] == "original":
            self.node.drill.originals[message["path"]] = message["kept"]

    def poll(self, now: float) -> None:
        drill, node = self.node.drill, self.node
        if not drill:
            return
        if self.probes.steps and not self._after_the_kill:
            drill.script, used = self.probes.script(), node.gpus.in_use()
            drill.spare_gpus = len({*node.gpus.host.given} - {*used, *node.gpus.host.unfit()}) if used else None
        good = node.checkpoints.catalog.good()
        if self._after_the_kill and self.probes.steps >= _STEPS_TO_PROVE:
            drill.trained_on = True
            node.signals.stop(signal.SIGTERM, "as the drill is over")
        elif now > drill.deadline:
            drill.timed_out = True
            node.signals.stop(signal.SIGTERM, "at the drill's deadline")
        elif (
            drill.killed is None and good and good[0].sealed and good[0].origin == "saved" and self.probes.living_ranks
        ):
            victim = max(self.probes.living_ranks, key=lambda rank: rank.best_rank)
            drill.killed = victim.best_rank
            node.console.say(f"drill: step {good[0].step:,} is saved, so rank {drill.killed} is killed now")
            processes.send([victim.pid], signal.SIGKILL)

    def on_success(self) -> None:
        if self.node.drill and self._after_the_kill:
            self.node.drill.trained_on = True
