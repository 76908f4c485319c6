"""Tells the job's story as it goes: in full to the journal, in a few lines to the console."""

import os
import signal
import socket
from collections.abc import Sequence
from dataclasses import asdict

import psutil

from healrun_policies import Cause, Checkpoint, Diagnosis, Evidence, Plan
from healrun_policies.decide import Decision
from healrun_policies.units import plural

from ..record import text
from ..record.report import Report
from .node import Node


class Story:
    def __init__(self, node: Node, command: Sequence[str]) -> None:
        self._node, self._write, self._say = node, node.journal.write, node.console.say
        self._write(
            "job",
            id=node.job,
            command=list(command),
            folder=os.getcwd(),
            host=socket.gethostname(),
            pid=os.getpid(),
            process_started=psutil.Process().create_time(),
        )
        logs, count = node.settings.logs, node.settings.ranks
        where = f"; logs in {node.logs.folder}" if node.logs.folder and (logs.redirects or logs.tee) else ""
        what = os.path.basename(node.settings.command[0]) if node.settings.starts_own_ranks else plural(count, "rank")
        self._say(f"starting {what} as job {node.job}{where}")
        for name in "TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_HEALTH_CHECK_PORT":
            if os.environ.get(name, "0") != "0":
                node.warn(f"{name} is set, but healrun does not run that server of torchrun's")

    @property
    def _report(self) -> Report:
        return self._node.journal.report

    def attempt_begins(self, number: int, plan: Plan) -> None:
        self._write("attempt", number=number, world_size=plan.world_size)
        self._node.console.flush(1)  # so that our lines come before the ranks'

    def attempt_ended(self, evidence: Evidence, world_size: int) -> None:
        self._write("attempt_end", step=evidence.step, world_size=world_size)

    def failure(self, diagnosis: Diagnosis) -> None:
        self._write(
            "diagnosis",
            cause=diagnosis.cause,
            rank=diagnosis.rank,
            summary=diagnosis.summary,
            place=diagnosis.place,
            shown_by=diagnosis.shown_by,
            facts=dict(diagnosis.facts),
        )
        self._say(text.failure(self._report["attempts"][-1]))

    def decision(self, decision: Decision, checkpoint: Checkpoint | None, pinned: str | None) -> None:
        self._write("remedies", remedies=[asdict(remedy) for remedy in decision.remedies], pinned=pinned)
        *cures, start = self._report["attempts"][-1]["remedy_details"]
        self._say(*map(text.remedy, cures))
        wait = f" in {start['wait']:g} s" if start["wait"] else ""
        if checkpoint:
            step = f"step {checkpoint.step:,}, checked" if checkpoint.step else "which this job did not write"
            self._say(f"resuming{wait} from {text.short(checkpoint.path)} ({step})")
        else:
            self._say(f"no good checkpoint was saved, so the job is restarted from zero{wait}")

    def stopped(self, number: signal.Signals, checkpoint: Checkpoint | None) -> None:
        attempts = self._report["attempts"]
        if number != signal.SIGINT and attempts and not attempts[-1]["cause"]:
            self._write("diagnosis", cause=Cause.PREEMPTED, rank=None, summary=f"healrun got {number.name}")
        self.end("stopped", f"by {number.name}", "", checkpoint)

    def end(self, outcome: str, reason: str = "", fix: str = "", checkpoint: Checkpoint | None = None) -> None:
        if checkpoint or outcome != "succeeded":
            self._write("checkpoint", **(asdict(checkpoint) if checkpoint else {"path": None}))
        self._write("end", outcome=outcome, reason=reason, fix=fix)
        self._say(*text.closing(self._report))
