"""Has the standbys started once the job trains."""

from collections.abc import Callable, Mapping

from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess
from ..ranks.standbys import RankCommand
from .watcher import AttemptContext, Watcher

_SECONDS_AFTER_FIRST_STEP = 1.5  # the first steps are slow enough without them
_SECONDS_BETWEEN_LOOKS = 0.5


class StandbyStarter(Watcher):
    def __init__(self, context: AttemptContext, recipes: Callable[[], Mapping[int, RankCommand]]) -> None:
        super().__init__(context)
        self._commands = recipes
        self._next_look: float | None = None

    def on_message(self, peer: ProbedProcess, message: Message) -> None:
        self.node.standbys.on_message(peer, message, self.node.experiment.stamps)
        if message["kind"] == "step" and self._next_look is None and self.context.may_intervene:
            self._next_look = message["at"] + _SECONDS_AFTER_FIRST_STEP

    def poll(self, now: float) -> None:
        if self._next_look is not None and now >= self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self.node.standbys.start_missing(self._commands)
