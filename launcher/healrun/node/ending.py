"""Ends this node's part in the job."""

import signal

from ..checkpoints.restore import Restorer
from ..cluster.lease import Lease
from ..ranks.logs import pass_on_error_file
from ..system.signals import Signals
from .current_job import CurrentJob
from .requests import AttemptStatus, Ending


class NodeEnder:
    """This leaves the node's checkpoints and record in order when the job ends, and holds the exit code."""

    def __init__(self, node: str, job: CurrentJob, restorer: Restorer, lease: Lease, signals: Signals) -> None:
        self.exit_code: int | None = None
        self._node = node
        self._job = job
        self._restorer = restorer
        self._lease = lease
        self._signals = signals

    def end(self, ending: Ending) -> None:
        """Answer END."""
        if ending.outcome == "refused":
            self._job.reporter.not_begun(ending)
            self.exit_code = ending.code
        elif not ending.only:
            self._end(ending)
        elif self._node in ending.only:
            self.leave()
        else:
            self._job.left.update(ending.only)

    def leave(self) -> None:
        """Leave on a signal, without the other nodes."""
        number = self._signals.stopped_by or signal.SIGTERM
        self._end(Ending("stopped", 128 + number, self._job.state.job, f"by {number.name}", may_write=False))

    def _end(self, ending: Ending) -> None:
        self._job.stop_ranks(AttemptStatus())
        self._job.reporter.open(ending.job)
        checkpoint = None
        if ending.outcome == "succeeded":
            self._restorer.release_after_success()
        elif ending.may_write:
            checkpoint = self._restorer.leave_in_order(ending.job)
        else:
            checkpoint = next(iter(self._restorer.good()), None)
        if ending.may_write and ending.all_accounted_for:
            self._lease.clear()
        if ending.outcome == "failed":
            self._pass_on_error_file()
        self._job.reporter.end(ending, checkpoint)
        self.exit_code = ending.code

    def _pass_on_error_file(self) -> None:
        diagnosis = self._job.diagnosis
        attempt = self._job.attempt
        if not (diagnosis and attempt):
            return
        error_files = attempt.ranks.launch.error_files
        for exit in diagnosis.evidence.exits:
            if exit.rank == diagnosis.rank and exit.rank in error_files:
                pass_on_error_file(error_files[exit.rank], exit.code)
