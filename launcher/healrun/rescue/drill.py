"""Gives the verdict of `healrun drill --rescue`, and keeps for it why there was no rescue."""

import os
from pathlib import Path

from healrun_policies import Cause

from ..probe.protocol.files import HIDDEN
from ..probe.protocol.rescue import DRILL_STEPS
from ..record.warnings import Warn
from ..watchers.drill import Drill
from . import files

KILL_AT = DRILL_STEPS[1]


def say_why_no_rescue(text: str, warn: Warn, drill: Drill | None) -> None:
    warn(text)
    if drill:
        drill.no_rescue = drill.no_rescue or text


def verdict(found: Drill) -> tuple[list[str], bool]:
    """Return the closing lines, and whether the script qualifies. The drill's states and logs are removed."""
    record = os.path.join(Path.cwd(), HIDDEN, found.report["id"] or "")
    if found.leads and found.report["id"]:
        files.drop_all(record)
    if problem := _problem(found):
        return [f"the script does NOT qualify for --rescue: {problem}"], False
    first = found.report["attempts"][0]
    if first["world_size"] == 1:
        covered = "one rank has no survivor, so a stop signal, an error or a hang is covered, and a kill is not"
    elif first["handed_over"]["files"] > 1:
        covered = "the ranks hold different states, so a stop signal is covered, and a kill may not be"
    else:
        covered = "the ranks hold the same state, so the loss of any of them is covered"
    same = f"after a replay to step {DRILL_STEPS[0]}, the losses and the weights were those of the undisturbed run"
    return [same, covered, "the script qualifies for --rescue"], True


def _problem(found: Drill) -> str | None:
    report = found.report
    attempts = report["attempts"]
    refusals = [each["summary"] for each in attempts if each["cause"] == Cause.RESCUE_REFUSED]
    if refusals:
        return str(refusals[0])
    if found.no_rescue:
        return found.no_rescue
    if found.killed is None and report["outcome"] == "failed":
        return f"it failed by itself: {report['reason']}"
    if found.killed is None:
        return f"it did not get to step {KILL_AT}" + (" by the deadline; raise --deadline" if found.timed_out else "")
    if not found.comparisons:
        return "it was not replayed by the deadline; raise --deadline" if found.timed_out else "it was not replayed"
    if not all(found.comparisons):
        return "its weights then differ from the undisturbed run's, as they do if its kernels are not deterministic"
    return None
