"""Adds a journal's events up to a report: the object that `healrun report --json` prints."""

import contextlib
import socket
from collections.abc import Iterable
from typing import Any

import psutil

from healrun_policies.planning.rescue import RESCUE

from .events import Event

Report = dict[str, Any]


def empty_report() -> Report:
    return {
        **dict.fromkeys(("id", "folder", "host", "started", "ended", "checkpoint")),
        "command": [],
        "outcome": "running",
        "reason": "",
        "fix": "",
        "standbys": 0,
        "attempts": [],
        "nodes": [],  # once the nodes' journals are merged
        "waits": [],  # likewise
        "warnings": [],
    }


def build_report(events: Iterable[Event]) -> Report:
    report = empty_report()
    job: Event = {}
    for event in events:
        job = event if event["event"] == "job" else job
        with contextlib.suppress(KeyError, IndexError):  # an event that hangs on a lost line
            add_event(report, event)
    if report["outcome"] == "running" and _is_dead(job):
        report.update(outcome="lost", reason="healrun itself was killed, or its machine went down")
    return report


def add_event(report: Report, event: Event) -> None:
    """Events of kinds that this version does not know are passed over."""
    attempts = report["attempts"]
    match event["event"]:
        case "job":
            report.update(_pick(event, "id", "command", "folder", "host"), started=report["started"] or event["time"])
            report.update(outcome="running", reason="", fix="", ended=None)  # after a requeue
        case "earlier":
            own = {attempt["number"]: attempt for attempt in attempts}  # may have what the older ones come without
            attempts[:] = [{**_new_attempt(event), **own.get(each["number"], {}), **each} for each in event["attempts"]]
        case "attempt":
            attempts.append(_new_attempt(event))
            report["standbys"] = 0
        case "resumed":
            attempts[-1]["resumed_from"] = event["path"]
            attempts[-1]["resumed_step"] = event["step"]
            _count_steps_lost(attempts[:-1], event["step"])
        case "resume_checked":
            attempts[-1]["resume"] = _pick(event, "grade", "differences")
            _regrade_start(attempts[-2], event)
        case "handed_over":
            attempts[-1]["handed_over"] = _pick(event, "step", "path", "files")
        case "rescued":
            attempts[-1].update(rescued_at=event["step"], rescued_time=event["time"])
            _count_steps_rescued(attempts[:-1], event["step"])
        case "sample":
            attempts[-1]["samples"].append([event["time"], event["step"], event["memory"]])
            attempts[-1].update(_pick(event, "gpus"))
        case "last_step":
            attempts[-1].update(_pick(event, "gpus"), last_step_time=event["at"])
        case "standbys":
            attempts[-1]["from_standby"] += event.get("called_up", 0)
            report["standbys"] = event.get("ready", 0)
        case "checkpoint":
            report["checkpoint"] = {name: event[name] for name in ("path", "step", "time")} if event["path"] else None
        case "attempt_end":
            attempts[-1].update(_pick(event, "step", "world_size"), ended=event["time"])
        case "diagnosis":
            attempts[-1].update(_pick(event, "cause", "rank", "summary", "place", "shown_by", "facts"))
        case "set_aside":
            attempts[-1]["set_aside"].append(_pick(event, "path", "to", "flaw", "step"))
        case "remedies":
            names = [remedy["name"] for remedy in event["remedies"]]
            attempts[-1].update(remedies=names, remedy_details=event["remedies"], pinned=event["pinned"])
            if "restart" in names:
                _count_steps_lost(attempts, 0)
        case "warning":
            report["warnings"].append(event["text"])
        case "end":
            report.update(_pick(event, "outcome", "reason", "fix"), ended=event["time"])
            if event["outcome"] == "failed":
                _count_steps_lost(attempts, checkpoint_step(report))


def _count_steps_lost(attempts: list[dict[str, Any]], kept: int) -> None:
    """A failure has lost the steps after the one from which the job next went on."""
    for attempt in reversed(attempts):
        if attempt["steps_lost"] is not None:
            return
        if attempt["cause"]:
            attempt["steps_lost"] = max((attempt["step"] or 0) - kept, 0)


def _count_steps_rescued(attempts: list[dict[str, Any]], kept: int) -> None:
    """This goes back through the attempts that failed in a replay, to the last one that trained."""
    for attempt in reversed(attempts):
        if RESCUE not in attempt["remedies"]:
            return
        attempt["steps_lost"] = max((attempt["step"] or 0) - kept, 0)
        if "rescued_at" in attempt:
            return


def _regrade_start(attempt: dict[str, Any], checked: Event) -> None:
    """An attempt's last remedy is the start of the next, whose true grade shows only once that trains."""
    *cures, start = attempt["remedy_details"] or [{}]
    if start and checked["differences"]:
        start = {**start, "grade": checked["grade"], "reason": "; ".join(checked["differences"])}
        attempt.update(remedy_details=[*cures, start], pinned=attempt["pinned"] or checked["pinned"])


def _new_attempt(event: Event) -> dict[str, Any]:
    return {
        **_pick(event, "number", "world_size"),
        "nodes": event.get("nodes", []),
        "left_out": event.get("left_out", []),
        "from_standby": 0,
        "started": event["time"],
        **dict.fromkeys(("ended", "step", "resumed_from", "resume", "steps_lost", "cause", "rank", "pinned")),
        **dict.fromkeys(("summary", "place", "shown_by"), ""),
        "facts": {},
        "remedies": [],
        "remedy_details": [],
        "set_aside": [],
        "samples": [],
    }


def checkpoint_step(report: Report) -> int:
    return report["checkpoint"]["step"] if report["checkpoint"] else 0


def remedies_in_force(report: Report) -> list[dict[str, Any]]:
    """Return each remedy with the checkpoint that was pinned before it was first applied."""
    in_force: dict[str, dict[str, Any]] = {}
    for attempt in report["attempts"]:
        for remedy in attempt["remedy_details"]:
            in_force.pop(remedy["undoes"], None)
            if remedy["lasting"] or remedy["grade"] == "altering":
                pinned = in_force.get(remedy["name"], attempt)["pinned"]
                in_force[remedy["name"]] = {**remedy, "pinned": pinned}
    return list(in_force.values())


def _pick(event: Event, *names: str) -> dict[str, Any]:
    return {name: event[name] for name in names if name in event}


def _is_dead(job: Event) -> bool:
    if job.get("host") != socket.gethostname():
        return False
    try:
        process = psutil.Process(job["pid"])
        # The id may have been given to another process since.
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - job["process_started"]) > 5
    except (psutil.Error, KeyError, TypeError, OverflowError):
        return True
