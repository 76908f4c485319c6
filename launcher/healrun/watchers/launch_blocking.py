"""Keeps CUDA_LAUNCH_BLOCKING from staying on for the rest of a job."""

from healrun_policies import Cause, Diagnosis
from healrun_policies.model.facts import Facts

from ..checkpoints.catalog import Catalog
from .watcher import AttemptContext, Watcher


class LaunchBlockingLimit(Watcher):
    """This watcher ends an attempt whose slow diagnostic setting has done its work. Only a restart turns that off."""

    def __init__(self, context: AttemptContext, catalog: Catalog) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._until = context.plan.switches.diagnose_until

    def poll(self, now: float) -> Diagnosis | None:
        if self._until is None or not self.context.may_intervene:
            return None
        best = self._catalog.best()
        if not (best and best.sealed and best.step > self._until):
            return None
        summary = "the device assert did not come back, and CUDA_LAUNCH_BLOCKING is not to stay on"
        return Diagnosis(Cause.DEVICE_ASSERT, None, summary, facts=Facts(planned=True))
