"""Decides, on the leader, whether the next attempt is replayed to a state that the ranks have handed over."""

from collections.abc import Sequence
from dataclasses import replace

from healrun_policies import Cause, Diagnosis, Remedy, Script, Stop
from healrun_policies.planning import rescue

from ..checkpoints import formats
from ..checkpoints.catalog import Catalog
from ..checkpoints.model import FlawKind, Origin, SavedCheckpoint
from ..node.current_job import CurrentJob
from ..node.state import JobState
from ..ranks.resume_args import ResumeArgs
from ..record.warnings import Warn
from ..settings import Settings
from ..system.text import short
from ..template import Template
from ..watchers.drill import Drill
from . import files
from .drill import say_why_no_rescue


def is_made_for_resuming(saved: SavedCheckpoint) -> bool:
    is_inexact = saved.framework and saved.framework.inexact
    return saved.origin is Origin.SAVED and saved.holds_all_state and not is_inexact


def is_a_base(saved: SavedCheckpoint, template: Template | None, script: Script) -> bool:
    """Tell whether a replay can be counted on to start from this checkpoint, so that the log before it may go."""
    return is_made_for_resuming(saved) and ResumeArgs(saved, template, script).is_in_sight(script)


class RescuePlanner:
    """The planner looks at what an attempt has left in the job's record, and adds a replay to the next one's plan."""

    def __init__(self, job: CurrentJob, catalog: Catalog, settings: Settings, warn: Warn, drill: Drill | None) -> None:
        self._drill = drill
        self._job = job
        self._catalog = catalog
        self._settings = settings
        self._warn = warn
        self._failed_at = 0
        self._went_on_from: int | None = None

    def take_stock(self, diagnosis: Diagnosis | None) -> None:
        """After a fault that may have spoilt the state, nothing may replay to it, not even a later --continue."""
        self._job.rescued_step = 0
        self._failed_at = diagnosis.evidence.step if diagnosis else 0
        # Whether the script resumes was a guess. If that was wrong, the other start gets one try.
        self._went_on_from = diagnosis.known.went_on_from if diagnosis and self._went_on_from is None else None
        if diagnosis is None:  # the job has succeeded
            files.drop_all(self._record)
        elif self._went_on_from is None and (why := rescue.why_spoilt(diagnosis)):
            is_explained = diagnosis.cause == Cause.RESCUE_REFUSED or diagnosis.known.not_resumed
            if not is_explained and files.first_logged(self._record, self._log):
                self._decline(why)
            files.drop_logs(self._record)
        elif states := files.newest_states(self._record, self._log):
            replayed = self._job.state.plan.switches.replay
            self._job.rescued_step = rescue.progress(replayed, states[0].step)
            self._catalog.seal(self._job.state.attempt, before=states[0].step)

    def add_replay(self, state: JobState, remedies: Sequence[Remedy]) -> tuple[JobState, tuple[Remedy, ...]]:
        """`state` is the next attempt's, and the last of the remedies is its start."""
        replay = self._replay(state, remedies)
        files.drop_logs(self._record, but_for=self._log if replay else None)
        if not replay:
            return state, tuple(remedies)
        plan = replace(state.plan, remedies=(*state.plan.remedies, replay))
        return replace(state, plan=plan), (*remedies[:-1], replay, remedies[-1])

    def with_refusal(self, stop: Stop, diagnosis: Diagnosis) -> Stop:
        """A script that has had to resume because its replay was refused, and could not, can be mended either way."""
        if diagnosis.known.not_resumed and not self._job.state.plan.switches.replay:
            for before in self._job.reporter.attempts[-2:-1]:
                if before["cause"] == Cause.RESCUE_REFUSED:
                    other_way = f"Or mend what ended attempt {before['number']}: {before['summary']}"
                    return replace(stop, fix=f"{stop.fix}. {other_way}")
        return stop

    @property
    def _record(self) -> str:
        return str(self._job.reporter.folder)

    @property
    def _log(self) -> int:
        return rescue.log_of(self._job.state.plan, self._job.state.attempt)

    def _replay(self, state: JobState, remedies: Sequence[Remedy]) -> Remedy | None:
        first = files.first_logged(self._record, self._log)
        if first is None or rescue.RESCUE in self._settings.limits.disabled:
            return None
        states = files.newest_states(self._record, self._log)
        best = self._catalog.best_candidate()
        sure_base = best.step if best and is_a_base(best, self._settings.resume_arg, state.script) else 0
        if not states:
            return self._decline("no rank has handed over its state") if self._failed_at > sure_base else None
        step = states[0].step
        base = self._choose_base(best, sure_base, first, step)
        if base >= step and self._drill:  # which is there to show a replay
            base = 0
        if base >= step:
            return None  # the checkpoint is as far on
        if first > base + 1:
            return self._decline(f"the step log does not reach back to step {base + 1:,}")
        if why := rescue.why_not_replay(self._job.state.plan, state.plan, remedies):
            return self._decline(why)
        if lost := self._save_not_in_place(base, step, best):
            return self._decline(f"what was saved at step {lost:,} does not stay in place, and a replay saves nothing")
        for each in states:
            if flaw := formats.flaw_in(each.path, saved_whole=True):
                return self._decline(f"{short(each.path)} {flaw.text}")
        return rescue.replay(step, base, self._log)

    def _choose_base(self, best: SavedCheckpoint | None, sure_base: int, first_logged: int, step: int) -> int:
        """Return the step from which the script is expected to go on: that of the best checkpoint, or 0."""
        if not best or self._went_on_from == 0:
            return 0
        has_no_other_start = self._went_on_from or first_logged > 1
        is_worth_a_try = is_made_for_resuming(best) and best.step < step
        return best.step if has_no_other_start or is_worth_a_try else sure_base

    def _save_not_in_place(self, base: int, step: int, best: SavedCheckpoint | None) -> int | None:
        """Return the step of a save that is about to be set aside, or to give way to the best checkpoint."""
        put_back = {name for file in best.sound_files if not file.optional for name in file.names} if best else set()
        # The save at the rescued step is made again.
        between = (saved for saved in self._catalog.checkpoints if base < saved.step < step and saved is not best)
        for saved in (saved for saved in between if not best or saved.step >= best.step):
            flaw = self._catalog.flaw_of(saved)
            if (flaw and flaw.kind is not FlawKind.GONE) or any(file.path in put_back for file in saved.files):
                return saved.step
        return None

    def _decline(self, why: str) -> Remedy | None:
        say_why_no_rescue(f"no step is rescued: {why}", self._warn, self._drill)
        return None
