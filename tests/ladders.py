"""Plays failures through the real policies, with no process."""

from dataclasses import replace

from healrun.job.plug_ins import load_policies
from healrun_policies import Cause, Checkpoint, Diagnosis, Evidence, Failure, History, Plan, Script
from healrun_policies.planning.decide import Limits, decide

POLICIES = load_policies(print)
MID_RUN = Evidence(step=10, trained=True, checkpoints=(Checkpoint("a.pt", 8),))


def failure(cause, rank=1, place="train.py:1", evidence=MID_RUN, options=(), seen=None, **facts):
    evidence = replace(evidence, script=Script(tuple(options), seen or {}))
    return Diagnosis(Cause(cause), rank, "summary", place=place, facts=facts, evidence=evidence)


class Story:
    def __init__(self, plan=None, policies=POLICIES, **limits):
        self.plan, self.history = plan or Plan(2), History()
        self.policies, self.limits = policies, Limits(**limits)

    def after(self, diagnosis, progress=False):
        """The names of the remedies for this failure, or "stop"."""
        if progress:
            self.history = self.history.after_progress()
        self.decision = decide(diagnosis, self.plan, self.history, self.policies, self.limits)
        assert not any("failed and was passed over" in w and "healrun_policies" in w for w in self.decision.warnings)
        if self.decision.stop:
            return "stop"
        self.history = self.history.after(Failure(diagnosis, self.decision.remedies))
        self.plan = self.plan.apply(self.decision.remedies)
        return "+".join(remedy.name for remedy in self.decision.remedies)

    def until_stop(self, diagnosis):
        rungs = []
        while (rung := self.after(diagnosis)) != "stop":
            rungs.append(rung)
        return rungs
