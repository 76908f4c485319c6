"""Checks the batch that the script really trains with."""

from dataclasses import replace

from healrun_policies import Diagnosis
from healrun_policies.model.facts import Facts
from healrun_policies.planning.batch import unmet_expectation

from .watcher import AttemptContext, Watcher

_STEPS_TO_BE_SURE = 4  # a GradScaler skips some of the first steps, which looks like accumulation


class BatchCheck(Watcher):
    """This watcher ends an attempt in which a remedy that changed the batch did not take effect as it was graded."""

    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        self._done = not context.plan.switches.expect

    def poll(self, now: float) -> Diagnosis | None:
        if self._done or self.probes.steps < _STEPS_TO_BE_SURE:
            return None
        self._done = True
        self.probes.drain()
        unmet = unmet_expectation(self.context.plan, self.probes.facts)
        if not unmet:
            return None
        # The failure that called for the remedy still stands, so its ladder is asked again.
        failures = [f for f in self.context.history.earlier if any(r.switches.expect for r in f.remedies)]
        if not failures:
            return None  # it has held for a hundred attempts
        cured = failures[-1].diagnosis
        summary = f"the last remedy did not take effect as graded: {unmet}"
        found = replace(cured, summary=summary, shown_by="", place="")
        return self.context.unless_last_attempt(found.with_facts(Facts(misgraded=unmet, planned=True, proof="")))
