"""Finds the job that `status` or `report` is asked about, also by SLURM's id and while it waits in the queue."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ..probe.protocol.files import HIDDEN
from ..record import journal
from ..system.errors import UsageError

_LAST_SUBMITTED = Path(HIDDEN, "last-submitted")


def note_submission(folder: Path, slurm_job: str) -> None:
    """A job has no record until it runs, so this is all that the folder knows of one in the queue."""
    with contextlib.suppress(OSError):
        (folder / HIDDEN).mkdir(exist_ok=True)
        (folder / _LAST_SUBMITTED).write_text(slurm_job)


def find(folder: Path, job: str | None) -> Path:
    """Return the journal of `job`, or of the latest. SLURM's id comes first, since `2` also starts `2026...`."""
    if not job:
        _say_if_the_latest_waits(folder)
    elif re.fullmatch("[0-9]+(_[0-9]+)?", job):
        job = _record_of_slurm_job(folder, job) or job
    return journal.find(folder, job or None)


def _say_if_the_latest_waits(folder: Path) -> None:
    submitted, when = _last_submission(folder)
    if not submitted:
        return
    starts = list(_starts(folder))
    if not starts:
        raise UsageError(_still_waits(submitted))
    if not any(began > when or _is_part(slurm_job, submitted) for began, slurm_job, _ in starts):
        print(f"healrun: {_still_waits(submitted)}. This is the job before it:", file=sys.stderr)


def _record_of_slurm_job(folder: Path, job: str) -> str | None:
    """Return None if the number may be something other than SLURM's id."""
    submitted, _ = _last_submission(folder)
    starts = sorted(_starts(folder), key=lambda each: each[0])
    if records := [record for _, slurm_job, record in starts if _is_part(slurm_job, job)]:
        return str(records[-1])
    if _is_part(job, submitted):
        raise UsageError(_still_waits(submitted))
    uses_slurm = submitted or any(slurm_job for _, slurm_job, _ in starts)
    if uses_slurm and not _is_a_date(job) and not Path(job).exists():
        raise UsageError(f"no job in this folder has SLURM's id {job}")
    return None


def _still_waits(slurm_job: str) -> str:
    return f"SLURM job {slurm_job} has no record yet; `squeue -j {slurm_job}` shows whether it still waits"


def _is_a_date(job: str) -> bool:
    """healrun's own ids begin with one."""
    return bool(re.fullmatch("20[0-9]{6}", job))


def _is_part(slurm_job: str, wanted: str) -> bool:
    """An array's id stands for each of its tasks."""
    return wanted in (slurm_job, slurm_job.partition("_")[0])


def _last_submission(folder: Path) -> tuple[str, float]:
    path = folder / _LAST_SUBMITTED
    try:
        return str(int(path.read_text())), path.stat().st_mtime
    except (OSError, ValueError):
        return "", 0.0


def _starts(folder: Path) -> Iterator[tuple[float, str, Path]]:
    """Yield the time, SLURM's id and the record, for each time that a job was started, continued or requeued."""
    for path in (folder / HIDDEN).glob("*/journal-*.jsonl"):
        with contextlib.suppress(UsageError, KeyError, TypeError, ValueError):
            for event in journal.read(path):
                if event["event"] == "job":
                    yield float(event["time"]), str(event.get("slurm_job", "")), path.parent
