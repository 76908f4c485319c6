"""From a diagnosis to a decision: ask the policies in turn, within the budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..model.causes import Cause
from ..model.evidence import Diagnosis
from ..model.history import History
from ..model.plan import Grade, Plan, Remedy
from ..model.policy import Policy, Stop, resume
from ..units import duration
from .replays import FROM_START, can_start_over
from .rungs import checked_rung
from .waits import seconds_waited

# Every built-in ladder ends long before this. It bounds a plug-in's ladder that does not.
MOST_FAILURES_WITHOUT_PROGRESS = 40
RESTART = Remedy("restart", Grade.EXACT, "there is no good checkpoint to resume from", lasting=False)


@dataclass(frozen=True)
class Limits:
    """These are the user's limits on what healrun may do to a job."""

    max_restarts: int | None = None
    strict: bool = False
    disabled: frozenset[str] = frozenset()  # the names of remedies
    max_wait: float = 3600  # seconds without progress, for something outside the job

    def forbid(self, remedies: Sequence[Remedy]) -> str | None:
        """Return why these remedies may not be applied."""
        if off := [remedy.name for remedy in remedies if remedy.name in self.disabled]:
            return f"--disable forbids {', '.join(off)}"
        altering = [remedy.name for remedy in remedies if remedy.grade == Grade.ALTERING]
        if self.strict and altering:
            return f"--strict forbids {', '.join(altering)}: it would alter the experiment"
        return None

    def has_two_restarts(self, history: History) -> bool:
        return self.max_restarts is None or history.restarts + 2 <= self.max_restarts

    def spent(self, history: History) -> Stop | None:
        if self.max_restarts is not None and history.restarts >= self.max_restarts:
            reason = f"--max-restarts {self.max_restarts} allows no further restart"
            return Stop(reason, "raise --max-restarts, or leave it out")
        if len(history.recent) >= MOST_FAILURES_WITHOUT_PROGRESS:
            return Stop(f"{len(history.recent) + 1} attempts in a row failed with no new checkpoint")
        return None


@dataclass(frozen=True)
class Decision:
    """A decision is either the remedies for the next attempt, or a reason to stop."""

    remedies: tuple[Remedy, ...] = ()
    stop: Stop | None = None
    warnings: tuple[str, ...] = ()


def decide(
    diagnosis: Diagnosis, plan: Plan, history: History, policies: Mapping[str, Policy], limits: Limits
) -> Decision:
    if diagnosis.cause == Cause.RESCUE_REFUSED:  # the restart that was granted is made after all
        return Decision((next_start(diagnosis),))
    decision = _climb(diagnosis, plan, history, policies, limits)
    if (
        decision.stop
        and can_start_over(history)
        and not (limits.spent(history) or limits.forbid([FROM_START, RESTART]))
    ):
        return Decision((FROM_START, RESTART), warnings=decision.warnings)
    if decision.stop and _restart_is_asked_for(diagnosis, history, limits):
        decision = Decision((resume(),), warnings=decision.warnings)
    if decision.stop:
        return replace(decision, stop=_with_advice(decision.stop, diagnosis))
    if stop := _has_waited_enough(decision.remedies, diagnosis, history, limits):
        return Decision(stop=stop, warnings=decision.warnings)
    if spent := limits.spent(history):
        fixes = "; ".join(remedy.fix for remedy in decision.remedies if remedy.fix)
        return Decision(stop=replace(spent, fix=fixes or spent.fix), warnings=decision.warnings)
    cure = tuple(remedy for remedy in decision.remedies if remedy.name != "resume")
    start = next_start(diagnosis)
    if why := limits.forbid([start]):
        return Decision(stop=Stop(why), warnings=decision.warnings)
    if start is RESTART and limits.max_restarts is None and (stop := _would_double_results(diagnosis)):
        return Decision(stop=stop, warnings=decision.warnings)
    wait = max(remedy.wait for remedy in decision.remedies)
    return replace(decision, remedies=(*cure, replace(start, wait=wait)))


def next_start(diagnosis: Diagnosis) -> Remedy:
    return resume() if diagnosis.evidence.checkpoints else RESTART


def _with_advice(stop: Stop, diagnosis: Diagnosis) -> Stop:
    advice = diagnosis.known.advice
    if not advice or advice in stop.fix:
        return stop
    return replace(stop, fix=f"{stop.fix}. {advice[0].upper()}{advice[1:]}" if stop.fix else advice)


def _has_waited_enough(
    remedies: Sequence[Remedy], diagnosis: Diagnosis, history: History, limits: Limits
) -> Stop | None:
    for remedy in remedies:
        what = remedy.switches.waits_for
        if what and (seconds := seconds_waited(what, diagnosis, history)) >= limits.max_wait:
            reason = f"healrun has waited {duration(seconds)} for {what}, which is all that --max-wait allows"
            return Stop(reason, remedy.fix)
    return None


def _restart_is_asked_for(diagnosis: Diagnosis, history: History, limits: Limits) -> bool:
    """--max-restarts restarts on any exit code, as under torchrun; but never so as to skip an error."""
    if limits.max_restarts is None or limits.spent(history) or diagnosis.cause not in (Cause.USER_ERROR, Cause.UNKNOWN):
        return False
    return diagnosis.known.deliberate or not diagnosis.evidence.ended_after_a_save


def _would_double_results(diagnosis: Diagnosis) -> Stop | None:
    script = diagnosis.evidence.script.known
    at_the_start = diagnosis.cause in (Cause.PORT_IN_USE, Cause.RENDEZVOUS)
    if script.trains or diagnosis.evidence.step or at_the_start or not script.writes_results:
        return None
    reason = f"it has never trained, and a start from zero could write its output again, as in {script.writes_results}"
    return Stop(reason, "if the script is safe to run twice, give --max-restarts N")


def _climb(
    diagnosis: Diagnosis, plan: Plan, history: History, policies: Mapping[str, Policy], limits: Limits
) -> Decision:
    warnings: list[str] = []
    for name, policy in policies.items():
        try:
            for remedies in map(checked_rung, policy(diagnosis, plan, history) or ()):
                if isinstance(remedies, Stop):
                    return Decision(stop=remedies, warnings=tuple(warnings))
                # "resume" stands for either kind of start here, and which one it is shows only afterwards.
                if why := limits.forbid([remedy for remedy in remedies if remedy.name != "resume"]):
                    warnings.append(why)
                elif remedies:
                    return Decision(remedies, warnings=tuple(warnings))
        except Exception as error:  # a plug-in's bug must not cost the job
            warnings.append(f"the policy {name} failed and was passed over: {error!r}")
    return Decision(stop=Stop(f"no remedy is left for {diagnosis.cause}"), warnings=tuple(warnings))
