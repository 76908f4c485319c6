"""The loop: plan, attempt, evidence, diagnosis, decision, and round again."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from healrun_policies import Diagnosis, Evidence, Failure, Grade, History, Plan, Script, Stop
from healrun_policies.decide import Decision, decide
from healrun_policies.diagnose import diagnose

from ..record import text
from ..settings import Settings, UsageError
from .attempt import Attempt
from .logs import pass_on_error_file
from .node import Node
from .plug_ins import load_policies
from .request import named_options
from .story import Story


class Job:
    def __init__(self, settings: Settings, command: Sequence[str]) -> None:
        self._node = Node(settings)
        self._story = Story(self._node, command)
        self._policies = load_policies(self._node.warn)
        self._script = Script()

    def run(self) -> int:
        """Returns the exit code."""
        try:
            return self._heal()
        except UsageError as error:
            self._node.journal.write("end", outcome="failed", reason=str(error))
            raise
        finally:
            self._node.close()

    def _heal(self) -> int:
        node, story = self._node, self._story
        history = History()
        plan = node.gpus.first_plan(Plan(node.settings.ranks), may_restart=not node.settings.limits.spent(history))
        while not node.signals.stopped_by:
            story.attempt_begins(history.restarts + 1, plan)
            attempt = Attempt(node, plan, history, self._script)
            evidence = self._remember_script(attempt.run())
            story.attempt_ended(evidence, attempt.world_size)
            if node.signals.stopped_by:
                break
            if not evidence.finding and not any(exit.code for exit in evidence.exits):
                return self._succeed()

            if node.checkpoints.progressed():
                history = history.after_progress()
            diagnosis = node.gpus.reconsider(diagnose(evidence), plan, history)
            story.failure(diagnosis)
            decision = decide(diagnosis, plan, history, self._policies, node.settings.limits)
            for warning in decision.warnings:
                node.warn(warning)
            if stop := decision.stop or self._check_sources():
                return self._fail(diagnosis, stop, attempt)

            history = history.after(Failure(diagnosis, decision.remedies))
            plan = self._apply(decision, plan)
            node.loop.run_until(lambda: node.signals.stopped_by, max(r.wait for r in decision.remedies))
        return self._stop(node.signals.stopped_by)

    def _remember_script(self, evidence: Evidence) -> Evidence:
        """An attempt that dies early has seen less of the script than the ones before it."""
        seen = evidence.script
        options = {(o.program, o.dest, o.flag): o for o in (*self._script.options, *seen.options)}
        script, settings = Script(tuple(options.values()), {**self._script.facts, **seen.facts}), self._node.settings
        self._script = replace(script, named=named_options(settings.batch_args, settings.args, script))
        return replace(evidence, script=self._script)

    def _check_sources(self) -> Stop | None:
        names = ", ".join(map(text.short, self._node.experiment.changed()))
        if names and self._node.settings.limits.strict:
            return Stop(
                f"{names} changed since the job began, and --strict forbids that", "undo the change, or start a new job"
            )
        if names:
            self._node.warn(f"the restart will run with files that changed since the job began: {names}")
        return None

    def _apply(self, decision: Decision, plan: Plan) -> Plan:
        checkpoints, plan = self._node.checkpoints, plan.apply(decision.remedies)
        checkpoint = checkpoints.restore(plan.overrides.get("roll_back"), plan.overrides.get("spares"))
        altering = any(remedy.grade == Grade.ALTERING for remedy in decision.remedies)
        self._story.decision(decision, checkpoint, pinned=checkpoints.pin() if altering else None)
        return replace(plan, checkpoint=checkpoint)

    def _succeed(self) -> int:
        self._node.checkpoints.release_after_success()
        self._story.end("succeeded")
        return 0

    def _fail(self, diagnosis: Diagnosis, stop: Stop, attempt: Attempt) -> int:
        for exit in diagnosis.evidence.exits:
            if exit.rank == diagnosis.rank and exit.rank in attempt.error_files:
                pass_on_error_file(attempt.error_files[exit.rank], exit.code)
        self._story.end("failed", stop.reason, stop.fix, self._node.checkpoints.leave_in_order())
        return 1

    def _stop(self, number: signal.Signals) -> int:
        self._story.stopped(number, self._node.checkpoints.leave_in_order())
        return 128 + number
