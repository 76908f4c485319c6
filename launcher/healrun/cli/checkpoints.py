"""`healrun checkpoints`: lists what healrun knows and keeps in this folder, restores it, and cleans up."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from healrun_policies.units import plural, size

from ..job import clean_up, kept_files, past_jobs
from ..job.kept_files import KeptFile, Kind
from ..job.past_jobs import Life, PastJob
from ..job.put_back import put_back, saved_with
from ..record import journal
from ..record.report import build_report
from ..system.errors import UsageError
from ..system.text import short
from .printing import print_lines


def entries(folder: Path) -> list[dict[str, Any]]:
    kept = kept_files.in_folder(folder)
    listed = {each.job for each in kept}
    states = {job.id: _state_of(job) for job in past_jobs.every(folder) if job.id in listed}
    return [
        {
            "path": each.path,
            "name": each.name,
            "step": each.step,
            "state": each.state,
            "size": each.size,
            "job": each.job,
            "job_state": states.get(each.job, "unknown"),
            "kind": each.kind.value,
            "why": each.why,
        }
        for each in kept
    ]


def as_text(listed: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    job = None
    for entry in listed:
        if entry["job"] != job:
            job = entry["job"]
            yield f"job {job} ({entry['job_state']})"
        step = "step unknown" if entry["step"] is None else f"step {entry['step']:,}, {entry['state']}"
        yield f"  {short(entry['name'])} ({step}, {size(entry['size'])}): {entry['why']}"
        if entry["path"] != entry["name"]:
            yield f"    kept as {short(entry['path'])}"
    hidden = [entry["size"] for entry in listed if entry["kind"] != Kind.IN_PLACE]
    if hidden:
        yield f"healrun keeps {plural(len(hidden), 'file')} ({size(sum(hidden))}); see `healrun checkpoints --help`"
    elif not listed:
        yield "healrun knows no checkpoint in this folder"


def restore(folder: Path, path: str) -> None:
    kept = kept_files.in_folder(folder)
    chosen = _at(path, kept)
    if not chosen:
        raise UsageError(f"{path} is not among the files that `healrun checkpoints` lists")
    if not all(each is chosen[0] or each.groups & chosen[0].groups for each in chosen):
        raise UsageError(f"{path} holds more than one checkpoint; name one of its files")
    files = saved_with(chosen[0], kept)
    folders = {os.path.dirname(file.name) for file in files}
    for job in past_jobs.every(folder):
        writes_there = any(each.job == job.id and os.path.dirname(each.name) in folders for each in kept)
        # One that has yet to save may write anywhere.
        if (writes_there or not job.best) and past_jobs.life_of(job) is not Life.ENDED:
            raise UsageError(f"job {job.id} is still running, and may write there; stop it, or copy the file elsewhere")
    for line in put_back(files, folder):
        print_lines([line])


def clean(folder: Path, names: Sequence[str], everything: bool, dry_run: bool) -> int:
    """Return the exit code."""
    jobs = past_jobs.every(folder)
    kept = [each for each in kept_files.in_folder(folder) if each.kind is not Kind.IN_PLACE]
    keepers = {each.job for each in kept}
    ended = {job.id: job for job in jobs if job.id in keepers and past_jobs.life_of(job) is Life.ENDED}
    # What a restore has displaced may be the user's own file, so it goes only when it is named itself.
    paths = {path for job in ended.values() for path in clean_up.needless_backups(job)} if not names else set()
    paths |= {each.path for each in kept if everything and each.job in ended and each.kind is not Kind.DISPLACED}
    for each in (each for name in names for each in _named(name, kept, jobs)):
        if each.job not in ended:
            is_known = any(job.id == each.job for job in jobs)
            why = "is still running" if is_known else "has no record in this folder, and may be running from another"
            raise UsageError(f"job {each.job} {why}; nothing was removed")
        paths.add(each.path)

    errors = [] if dry_run else clean_up.remove(paths)
    for error in errors:
        print(f"healrun: cannot remove {short(error.filename)}: {error.strerror}", file=sys.stderr)
        paths.discard(error.filename)
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {short(each.path)} ({size(each.size)})" for each in kept if each.path in paths]
    if left := [each.size for each in kept if each.path not in paths]:
        lines.append(f"still kept: {plural(len(left), 'file')} ({size(sum(left))}); see `healrun checkpoints`")
    print_lines(lines or ["healrun keeps no files in this folder"])
    return 1 if errors else 0


def _named(name: str, kept: Sequence[KeptFile], jobs: Sequence[PastJob]) -> list[KeptFile]:
    """Return the files that a job's id, the start of one, or a listed path stands for."""
    ids = {id for id in (*(job.id for job in jobs), *(each.job for each in kept)) if name and id.startswith(name)}
    if len(ids) > 1:
        raise UsageError(f"{name} could be any of the jobs {', '.join(sorted(ids))}")
    if ids:
        return [each for each in kept if each.job in ids and each.kind is not Kind.DISPLACED]
    if found := [each for each in kept if os.path.realpath(each.path) == os.path.realpath(name)]:
        return found
    raise UsageError(f"{name} is neither a job nor a file that healrun keeps; nothing was removed")


def _at(path: str, kept: Sequence[KeptFile]) -> list[KeptFile]:
    """Return the listed file at this path, or those in this folder."""
    return [each for each in kept if Path(os.path.realpath(each.path)).is_relative_to(os.path.realpath(path))]


def _state_of(job: PastJob) -> str:
    if past_jobs.life_of(job) is not Life.ENDED:
        return "running"
    try:
        outcome: str = build_report(journal.read(journal.find(job.record, str(job.record))))["outcome"]
    except UsageError:
        return "unknown"
    return "lost" if outcome == "running" else outcome
