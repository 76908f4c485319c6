"""Words for people: the lines on the console, and `healrun report`."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from healrun_policies.model.facts import Facts
from healrun_policies.planning.replays import REPLAY
from healrun_policies.units import duration, plural

from ..system.text import short
from .redact import BLOT
from .report import Report, checkpoint_step, remedies_in_force

_LINES_QUOTED = 24  # with our own lines, one screen
_NODES_NAMED = 8
_ROLES = {"training": "with ranks", "spare": "to spare", "left_out": "left out"}


def failure(attempt: dict[str, Any]) -> str:
    when = f"at step {attempt['step']:,}" if attempt["step"] else "before any step"
    place = f" ({attempt['place']})" if attempt["place"] else ""
    verb = "was ended" if Facts.of(attempt["facts"]).planned else "failed"
    return (
        f"attempt {attempt['number']} {verb} {when}: {attempt['summary']}{place}{_node(attempt)} [{attempt['cause']}]"
    )


def _node(attempt: dict[str, Any]) -> str:
    facts = Facts.of(attempt["facts"])
    return f", on {facts.node}" if facts.node and not facts.lost else ""


def remedy(details: dict[str, Any]) -> str:
    return f"{details['name']} ({details['grade']}): {details['reason']}"


def with_continue(command: Sequence[str], is_set: bool) -> list[str]:
    """Return the command that continues a job. The flag may have been set elsewhere than in the command."""
    if is_set and "--continue" in command:
        return list(command)
    at = 2 if command[1] in ("run", "launch", "exec") else 1
    return [*command[:at], "--continue", *command[at:]]


def closing(report: Report, again: Sequence[str] | None = None, under_slurm: bool = False) -> list[str]:
    """Return the last screen. A job that needed no help gets none. `again` is the command that continues it."""
    attempts = report["attempts"]
    lines = []
    if report["outcome"] == "failed":
        lines += _quote(attempts[-1]["shown_by"]) if attempts else []
        lines.append(f"the job failed: {report['reason']}")
        if tried := Counter(name for attempt in attempts for name in attempt["remedies"]):
            lines.append("tried: " + ", ".join(n if k == 1 else f"{n} ({k} times)" for n, k in tried.items()))
    elif report["outcome"] == "stopped":
        lines.append(f"the job was stopped {report['reason']}")
    elif report["outcome"] == "requeued":
        lines.append(f"the job leaves this allocation: {report['reason']}")
    elif len(attempts) > 1:
        lines.append(f"the job succeeded after {plural(len(attempts) - 1, 'restart')}; `healrun report` has the story")
    for details in remedies_in_force(report):
        if details["grade"] == "altering":
            lines.append(f"THE EXPERIMENT WAS ALTERED by {details['name']}: {details['reason']}")
            lines.append(_way_back(details))
        if details["fix"] and report["outcome"] == "succeeded":
            cost = f" (its cost: {details['cost']})" if details["cost"] else ""
            lines.append(f"to do without {details['name']}{cost}: {details['fix']}")
    if report["outcome"] != "succeeded" and report["checkpoint"]:
        lines.append(_checkpoint(report))
    if report["outcome"] != "succeeded":
        lines += _ahead_of_the_replay(report) + _handed_over(report)
    if again and under_slurm:  # the command is one node's, and would train on the login node
        lines.append("to continue: submit the job again, with --continue among healrun's flags")
    elif again:
        hidden = f", with your secrets in place of {BLOT}" if any(BLOT in word for word in again) else ""
        lines.append(f"to continue{hidden}: {shlex.join(again)}")
    if report["fix"]:
        lines.append(f"next: {report['fix']}")
    return lines


def report(report: Report) -> list[str]:
    host = f" on {report['host']}" if len(report["nodes"]) < 2 else ""
    lines = [
        f"job {report['id']}: {report['outcome']}" + (f" ({report['reason']})" if report["reason"] else ""),
        f"command: {shlex.join(report['command'])}",
        f"started {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(report['started']))}{host}",
        *nodes(report["nodes"], report["outcome"]),
    ]
    if report["checkpoint"] and not _is_drill(report):
        lines.append(_checkpoint(report))
    for each in report["attempts"]:
        lines += ["", *attempt(each)]
    if report["warnings"]:
        lines += ["", "warnings:", *(f"  {line}" for warning in warnings(report) for line in warning.splitlines())]
    if in_force := remedies_in_force(report):
        lines += ["", "remedies in force:"]
    for details in in_force:
        lines.append(f"  {remedy(details)}")
        lines += [f"    {label}: {details[label]}" for label in ("cost", "fix") if details[label]]
        if details["grade"] == "altering":
            lines.append(f"    {_way_back(details)}")
    if report["fix"]:
        lines += ["", f"next: {report['fix']}"]
    return lines


def nodes(nodes: Sequence[dict[str, Any]], outcome: str) -> list[str]:
    """Return a line on the nodes of a job that has had several. One that ended otherwise than the job says how."""
    groups: dict[str, list[str]] = {}
    for node in nodes:
        state = _ROLES[node["role"]] if node["outcome"] == outcome else node["outcome"]
        groups.setdefault(state, []).append(node["name"])
    return ["nodes: " + "; ".join(f"{_some(names)} {state}" for state, names in groups.items())] * (len(nodes) > 1)


def warnings(report: Report) -> list[str]:
    """Return the warnings, each with the nodes that gave it, unless all did."""
    given_by: dict[str, list[str]] = {}
    for node in report["nodes"]:
        for warning in set(node["warnings"]):
            given_by.setdefault(warning, []).append(node["name"])
    return [
        f"{_some(names)}: {warning}" if 0 < len(names := given_by.get(warning, [])) < len(report["nodes"]) else warning
        for warning in report["warnings"]
    ]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NODES_NAMED
    return ", ".join(names[:_NODES_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def attempt(attempt: dict[str, Any]) -> list[str]:
    facts = [plural(attempt["world_size"], "rank")]
    if len(attempt["nodes"]) > 1:
        facts[0] += f" on {plural(len(attempt['nodes']), 'node')}"
    if attempt["ended"]:
        facts += [duration(attempt["ended"] - attempt["started"]), f"to step {attempt['step'] or 0:,}"]
    lines = [f"attempt {attempt['number']}: {', '.join(facts)}"]
    if attempt["resumed_from"]:
        lines.append(f"  resumed from {short(attempt['resumed_from'])}")
    if "rescued_at" in attempt:
        lines.append(f"  replayed to step {attempt['rescued_at']:,}, whose state was rescued")
    if attempt["cause"]:
        place = f" ({attempt['place']})" if attempt["place"] else ""
        lines += [f"  {attempt['cause']}: {attempt['summary']}{place}{_node(attempt)}", *_quote(attempt["shown_by"])]
    lines += [f"  {line}" for line in all_set_aside(attempt["set_aside"])]
    lines += [f"  then {remedy(details)}" for details in attempt["remedy_details"]]
    return lines


def set_aside(entry: dict[str, Any]) -> str:
    return f"{short(entry['path'])} {entry['flaw']}; set aside in {short(os.path.dirname(entry['to']))}"


def all_set_aside(entries: Sequence[dict[str, Any]]) -> list[str]:
    """The line of a folder stands for those of its files that went to the same place."""
    places = {entry["path"]: os.path.dirname(entry["to"]) for entry in entries}

    def went_with_its_folder(entry: dict[str, Any]) -> bool:
        folders = (entry["path"][:at] for at, character in enumerate(entry["path"]) if character == "/")
        return os.path.dirname(entry["to"]) in map(places.get, folders)

    return [set_aside(entry) for entry in entries if not went_with_its_folder(entry)]


def _way_back(details: dict[str, Any]) -> str:
    start = f"resume from {short(details['pinned'])}" if details["pinned"] else "start again"
    if details["name"] == "resume":
        return f"to go back: mend the script's resume, and {start}"
    return f"to go back: {start}, with --strict"


def _is_drill(report: Report) -> bool:
    """A drill puts back the files that were there before it, so what it has saved may be gone."""
    return bool(report["command"][1:2] == ["drill"])


def _checkpoint(report: Report) -> str:
    return f"last good checkpoint: {short(report['checkpoint']['path'])} (step {report['checkpoint']['step']:,})"


def _handed_over(report: Report) -> list[str]:
    reached = checkpoint_step(report)
    states = [each["handed_over"] for each in report["attempts"] if "handed_over" in each]
    if not states or states[-1]["step"] <= reached or _is_drill(report):
        return []
    return [f"the state of step {states[-1]['step']:,} is kept as {short(states[-1]['path'])}"]


def _ahead_of_the_replay(report: Report) -> list[str]:
    """A job that was ended for a replay may have been healthy, and then its best checkpoint has been set aside."""
    reached = checkpoint_step(report)
    replayed = (attempt for attempt in report["attempts"] if REPLAY in attempt["remedies"])
    ahead = [(each, entry) for each in replayed for entry in each["set_aside"] if (entry["step"] or 0) > reached]
    if not ahead:
        return []
    attempt, entry = max(ahead, key=lambda pair: pair[1]["step"])
    return [
        f"attempt {attempt['number']} had not failed: healrun ended it to replay a leap of the loss. "
        f"Its last save, of step {entry['step']:,}, is kept",
        f"to get that back: healrun checkpoints restore {shlex.quote(short(entry['to']))}",
    ]


def _quote(text: str) -> list[str]:
    lines = [line[:400] for line in text.splitlines() if line.strip(" ^~")]
    if len(lines) > _LINES_QUOTED:
        lines = [lines[0], "  ...", *lines[2 - _LINES_QUOTED :]]
    return [f"    {line}" for line in lines]
