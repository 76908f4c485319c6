"""Reports the job as it goes: in full to the journal, and in a few lines to the console."""

import os
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from healrun_policies import Checkpoint, Diagnosis, Remedy
from healrun_policies.units import plural

from ..cluster.cluster import Cluster
from ..record import text
from ..record.journal import Journal
from ..system.console import Console
from ..system.text import short
from .requests import Ending
from .state import JobSnapshot, JobState


@dataclass(frozen=True)
class Invocation:
    """This says how healrun was started on this node."""

    command: Sequence[str]
    program: str | None  # the one that starts the ranks, under `healrun exec`
    log_folder: str | None  # if the ranks' output goes to files
    slurm_job: str | None
    continues: bool


class JobReporter:
    """The reporter writes each turn of the job to this node's journal, and says what the user should know of it."""

    def __init__(self, journal: Journal, console: Console, cluster: Cluster, invocation: Invocation) -> None:
        self._journal = journal
        self._write = journal.write
        self._console = console
        self._cluster = cluster
        self._invocation = invocation

    @property
    def attempts(self) -> list[dict[str, Any]]:
        attempts: list[dict[str, Any]] = self._journal.report["attempts"]
        return attempts

    @property
    def folder(self) -> Path | None:
        return self._journal.folder

    def open(self, job: str) -> None:
        if self._journal.folder:
            return
        slurm_job = self._invocation.slurm_job
        self._journal.begin(
            self._cluster.me.name,
            id=job,
            command=list(self._invocation.command),
            folder=os.getcwd(),
            host=socket.gethostname(),
            pid=os.getpid(),
            process_started=psutil.Process().create_time(),
            **({"slurm_job": slurm_job} if slurm_job else {}),
        )

    def catch_up(self, snapshot: JobSnapshot) -> None:
        self.open(snapshot.state.job)
        self._write("earlier", attempts=snapshot.attempts)
        verb = "carrying on with" if self._invocation.slurm_job else "joining"
        verb = "continuing" if snapshot.continued else verb
        self.say(f"{verb} job {snapshot.state.job}, which is at attempt {snapshot.state.attempt}")

    def attempt_begins(self, state: JobState) -> None:
        self.open(state.job)
        if state.attempt == 1:
            self._greet(state)
        if self._cluster.me.id not in state.nodes and not self._invocation.slurm_job:  # where all share one log
            self.say(f"this node has no ranks in attempt {state.attempt}, and stands by")
        nodes = [{"name": assignment.name, "ranks": assignment.ranks} for assignment in state.assignments]
        self._write(
            "attempt", number=state.attempt, world_size=state.plan.world_size, nodes=nodes, left_out=state.left_out
        )
        self._console.flush(1)  # so that our lines come before the ranks'

    def attempt_ended(self, step: int, world_size: int) -> None:
        if self.attempts and not self.attempts[-1]["ended"]:
            self._write("attempt_end", step=step, world_size=world_size)

    def failure(self, diagnosis: Diagnosis) -> None:
        if not self.attempts or self.attempts[-1]["cause"]:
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
            self.say(text.failure(self.attempts[-1]))

    def decision(self, remedies: Sequence[Remedy], checkpoint: Checkpoint | None, pinned: str | None) -> None:
        self._write("remedies", remedies=[asdict(remedy) for remedy in remedies], pinned=pinned)
        *cures, start = self.attempts[-1]["remedy_details"]
        self.say(*map(text.remedy, cures))
        wait = f" in {start['wait']:g} s" if start["wait"] else ""
        if any(remedy.switches.replay for remedy in remedies):
            return  # its reason says where the attempt starts
        if checkpoint:
            step = f"step {checkpoint.step:,}, checked" if checkpoint.step else "which this job did not write"
            self.say(f"resuming{wait} from {short(checkpoint.path)} ({step})")
        else:
            self.say(f"there is no checkpoint to resume from, so the job is restarted from zero{wait}")

    def refused(self, job: str, reason: str) -> None:
        self.open(job)
        self._write("end", outcome="failed", reason=reason)

    def end(self, ending: Ending, checkpoint: Checkpoint | None) -> None:
        if checkpoint or ending.outcome != "succeeded":
            self._write("checkpoint", **(asdict(checkpoint) if checkpoint else {"path": None}))
        self._write("end", outcome=ending.outcome, reason=ending.reason, fix=ending.fix)
        report = self._journal.report
        again = text.with_continue(report["command"], self._invocation.continues) if ending.can_continue else None
        self.say(*text.closing(report, again, under_slurm=bool(self._invocation.slurm_job)))

    def not_begun(self, ending: Ending) -> None:
        """It gets no record, which would take the place of the running job's in `healrun status`."""
        self.say(f"{ending.reason}; {ending.fix}")

    def _greet(self, state: JobState) -> None:
        program = self._invocation.program
        log_folder = self._invocation.log_folder
        what = os.path.basename(program) if program else plural(state.plan.ranks_asked_for, "rank")
        if not self._cluster.alone:
            what += f" on {plural(len(state.assignments), 'node')}"
        idle = [info.name for info in self._cluster.present.values() if info.id not in state.nodes]
        spares = [name for name in idle if name not in state.left_out]
        if spares and self._invocation.slurm_job:  # where they do not speak for themselves
            what += f", with {', '.join(spares)} to spare,"
        where = f"; logs in {log_folder}" if log_folder else ""
        self.say(f"starting {what} as job {state.job}{where}")

    def say(self, *lines: str) -> None:
        """Under SLURM all nodes write to one log, where once is enough."""
        if not self._invocation.slurm_job or self._cluster.leading or not self._cluster.leader:
            self._console.say(*lines)
