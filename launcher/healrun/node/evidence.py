"""Gathers what this node knows of an attempt that has ended."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from healrun_policies import Cause, Diagnosis, Evidence, Exit
from healrun_policies.diagnosis.diagnose import diagnose
from healrun_policies.model.facts import Facts

from ..checkpoints import damage
from ..checkpoints.checker import Checker
from ..checkpoints.tracker import Tracker
from ..ranks.group import RankGroup
from ..ranks.shutdown import GRACE
from ..system.event_loop import EventLoop
from ..system.signals import Signals

_STEPS_TO_HEED_A_WARNING = 2  # a script that trains on for longer after saving has not stopped because of it


@dataclass(frozen=True)
class Outcome:
    """This is how an attempt has ended on this node. Times are on the node's own clock."""

    evidence: Evidence = field(default_factory=Evidence)
    found_at: float | None = None  # when a watcher ended it, if one did
    ranks: tuple[int, ...] = ()
    world_size: int = 0
    completed: bool = False  # the ranks all came to their end by themselves
    ended_on_warning: bool = False  # they saved and ended after a USR1 or USR2


class EvidenceCollector:
    """The collector puts the ranks' exits together with the state of their checkpoints."""

    def __init__(self, ranks: RankGroup, tracker: Tracker, wait_for_checks: Callable[[], None], alone: bool) -> None:
        self._ranks = ranks
        self._probes = ranks.probes
        self._tracker = tracker
        self._wait_for_checks = wait_for_checks
        self._alone = alone  # the job has no other node
        self._examined: dict[str, Facts] = {}  # by path

    def diagnosis(self, finding: Diagnosis | None) -> Diagnosis | None:
        """Return why the attempt failed, from what is known so far, or None if it has not."""
        exits = self._exits()
        if not (finding or any(exit.code for exit in exits)):
            return None
        return diagnose(Evidence(exits, trained=self._probes.steps > 0, finding=finding))

    def collect(self, finding: Diagnosis | None, found_at: float | None) -> Outcome:
        """Call this once the ranks are gone. It waits until their last checkpoints have been checked."""
        tracker = self._tracker
        probes = self._probes
        exits = self._exits()
        all_exited_0 = all(code == 0 for code in self._ranks.codes)
        if all_exited_0 and self._alone:
            tracker.seal_all()
        for saved in tracker.catalog.checkpoints[-1:] if self._ranks.heeded_a_signal else ():
            tracker.catalog.note_stopped_there(saved)
        tracker.end_attempt(self._ranks.spec.job, failed=not self._ranks.completed)
        self._wait_for_checks()
        evidence = Evidence(
            exits=exits,
            step=tracker.base_step + probes.steps,
            trained=probes.steps > 0,
            script=probes.script(),
            spare_bytes=tracker.backups.releasable_bytes(),
            finding=finding,
        )
        ended_on_warning = self._ended_on_warning(evidence.step)
        if ended_on_warning and any(exit.code for exit in exits) and diagnose(evidence).known.deliberate:
            heeded = Diagnosis(Cause.PREEMPTED, None, "the script ended on a warning signal")
            evidence = replace(evidence, finding=heeded)
        return Outcome(
            evidence,
            found_at,
            ranks=tuple({*self._ranks.launch.error_files, *(rank.best_rank for rank in probes.ranks)}),
            world_size=max((rank.world_size or 0 for rank in probes.ranks), default=0),
            completed=self._ranks.completed,
            ended_on_warning=ended_on_warning,
        )

    def _exits(self) -> tuple[Exit, ...]:
        exits = self._ranks.exits()
        return exits if self._probes.steps else tuple(map(self._with_file_examined, exits))

    def _with_file_examined(self, exit: Exit) -> Exit:
        if not (exit.error and (path := exit.error.known.loading)):
            return exit
        if path not in self._examined:
            given = exit.error.known.loading_given
            self._examined[path] = damage.examine(self._tracker.catalog, path, self._tracker.attempt, given)
        return replace(exit, error=replace(exit.error, facts={**exit.error.facts, **self._examined[path]}))

    def _ended_on_warning(self, last_step: int) -> bool:
        if self._ranks.steps_at_warning is None:
            return False
        tracker = self._tracker
        warned_at = tracker.base_step + self._ranks.steps_at_warning
        saves = [saved.step for saved in tracker.catalog.checkpoints if saved.attempt == tracker.attempt]
        due = min((step for step in saves if step >= warned_at), default=warned_at)
        return last_step <= due + _STEPS_TO_HEED_A_WARNING


def wait_for_checks(checker: Checker, loop: EventLoop, signals: Signals) -> None:
    """After a stop signal the checks get only a few seconds more."""
    signals.wait(until=lambda: not checker.busy)
    loop.run_until(lambda: not checker.busy or signals.hurry, GRACE)
