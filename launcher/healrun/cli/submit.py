"""`healrun submit`: writes a batch script and hands it to SLURM."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..probe.protocol.files import HIDDEN
from ..slurm import sbatch
from ..system.errors import UsageError
from . import flags, lookup, rendezvous

USAGE = "healrun submit [--wait] [--dry-run] [--spare-nodes N] SBATCH_OPTIONS -- RUN_ARGUMENTS"
HELP = f"""\
Usage: {USAGE}

Submits a job that heals inside its allocation, and is requeued when that ends too soon.

  healrun submit --nodes 4 --gpus-per-node 8 --time 24:00:00 -- train.py --epochs 90

  --wait            Wait through the requeues, and exit with the job's outcome.
  --dry-run         Print the batch script, and submit nothing.
  --spare-nodes N   Hold N more nodes than --nodes, to replace a lost or bad one without a requeue.

Every other option before -- goes to sbatch. `healrun run --help` lists what may follow it.
With `drill` as the first word there, the job is a drill."""
_OURS = ("--wait", "-W", "--dry-run")
_SPARES = "--spare-nodes"
_PER_NODE = ("--ntasks-per-node", "--tasks-per-node")


def submit(words: Sequence[str]) -> int:
    given = list(words[: words.index("--")] if "--" in words else words)
    if "--help" in given or "-h" in given:
        print(HELP)
        return 0
    if "--" not in words:
        raise UsageError(f"put -- between sbatch's options and the script; usage: {USAGE}")
    if given[-1:] == [_SPARES]:
        raise UsageError(f"{_SPARES} needs a value")
    options = sbatch.without([word for word in given if word not in _OURS], _SPARES, _SPARES)
    kind, launch = _split_kind(words[len(given) + 1 :])
    if (spares := sbatch.value_of(given, _SPARES, _SPARES)) is not None:
        launch.insert(0, f"{_SPARES}={spares}")
    folder = sbatch.value_of(options, "-D", "--chdir") or "."
    values, name = _check_launch(kind, launch, folder)
    _check_gpus(options)
    options += _even_spread(options)
    if values["spare_nodes"]:
        nodes = _nodes_that_train(options, kind, values)
        options = _with_spares(options, nodes + values["spare_nodes"])
        launch.insert(0, f"--nnodes={nodes}")
    requeue = "drill" not in kind  # a second drill would take the first one's files for the user's
    text = sbatch.script(options, [*_healrun(), *kind, *launch], name, requeue, spares=bool(values["spare_nodes"]))
    if "--dry-run" in given:
        sys.stdout.buffer.write(os.fsencode(text))
        return 0
    _check_logs(options, folder)
    if not shutil.which("sbatch"):
        raise UsageError("sbatch was not found; submit from a login node, or see the script with --dry-run")

    path = _save(text)
    # The options are given again, since on the command line they also outrank SBATCH_* variables.
    answer = subprocess.run(["sbatch", "--parsable", *options, path], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    found = re.search(rb"^([0-9]+)(?:;(\S+))?\s*\Z", answer.stdout, re.MULTILINE)
    if answer.returncode or not found:
        sys.stdout.buffer.write(answer.stdout)
        os.unlink(path)
        if answer.returncode and (flag := _launch_flag(options)):
            _say(f"if you meant healrun's {flag}, put it after --")
        return 2 if answer.returncode else 0
    job = found[1].decode()
    print(job, flush=True)
    _say(f"submitted {os.path.relpath(path)} as SLURM job {job}{_about_the_log(options, folder, job)}")
    lookup.note_submission(Path(folder), job)
    if found[2]:
        os.environ["SLURM_CLUSTERS"] = found[2].decode()
    return _wait(job) if "--wait" in given or "-W" in given else 0


def _launch_flag(options: Sequence[str]) -> str | None:
    """Return a flag of healrun's among sbatch's options. It is not refused sooner, since a site may add options."""
    ours = {spelling for flag in (*flags.TORCHRUN, *flags.OURS) for spelling in flag.spellings}
    return next((name for word in options if (name := word.partition("=")[0]) in ours), None)


def _about_the_log(options: Sequence[str], folder: str, job: str) -> str:
    """Name sbatch's default log. One who has chosen another knows where it is."""
    if sbatch.value_of(options, "-o", "--output") or "SBATCH_OUTPUT" in os.environ:
        return ""
    tasks = "_*" if sbatch.value_of(options, "-a", "--array") else ""
    return f"; its log will be {Path(folder, f'slurm-{job}{tasks}.out')}"


def _wait(job_id: str) -> int:
    try:
        job = sbatch.wait(job_id, _say)
    except KeyboardInterrupt:
        _say(f"job {job_id} goes on; `scancel {job_id}` ends it")
        return 130
    log = f"; its log is {job['StdOut']}" if job.get("StdOut") else ""
    _say(f"job {job_id} ended as {job['JobState']}{log}")
    return sbatch.exit_code(job)


def _split_kind(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words that come before a launch's flags, such as `drill` and `exec`, and the rest."""
    _, rest = flags.split_launch(words[1:] if list(words[:1]) == ["drill"] else words)
    return list(words[: len(words) - len(rest)]), list(rest)


def _check_launch(kind: Sequence[str], launch: Sequence[str], folder: str) -> tuple[dict[str, Any], str]:
    """A mistake should not have to wait in the queue to be found. Returns the flags, and a name for the job."""
    values, script = flags.parse(launch, os.environ, legacy="launch" in kind, folder=Path(folder))
    if not script:
        raise UsageError(f"no script given; usage: {USAGE}")
    is_file = not (values["module"] or values["no_python"] or "exec" in kind)
    if is_file and os.path.isdir(folder) and not os.path.exists(os.path.join(folder, script[0])):
        if re.fullmatch(r"torchrun|healrun|srun|python[0-9.]*", script[0]):
            raise UsageError(f"leave out {script[0]!r}: after -- come only healrun's flags and the script")
        raise UsageError(f"the script {script[0]!r} does not exist")
    return values, re.sub(r"[^\w.-]", "_", os.path.basename(script[0]), flags=re.ASCII)


def _nodes_that_train(options: Sequence[str], kind: Sequence[str], values: dict[str, Any]) -> int:
    """Return their number, for a job that can have spare nodes beside them."""
    nodes = sbatch.value_of(options, "-N", "--nodes") or ""
    if not re.fullmatch("[1-9][0-9]{0,8}", nodes):
        raise UsageError(f"{_SPARES} needs --nodes with one number: the nodes that train")
    if "exec" in kind or rendezvous.names_its_meeting(values):
        raise UsageError(
            f"with {_SPARES} healrun brings the nodes together; leave out exec, --standalone and endpoints"
        )
    if sbatch.value_of(options, "-G", "--gpus"):
        raise UsageError(f"with {_SPARES}, ask for GPUs with --gpus-per-node, so that a spare has as many as the rest")
    return int(nodes)


def _with_spares(options: Sequence[str], nodes: int) -> list[str]:
    """Without --no-kill, SLURM would end the whole job when one of its nodes fails."""
    if sbatch.value_of(options, "-n", "--ntasks") and not any(word.startswith(_PER_NODE) for word in options):
        raise UsageError(f"with {_SPARES}, give --ntasks-per-node in place of --ntasks")
    for short, long in ("-N", "--nodes"), ("-n", "--ntasks"):
        options = sbatch.without(options, short, long)
    return [*options, f"--nodes={nodes}", "--no-kill"]


def _check_gpus(options: Sequence[str]) -> None:
    """The batch script runs one task on each node, which would get the GPUs of only one."""

    def given(long: str, short: str = "") -> str | None:
        return sbatch.value_of(options, short or long, long)

    nodes = given("--nodes", "-N") or "1"
    several = given("--ntasks-per-node") not in (None, "1") or given("--ntasks", "-n") not in (None, nodes)
    if given("--ntasks-per-gpu") or (several and given("--gpus-per-task")):
        raise UsageError("healrun starts each node's ranks from one task, so ask for GPUs with --gpus-per-node")


def _even_spread(options: Sequence[str]) -> list[str]:
    """SLURM may put 15 of 16 tasks, with their CPUs, on one of two nodes. healrun starts as many ranks on each."""
    nodes = sbatch.value_of(options, "-N", "--nodes") or ""
    tasks = sbatch.value_of(options, "-n", "--ntasks") or ""
    if any(word.startswith(("--ntasks-per-", "--tasks-per-node")) for word in options):
        return []
    if not all(re.fullmatch("[1-9][0-9]{0,8}", count) for count in (nodes, tasks)) or int(tasks) % int(nodes):
        return []
    return [f"--ntasks-per-node={int(tasks) // int(nodes)}"]


def _check_logs(options: Sequence[str], folder: str) -> None:
    """sbatch takes a log in a folder that is not there, and the job then fails without a word."""
    for short, long in ("-o", "--output"), ("-e", "--error"):
        parent = os.path.dirname(sbatch.value_of(options, short, long) or "")
        if parent and "%" not in parent and not os.path.isdir(os.path.join(folder, parent)):
            raise UsageError(f"the folder of {long}, {parent!r}, does not exist")


def _healrun() -> list[str]:
    """Return healrun's command by its full path, since the nodes' PATH may be another."""
    program = os.path.join(os.path.dirname(sys.executable), "healrun")
    return [program] if os.access(program, os.X_OK) else [sys.executable, "-m", "healrun"]


def _save(text: str) -> str:
    try:
        os.makedirs(HIDDEN, exist_ok=True)
        file, path = tempfile.mkstemp(".sbatch", time.strftime("%Y%m%d-%H%M%S-"), HIDDEN)
    except OSError:
        file, path = tempfile.mkstemp(".sbatch", "healrun-")
    with open(file, "wb") as script:
        script.write(os.fsencode(text))
    return path


def _say(line: str) -> None:
    print(f"healrun: {line}", file=sys.stderr, flush=True)
