"""Has the standbys started once the job trains."""

from healrun_policies.diagnosis.signatures import compile_patterns

from ..probe.protocol import messages
from ..probe.protocol.messages import Message
from ..ranks.probed_process import ProbedProcess
from ..ranks.sources import Sources
from ..ranks.standbys import Standbys
from .watcher import AttemptContext, Watcher

_SECONDS_AFTER_FIRST_STEP = 1.5  # the first steps are slow enough without them
_SECONDS_BETWEEN_STARTS = 0.5


class StandbyStarter(Watcher):
    """This watcher collects each rank's list of imports, and keeps a standby starting for each rank that lacks one."""

    def __init__(self, context: AttemptContext, standbys: Standbys, sources: Sources) -> None:
        super().__init__(context)
        self._standbys = standbys
        self._sources = sources
        self._next_start: float | None = None
        self._are_wanted = context.may_intervene and not context.plan.switches.no_standbys

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        match message:
            case messages.Imports():
                self._standbys.note_imports(process.slot, message)
            case messages.ImportsEnd():
                self._standbys.note_end_of_imports(process.slot, message, self._sources.stamps())
            case messages.Step() if self._next_start is None and self._are_wanted:
                self._next_start = message.at + _SECONDS_AFTER_FIRST_STEP

    def poll(self, now: float) -> None:
        if self._next_start is not None and now >= self._next_start:
            self._next_start = now + _SECONDS_BETWEEN_STARTS
            self._standbys.start_missing()
            compile_patterns()
