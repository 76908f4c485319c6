"""Has the standbys started once the job trains."""

from collections.abc import Callable, Mapping

from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess
from ..ranks.standbys import RankCommand
from .watcher import AttemptContext, Watcher

_SECONDS_AFTER_FIRST_STEP = 1.5  # the first steps are slow enough without them
_SECONDS_BETWEEN_LOOKS = 0.5


class StandbyStarter(Watcher):
    def __init__(self, scene: AttemptContext, recipes: Callable[[], Mapping[int, RankCommand]]) -> None:
        super().__init__(scene)
        self._recipes = recipes
        self._next_look: float | None = None

    def hear(self, peer: ProbedProcess, message: Message) -> None:
        self.node.standbys.hear(peer, message, self.node.experiment.stamps)
        if message["kind"] == "step" and self._next_look is None and self.scene.may_intervene:
            self._next_look = message["at"] + _SECONDS_AFTER_FIRST_STEP

    def look(self, now: float) -> None:
        if self._next_look is not None and now >= self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self.node.standbys.tend(self._recipes)
