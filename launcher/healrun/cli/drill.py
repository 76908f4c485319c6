"""`healrun drill`: would this job survive a failure, and which cures are open to it?"""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from healrun_policies import History, Plan
from healrun_policies.planning.batch import batching, can_shrink

from ..checkpoints import storage
from ..job.build import Node
from ..job.leader import run_job
from ..ranks.extra_args import named_options
from ..ranks.resume_args import GIVE_RESUME_ARG
from ..record import text
from ..record.report import Report
from ..settings import Settings
from ..system.errors import UsageError
from ..system.text import short
from ..watchers.drill import Drill
from ..watchers.resume_check import DROPPED_OPTIMIZER, INEXACT
from .printing import print_lines


def drill(settings: Settings, deadline: float, command: Sequence[str]) -> int:
    if settings.rendezvous:
        raise UsageError("a drill runs on one node; give it --nnodes 1")
    os.environ["WANDB_MODE"] = "disabled"
    node = Node(replace(settings, limits=replace(settings.limits, max_restarts=None), notify=()))
    found = node.drill = Drill(time.time(), time.monotonic() + deadline)
    node.allocation = None  # a drill is never requeued
    node.console.say(
        "drill: your script runs for real, and will write its real outputs. Files that it replaces are put back",
        f"drill: wandb is off, and the drill ends within {text.duration(deadline)}",
    )
    try:
        code = run_job(node, command)
    finally:
        put_back = _put_back(found, node.job)
    if code > 128 and not (found.trained_on or found.timed_out):
        return code
    problem = _problem(found, node.journal.report)
    if not problem and settings.limits.max_restarts == 0:
        problem = "it can resume, but --max-restarts 0 would not let it; leave that out"
    lines = [
        f"{'yes' if there else 'no ':3}  {cure:10}  {words}" for cure, there, words in _cures(found, problem, settings)
    ]
    lines += [
        *put_back,
        f"the job would NOT survive a failure: {problem}" if problem else "the job would survive a failure",
    ]
    print_lines(["", *lines])
    return 1 if problem else 0


def _problem(found: Drill, report: Report) -> str | None:
    last = report["attempts"][-1] if report["attempts"] else {}
    if report["outcome"] == "failed":
        return f"{last.get('summary') or report['reason']}; {report['fix']}"
    if found.killed is None and found.timed_out:
        return "it saved no checkpoint before the deadline; make it save sooner, or raise --deadline"
    if found.killed is None:
        return "it ended with no checkpoint to train on from; make it save while it trains"
    if not found.trained_on:
        return "it had not trained on by the deadline; raise --deadline"
    if not last.get("resumed_from"):
        return f"it did not load its checkpoint; {GIVE_RESUME_ARG}"
    return INEXACT + DROPPED_OPTIMIZER if INEXACT + DROPPED_OPTIMIZER in report["warnings"] else None


def _cures(found: Drill, problem: str | None, settings: Settings) -> Iterator[tuple[str, bool, str]]:
    script = replace(found.script, named=named_options(settings.batch_args, settings.args, found.script))
    now, workers = batching(script, Plan(settings.ranks), History()), script.known.workers
    hint = (
        "see below" if problem and "--resume-arg" in problem else "see below; --resume-arg names a script's own option"
    )
    yield (
        "resume",
        not problem,
        hint if problem else f"it trained on from its checkpoint after rank {found.killed} was killed",
    )
    yield (
        "workers",
        bool(workers),
        f"its {workers} loader workers can be cut down" if workers else "it has no loader workers",
    )
    missing = [
        flag for flag, can in (("--batch-arg", now.can_set_batch), ("--accum-arg", now.can_set_accumulation)) if not can
    ]
    split = "a batch that does not fit can be split, with the same global batch"
    yield "batch", not missing, f"name the script's option with {' and '.join(missing)}" if missing else split
    if found.spare_gpus is None:
        yield "spare GPU", False, "the job used no GPU"
    elif found.spare_gpus:
        yield "spare GPU", True, f"{found.spare_gpus} to stand in for a bad one"
    else:
        instead = "shrink" if can_shrink(script) and settings.ranks > 1 else "stop"
        yield "spare GPU", False, f"a bad GPU would {instead} the job; a lower --nproc-per-node leaves one spare"


def _put_back(found: Drill, job: str) -> list[str]:
    lines = []
    for path, kept in found.originals.items():
        try:
            os.lstat(kept)
            if os.path.lexists(path):
                storage.set_aside(path, job)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(kept, path)
            lines.append(f"put back {short(path)}")
        except OSError as error:
            lines.append(f"could not put back {short(path)} ({error.strerror}); it is kept as {short(kept)}")
    return (
        lines if len(lines) < 8 else [*lines[:5], "and more", *(line for line in lines[5:] if line.startswith("could"))]
    )
