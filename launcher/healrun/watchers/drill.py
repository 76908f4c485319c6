"""Carries out `healrun drill` inside a job."""

import signal
from dataclasses import dataclass, field

from healrun_policies import Script

from ..checkpoints.catalog import Catalog
from ..checkpoints.model import Origin
from ..cluster.cluster import Cluster
from ..cluster.topics import Broadcast
from ..gpus.assignment import Gpus
from ..probe.protocol.messages import Compared, KeptOriginal, Message
from ..probe.protocol.objects import is_url
from ..ranks.probed_process import ProbedProcess
from ..record.report import Report, empty_report
from ..system import processes
from ..system.console import Console
from ..system.signals import Signals
from .watcher import AttemptContext, Watcher

_STEPS_TO_PROVE = 3  # the check of a resume compares the first two


@dataclass(frozen=True)
class DrillNews:
    """This is what one node has found, for all to know. The fields are those of a Drill."""

    killed: int | None = None
    trained_on: bool = False
    timed_out: bool = False
    loaded_in: int = 0
    comparisons: tuple[bool, ...] = ()
    script: Script | None = None
    spare_gpus: int | None = None
    spare_nodes: int | None = None
    objects: dict[str, str] = field(default_factory=dict)
    stop: str = ""  # why every node is to stop now


DRILL_NEWS = Broadcast("drill", DrillNews)


@dataclass
class Drill:
    """This holds what a drill has found so far. Apart from the files and `no_rescue`, it is the same on every node."""

    began: float  # by the clock that stamps files
    deadline: float
    kill_at: int | None = None  # the step, under --rescue. Otherwise it waits for a checkpoint
    report: Report = field(default_factory=empty_report)  # the job's, once that has begun
    killed: int | None = None  # the rank
    trained_on: bool = False
    timed_out: bool = False
    loaded_in: int = 0  # the last attempt in which a rank loaded a checkpoint
    comparisons: tuple[bool, ...] = ()  # whether each step after a rescue gave the state that it had given before
    no_rescue: str = ""  # the first reason that this node has given for there being none
    script: Script = field(default_factory=Script)
    spare_gpus: int | None = None  # on the node that has the fewest; None if the job uses no GPU
    spare_nodes: int = 0
    files: dict[str, str] = field(default_factory=dict)  # where this node keeps each that was there before
    objects: dict[str, str] = field(default_factory=dict)  # the same in buckets, which all nodes share
    leads: bool = False  # this node, at the end

    def hear(self, signals: Signals, news: DrillNews) -> None:
        self.killed = self.killed if news.killed is None else news.killed
        self.trained_on |= news.trained_on
        self.timed_out |= news.timed_out
        self.loaded_in = max(self.loaded_in, news.loaded_in)
        self.comparisons += news.comparisons
        self.script = news.script or self.script
        self.spare_gpus = min((each for each in (self.spare_gpus, news.spare_gpus) if each is not None), default=None)
        self.spare_nodes = self.spare_nodes if news.spare_nodes is None else news.spare_nodes
        self.objects = news.objects | self.objects  # a later copy is of what the drill itself wrote
        if news.stop:
            signals.stop(signal.SIGTERM, news.stop)


class DrillWatcher(Watcher):
    """On the last node this kills a rank once a checkpoint is good. On the first it stops the job once that resumes."""

    def __init__(
        self,
        context: AttemptContext,
        drill: Drill,
        cluster: Cluster,
        nodes: list[str],
        catalog: Catalog,
        gpus: Gpus,
        console: Console,
    ) -> None:
        super().__init__(context)
        self._drill = drill
        self._cluster = cluster
        self._nodes = nodes  # those that have ranks
        self._catalog = catalog
        self._gpus = gpus
        self._console = console
        self._is_first = nodes[0] == cluster.me.id
        self._after_the_kill = drill.killed is not None
        self._script: Script | None = None  # these two are read while the ranks live
        self._spare_gpus: int | None = None

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        if isinstance(message, Compared):
            self._tell(DrillNews(comparisons=(message.is_same,)))
        if not (isinstance(message, KeptOriginal) and message.for_drill):
            return
        if is_url(message.path):
            self._tell(DrillNews(objects={message.path: message.kept}))
        else:
            self._drill.files.setdefault(message.path, message.kept)

    def poll(self, now: float) -> None:
        if self.probes.steps and not self._after_the_kill:
            self._script = self.probes.script() if self._is_first else None
            used = self._gpus.in_use()
            host = self._gpus.host
            self._spare_gpus = len({*host.given} - {*used, *host.unfit()}) if used else None
        if self._is_first and self._after_the_kill and self.probes.steps >= self._steps_to_prove:
            self._tell(DrillNews(trained_on=True, stop="as the drill is over"))
        elif now > self._drill.deadline:
            self._tell(DrillNews(timed_out=True, stop="at the drill's deadline"))
        elif self._drill.killed is None and self._nodes[-1] == self._cluster.me.id:
            self._kill_when_due()

    def on_success(self) -> None:
        if self._is_first and self._after_the_kill:
            self._tell(DrillNews(trained_on=True))

    def on_end(self) -> None:
        attempt = self._drill.report["attempts"][-1]
        spares = self._cluster.present.keys() - set(self._nodes)
        news = DrillNews(
            loaded_in=attempt["number"] if attempt["resumed_from"] else 0,
            script=self._script,
            spare_gpus=self._spare_gpus,
            spare_nodes=len(spares) if self._cluster.leading else None,
        )
        self._tell(news)

    @property
    def _steps_to_prove(self) -> int:
        if self._drill.kill_at is None:
            return _STEPS_TO_PROVE
        replay = self.context.plan.switches.replay
        return self._drill.kill_at + 2 - replay["base"] if replay else 0

    def _why_due(self) -> str | None:
        if kill_at := self._drill.kill_at:
            has_come = all(rank.steps >= kill_at for rank in self.probes.living_ranks)
            return f"step {kill_at:,} is reached" if has_come else None
        best = self._catalog.best()
        return f"step {best.step:,} is saved" if best and best.sealed and best.origin is Origin.SAVED else None

    def _kill_when_due(self) -> None:
        if self.probes.living_ranks and (why := self._why_due()):
            victim = max(self.probes.living_ranks, key=lambda rank: rank.best_rank)
            self._tell(DrillNews(killed=victim.best_rank))
            self._console.say(f"drill: {why}, so rank {victim.best_rank} is killed now")
            processes.send([victim.pid], signal.SIGKILL)

    def _tell(self, news: DrillNews) -> None:
        self._cluster.broadcast(DRILL_NEWS, news, here_too=True)
