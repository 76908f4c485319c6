"""Follows a replay, keeps the step log short, and has the survivors hand over their state before they are stopped."""

import time
from functools import partial

from healrun_policies import Cause, Diagnosis
from healrun_policies.planning import rescue

from ..checkpoints.model import SavedCheckpoint
from ..checkpoints.tracker import Tracker
from ..probe.protocol.counters import Counter
from ..probe.protocol.messages import HandedOver, HandingOver, Message, NoRescue, Refused, Rescued
from ..probe.protocol.planned_stop import SAVE_FIRST
from ..probe.protocol.rescue import ASKED, RELEASED
from ..ranks.probed_process import ProbedProcess
from ..ranks.spec import LaunchSpec
from ..record.journal import Journal
from ..settings import Settings
from ..system.console import Console
from ..system.disk import Worker
from ..system.event_loop import EventLoop
from ..system.signals import Signals
from ..watchers.drill import Drill
from ..watchers.watcher import AttemptContext, Watcher
from . import files
from .drill import say_why_no_rescue
from .planner import is_a_base, is_made_for_resuming

_SECONDS_BETWEEN_LINES = 10.0  # on a replay's progress
_SECONDS_TO_ANSWER = 2.0  # a rank that is frozen, or holds the GIL, never does
_SECONDS_TO_HAND_OVER = 900.0
_TICK = 0.02


class RescueWatcher(Watcher):
    """This watcher is the node's part in a rescue. A rank's refusal ends the attempt."""

    def __init__(
        self,
        context: AttemptContext,
        spec: LaunchSpec,
        tracker: Tracker,
        journal: Journal,
        console: Console,
        loop: EventLoop,
        signals: Signals,
        settings: Settings,
        drill: Drill | None,
    ) -> None:
        super().__init__(context)
        self._spec = spec
        self._tracker = tracker
        self._journal = journal
        self._console = console
        self._loop = loop
        self._signals = signals
        self._settings = settings
        self._say_why_not = partial(say_why_no_rescue, warn=context.warn, drill=drill)
        self._record = str(journal.folder)
        self._log = rescue.log_of(spec.plan, spec.attempt)
        self._replay = spec.plan.switches.replay
        self._refusal: Diagnosis | None = None
        self._rescued: set[ProbedProcess] = set()
        self._is_replaying = self._replay is not None and spec.world.ranks > 0
        self._busy: set[ProbedProcess] = set()
        self._answered: set[ProbedProcess] = set()
        self._problems: list[str] = []
        self._dropped_through = 0
        self._next_line = 0.0
        self._worker = Worker()

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        match message:
            case NoRescue():
                self._say_why_not(f"this job cannot be rescued: {message.reason}")
            case Refused():
                self._refusal = self._refusal or rescue.refusal(message.reason, process.best_rank)
            case Rescued():
                self._note_rescued(process, message.step)
            case HandingOver():
                self._busy.add(process)
            case HandedOver():
                self._busy.discard(process)
                self._answered.update([process] * message.was_asked)
                self._problems += [f"rank {process.best_rank}: {message.problem}"] * bool(message.problem)

    def poll(self, now: float) -> Diagnosis | None:
        if self._replay and self._is_replaying and self.probes.steps:
            self._next_line = self._next_line or now + _SECONDS_BETWEEN_LINES
            # By its first update, it is known what the script has loaded.
            has_updated = any(rank.count(Counter.STEPS) for rank in self.probes.ranks) or not self.probes.facts.trains
            if has_updated and self._has_another_start:
                return rescue.other_start(self._tracker.base_step)
            if now > self._next_line and not self._spec.world.first_rank:
                self._next_line = now + _SECONDS_BETWEEN_LINES
                step = min(self._tracker.base_step + self.probes.steps, self._replay["step"])
                self._console.say(f"replaying: step {step:,} of {self._replay['step']:,}")
        self._drop_what_is_saved()
        return self._refusal

    def on_success(self) -> Diagnosis | None:
        return rescue.refusal("the script ended before the step that was rescued") if self._is_replaying else None

    def inspect(self, diagnosis: Diagnosis) -> Diagnosis:
        if self._has_another_start and (self._refusal or diagnosis.cause in (Cause.BAD_CONFIG, Cause.RESCUE_REFUSED)):
            return rescue.other_start(self._tracker.base_step)
        if self._refusal:
            return self._refusal
        return rescue.in_a_replay(diagnosis) if self._is_replaying and self.probes.steps else diagnosis

    def before_stop(self, cause: Cause | None) -> None:
        ranks = [rank for rank in self.probes.living_ranks if rank.steps]
        is_spoilt = cause is not None and cause not in rescue.HARMLESS
        # A later stage of the command counts its steps anew.
        if is_spoilt or self._is_saved or any(rank.steps_before for rank in ranks):
            return
        for process in self.probes.processes:
            process.set(Counter.ON_SIGTERM, SAVE_FIRST)
            process.set(Counter.RESCUE, ASKED)
        is_stopped = self._signals.stopped_by or cause in (None, Cause.PREEMPTED)
        seconds = self._settings.shutdown_timeout if is_stopped else _SECONDS_TO_HAND_OVER
        heard_by = time.monotonic() + _SECONDS_TO_ANSWER

        def is_awaited(rank: ProbedProcess) -> bool:
            may_yet_answer = rank not in self._answered and time.monotonic() < heard_by
            return not rank.gone_at and (rank in self._busy or may_yet_answer)

        self._loop.run_until(lambda: self._signals.hurry or not any(map(is_awaited, ranks)), seconds, _TICK)
        for rank in ranks:
            rank.set(Counter.RESCUE, RELEASED)

    def on_end(self) -> None:
        if any(rank.steps_before for rank in self.probes.ranks):
            files.drop_logs(self._record)
        if states := files.newest_states(self._record, self._log):
            self._journal.write("handed_over", step=states[0].step, path=states[0].path, files=len(states))
            self._worker.call(partial(files.drop_states, self._record, lambda each: each.step < states[0].step))
        elif self._problems:
            self._say_why_not(f"the state could not be handed over; {self._problems[0]}")

    @property
    def _has_another_start(self) -> bool:
        return bool(self._replay and self.probes.steps and self._tracker.base_step != self._replay["base"])

    @property
    def _is_saved(self) -> bool:
        """Tell whether a framework has saved at this very step, as it does before a planned stop."""
        best = self._tracker.catalog.best_candidate()
        if not (best and best.by_framework and is_made_for_resuming(best)):
            return False
        return best.step >= self._tracker.base_step + self.probes.steps

    def _is_a_base(self, saved: SavedCheckpoint) -> bool:
        if self._tracker.base_step:  # the script has shown that it resumes
            return is_made_for_resuming(saved)
        return is_a_base(saved, self._settings.resume_arg, self._spec.script | self.probes.script())

    def _note_rescued(self, process: ProbedProcess, step: int) -> None:
        self._rescued.add(process)
        if self._is_replaying and self._rescued.issuperset(self.probes.living_ranks):
            self._is_replaying = False
            self._journal.write("rescued", step=step)
            if not self._spec.world.first_rank:
                self._console.say(f"the state of step {step:,} is back, and the training goes on")

    def _drop_what_is_saved(self) -> None:
        """The log stays until the checkpoint after it is good, and so does the last state that was handed over."""
        best = self._tracker.settled_best
        if self._is_replaying or self._spec.drill or not best or best.step <= self._dropped_through:
            return
        self._dropped_through = step = best.step
        if self._is_a_base(best):
            ranks = [rank.best_rank for rank in self.probes.ranks]
            self._worker.start(partial(files.drop_steps, self._record, self._log, ranks, step))
            self._worker.start(partial(files.drop_states, self._record, lambda each: each.step <= step))
