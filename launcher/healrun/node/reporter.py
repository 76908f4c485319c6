"""Tells the job's story as it goes: in full to the journal, in a few lines to the console."""

import os
import socket
from collections.abc import Sequence
from dataclasses import asdict

import psutil

from healrun_policies import Checkpoint, Diagnosis, Remedy
from healrun_policies.units import plural

from ..job.build import Node
from ..record import text
from ..record.report import Report
from ..system.text import short
from .requests import Ending, JobSnapshot, JobState


class JobReporter:
    def __init__(self, node: Node, command: Sequence[str]) -> None:
        self._node, self._write = node, node.journal.write
        self._command = list(command)

    @property
    def _report(self) -> Report:
        return self._node.journal.report

    def _say(self, *lines: str) -> None:
        """Under SLURM all nodes write to one log, where once is enough."""
        cluster = self._node.cluster
        if not self._node.allocation or cluster.leading or not cluster.leader:
            self._node.console.say(*lines)

    def open(self, job: str) -> None:
        node = self._node
        if node.journal.folder:
            return
        node.belong_to(job)
        node.journal.begin(
            node.cluster.me.name,
            id=job,
            command=self._command,
            folder=os.getcwd(),
            host=socket.gethostname(),
            pid=os.getpid(),
            process_started=psutil.Process().create_time(),
            **({"slurm_job": node.allocation.id} if node.allocation else {}),
        )

    def catch_up(self, snapshot: JobSnapshot) -> None:
        self.open(snapshot.state.job)
        self._write("earlier", attempts=snapshot.attempts)
        verb = "carrying on with" if self._node.allocation else "joining"
        self._say(f"{verb} job {snapshot.state.job}, which is at attempt {snapshot.state.attempt}")

    def attempt_begins(self, state: JobState) -> None:
        self.open(state.job)
        if state.attempt == 1:
            self._greet(state)
        if not state.assignment_of(self._node.cluster.me.id):
            self._say(f"this node has no ranks in attempt {state.attempt}, and stands by")
        nodes = [{"name": assignment.name, "ranks": assignment.ranks} for assignment in state.assignments]
        self._write("attempt", number=state.attempt, world_size=state.plan.world_size, nodes=nodes)
        self._node.console.flush(1)  # so that our lines come before the ranks'

    def attempt_ended(self, step: int, world_size: int) -> None:
        if self._report["attempts"] and not self._report["attempts"][-1]["ended"]:
            self._write("attempt_end", step=step, world_size=world_size)

    def failure(self, diagnosis: Diagnosis) -> None:
        if not self._report["attempts"] or self._report["attempts"][-1]["cause"]:
            return
        self._write(
            "diagnosis",
            cause=diagnosis.cause,
            rank=diagnosis.rank,
            summary=diagnosis.summary,
            place=diagnosis.place,
            shown_by=diagnosis.shown_by,
            facts=dict(diagnosis.facts),
        )
        if not diagnosis.known.stopped:  # of which the closing lines speak
            self._say(text.failure(self._report["attempts"][-1]))

    def decision(self, remedies: Sequence[Remedy], checkpoint: Checkpoint | None, pinned: str | None) -> None:
        self._write("remedies", remedies=[asdict(remedy) for remedy in remedies], pinned=pinned)
        *cures, start = self._report["attempts"][-1]["remedy_details"]
        self._say(*map(text.remedy, cures))
        wait = f" in {start['wait']:g} s" if start["wait"] else ""
        if checkpoint:
            step = f"step {checkpoint.step:,}, checked" if checkpoint.step else "which this job did not write"
            self._say(f"resuming{wait} from {short(checkpoint.path)} ({step})")
        else:
            self._say(f"no good checkpoint was saved, so the job is restarted from zero{wait}")

    def refused(self, reason: str) -> None:
        self.open(self._node.job)
        self._write("end", outcome="failed", reason=reason)

    def end(self, ending: Ending, checkpoint: Checkpoint | None) -> None:
        if checkpoint or ending.outcome != "succeeded":
            self._write("checkpoint", **(asdict(checkpoint) if checkpoint else {"path": None}))
        self._write("end", outcome=ending.outcome, reason=ending.reason, fix=ending.fix)
        self._say(*text.closing(self._report))

    def _greet(self, state: JobState) -> None:
        node, logs = self._node, self._node.settings.logs
        where = f"; logs in {node.logs.folder}" if node.logs.folder and (logs.redirects or logs.tee) else ""
        what = plural(state.plan.ranks_asked_for, "rank")
        if node.settings.starts_own_ranks:
            what = os.path.basename(node.settings.command[0])
        if not node.cluster.alone:
            what += f" on {plural(len(state.assignments), 'node')}"
        self._say(f"starting {what} as job {node.job}{where}")
        for name in "TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_HEALTH_CHECK_PORT":
            if os.environ.get(name, "0") != "0":
                node.warn(f"{name} is set, but healrun does not run that server of torchrun's")
