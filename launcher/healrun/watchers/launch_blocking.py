"""Ends an attempt whose slow diagnostic setting has done its work, since only a restart turns it off."""

from healrun_policies import Cause, Diagnosis
from healrun_policies.model.facts import Facts

from .watcher import Watcher


class LaunchBlockingLimit(Watcher):
    def poll(self, now: float) -> Diagnosis | None:
        until = self.context.plan.switches.diagnose_until
        good = self.node.checkpoints.catalog.good() if until is not None else []
        if not (good and good[0].sealed and good[0].step > (until or 0) and self.context.may_intervene):
            return None
        summary = "the device assert did not come back, and CUDA_LAUNCH_BLOCKING is not to stay on"
        return Diagnosis(Cause.DEVICE_ASSERT, None, summary, facts=Facts(planned=True))
