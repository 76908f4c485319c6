"""`healrun drill`: would this job survive a failure, and which cures are open to it?"""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from healrun_policies import History, Plan
from healrun_policies.model.facts import Facts
from healrun_policies.planning.batch import batching, can_shrink
from healrun_policies.units import duration

from ..checkpoints import objects, storage
from ..checkpoints.compare import DROPPED_OPTIMIZER, Match
from ..job.build import run_job
from ..probe.protocol.objects import is_url
from ..ranks.extra_args import named_options
from ..ranks.resume_args import GIVE_RESUME_ARG
from ..settings import Rendezvous, Settings
from ..system.text import short
from ..watchers.drill import Drill
from .printing import print_lines


class _Problem(NamedTuple):
    """This is why the job would not survive a failure."""

    text: str
    says_how_to_resume: bool = False


def drill(settings: Settings, deadline: float, command: Sequence[str]) -> int:
    os.environ["WANDB_MODE"] = "disabled"
    found = Drill(time.time(), time.monotonic() + deadline)
    if settings.rescue:
        from ..rescue import drill as rescue

        found.kill_at = rescue.KILL_AT
    speaks = not settings.rendezvous or os.environ.get("SLURM_PROCID", "0") == "0"  # srun's tasks share one log
    if speaks:
        print(
            "healrun: drill: your script runs for real, and will write its real outputs. "
            "Files that it replaces are put back",
            f"healrun: drill: wandb is off, and the drill ends within {duration(deadline)}",
            sep="\n",
            file=sys.stderr,
        )
    try:
        code = run_job(replace(settings, limits=replace(settings.limits, max_restarts=None), notify=()), command, found)
    finally:
        put_back = _put_back(found, alone=not settings.rendezvous)
    if code > 128 and not (found.trained_on or found.timed_out):
        return code
    if settings.rescue:
        lines, qualifies = rescue.verdict(found)
        print_lines(["", *put_back, *lines] if speaks else put_back)
        return 0 if qualifies else 1
    problem = _problem(found)
    if not problem and settings.limits.max_restarts == 0:
        problem = _Problem("it can resume, but --max-restarts 0 would not let it; leave that out")
    lines = ["which cures are open to this job (only resume is needed):"]
    lines += [
        f"{'yes' if there else 'no ':3}  {cure:10}  {words}" for cure, there, words in _cures(found, problem, settings)
    ]
    verdict = f"the job would NOT survive a failure: {problem.text}" if problem else "the job would survive a failure"
    lines += [*_how_exact(found), *put_back, verdict]
    print_lines(["", *lines] if speaks else put_back)
    return 1 if problem else 0


def _problem(found: Drill) -> _Problem | None:
    report = found.report
    last = report["attempts"][-1] if report["attempts"] else {}
    if report["outcome"] == "failed":
        not_resumed = bool(Facts.of(last.get("facts", {})).not_resumed)
        return _Problem(f"{last.get('summary') or report['reason']}; {report['fix']}", says_how_to_resume=not_resumed)
    if found.killed is None and found.timed_out:
        return _Problem("it saved no checkpoint before the deadline; make it save sooner, or raise --deadline")
    if found.killed is None:
        return _Problem("it ended with no checkpoint to train on from; make it save while it trains")
    if not found.trained_on:
        return _Problem("it had not trained on by the deadline; raise --deadline")
    if found.loaded_in != last["number"]:
        return _Problem(f"it did not load its checkpoint; {GIVE_RESUME_ARG}", says_how_to_resume=True)
    if (resume := _last_resume(found)) and DROPPED_OPTIMIZER in resume["differences"]:
        return _Problem(f"the resume is not exact: {DROPPED_OPTIMIZER}")
    return None


def _how_exact(found: Drill) -> list[str]:
    """Say how the resume differs from an exact one, and which checkpoints the script cannot resume from."""
    attempts = found.report["attempts"][:-1]
    lines = [f"passed over: {each['summary']}" for each in attempts if Facts.of(each["facts"]).passed_over]
    if resume := _last_resume(found):
        match = "not verified" if resume["grade"] == Match.UNVERIFIED else resume["grade"]
        lines += [f"the resume is {match}", *(f"  {difference}" for difference in resume["differences"])]
    return lines


def _last_resume(found: Drill) -> dict[str, Any] | None:
    return next((attempt["resume"] for attempt in reversed(found.report["attempts"]) if attempt["resume"]), None)


def _cures(found: Drill, problem: _Problem | None, settings: Settings) -> Iterator[tuple[str, bool, str]]:
    """Yield each cure, whether it is open to the job, and a few words on that."""
    script = replace(found.script, named=named_options(settings.batch_args, settings.args, found.script))
    ranks = max((attempt["world_size"] for attempt in found.report["attempts"][:1]), default=settings.ranks)
    now = batching(script, Plan(ranks), History())
    workers = script.known.workers
    if not problem:
        yield "resume", True, f"it trained on from its checkpoint after rank {found.killed} was killed"
    elif problem.says_how_to_resume:
        yield "resume", False, "see below"
    else:
        yield "resume", False, "see below; --resume-arg names a script's own option"
    yield (
        "workers",
        bool(workers),
        f"its {workers} loader workers can be cut down" if workers else "it has no loader workers",
    )
    missing = [
        flag for flag, can in (("--batch-arg", now.can_set_batch), ("--accum-arg", now.can_set_accumulation)) if not can
    ]
    split = "a batch that does not fit can be split, with the same global batch"
    unnamed = f"to split one that does not fit, name the script's option with {' and '.join(missing)}"
    yield "batch", not missing, unnamed if missing else split
    if found.spare_gpus is None:
        yield "spare GPU", False, "the job used no GPU"
    elif found.spare_gpus:
        yield "spare GPU", True, f"{found.spare_gpus} to stand in for a bad one"
    else:
        instead = "shrink" if can_shrink(script) and ranks > 1 else "stop"
        yield "spare GPU", False, f"a bad GPU would {instead} the job; a lower --nproc-per-node leaves one spare"
    if settings.rendezvous:
        yield "spare node", bool(found.spare_nodes), _after_a_loss(found, settings.rendezvous, can_shrink(script))


def _after_a_loss(found: Drill, rendezvous: Rendezvous, may_shrink: bool) -> str:
    if found.spare_nodes:
        return f"{found.spare_nodes} to stand in for a lost one"
    fewest, _ = rendezvous.nodes
    if may_shrink and any(len(attempt["nodes"]) > fewest for attempt in found.report["attempts"]):
        return "a lost node would shrink the job"
    if "SLURM_JOB_ID" in os.environ:
        return "a lost node would cost a requeue; --spare-nodes holds more"
    return "after a loss the job would wait for a new node; one more than --nnodes is a spare"


def _put_object_back(url: str, kept: str, job: str) -> None:
    if storage.exists(url):
        storage.set_aside(url, job)
    storage.put_back(kept, url)
    objects.remove(kept)


def _put_back(found: Drill, alone: bool) -> list[str]:
    lines = []
    for path, kept in (found.files | (found.objects if alone or found.leads else {})).items():
        try:
            if is_url(path):
                _put_object_back(path, kept, found.report["id"])
                lines.append(f"put back {path}")
                continue
            if os.lstat(kept).st_mtime >= found.began and not alone:  # another node was first, and has the real one
                lines.append(f"left {short(path)} as it is: the copy of it in {short(kept)} is newer than the drill")
                continue
            if os.path.lexists(path):
                storage.set_aside(path, found.report["id"])
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(kept, path)
            lines.append(f"put back {short(path)}")
        except OSError as error:
            lines.append(f"could not put back {short(path)} ({error.strerror}); it is kept as {short(kept)}")
    return (
        lines if len(lines) < 8 else [*lines[:5], "and more", *(line for line in lines[5:] if line.startswith("could"))]
    )
