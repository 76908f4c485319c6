"""Every command, as typer lists it. Launches are parsed by flags.py, since torchrun's rules are not click's."""

import sys
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from healrun_policies.units import plural

from ..record import text
from ..record.merge import whole_report
from ..record.page import page
from ..system.errors import UsageError
from . import checkpoints as keeping
from . import completion as completing
from . import doctor as examining
from . import explain as explaining
from . import gpus as gpu_health
from . import lookup
from . import run as launching
from . import status as watching
from . import submit as submitting
from .printing import print_json, print_lines


class _Commands(TyperGroup):
    """This group lists switches with no value. Newer releases of typer show `<bool>`, as if they took one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for command in self, *self.commands.values():
            for option in command.get_params(ctx):
                if getattr(option, "is_flag", False):
                    option.metavar = ""
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_RAW = {"allow_extra_args": True, "ignore_unknown_options": True}
Job = Annotated[
    str | None, typer.Argument(help="A job's id, SLURM's id for it, or its record's folder. Default: the latest here.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"healrun {metadata.version('healrun')}")
        raise typer.Exit


@app.callback()
def healrun(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A self-healing torchrun. Put it where torchrun stood:

    healrun --nproc-per-node 8 train.py --epochs 90

    `healrun run --help` lists the flags.
    """


@app.command(context_settings=_RAW, add_help_option=False)
def run(context: typer.Context) -> None:
    """Start a job and heal it. The word "run" may be left out."""
    sys.exit(launching.run(["run", *context.args]))


@app.command(context_settings=_RAW, add_help_option=False)
def launch(context: typer.Context) -> None:
    """The same, for commands written for `python -m torch.distributed.launch`."""
    sys.exit(launching.run(["launch", *context.args]))


@app.command("exec", context_settings=_RAW, add_help_option=False)
def execute(context: typer.Context) -> None:
    """Heal a command that starts its own ranks: healrun exec -- bash dist_train.sh"""
    sys.exit(launching.run(["exec", *context.args]))


@app.command(context_settings=_RAW, add_help_option=False)
def submit(context: typer.Context) -> None:
    """Submit a job to SLURM: healrun submit --nodes 4 --gpus-per-node 8 -- train.py"""
    sys.exit(submitting.submit(context.args))


@app.command(context_settings=_RAW, add_help_option=False)
def drill(context: typer.Context) -> None:
    """Try whether a job would survive a failure: healrun drill --nproc-per-node 8 train.py"""
    sys.exit(launching.run(["drill", *context.args]))


@app.command()
def status(
    job: Job = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until the job ends.")] = False,
    stacks: Annotated[bool, typer.Option("--stacks", help="Show where every rank is now.")] = False,
    every: Annotated[bool, typer.Option("--all", help="List this folder's jobs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a job is doing now."""
    if every:
        jobs = watching.all_jobs(Path.cwd())
        return print_json({"jobs": jobs}) if as_json else watching.show_all(jobs)
    path = lookup.find(Path.cwd(), job)
    found = watching.stacks_of(path) if stacks else {}
    if as_json:
        return print_json({**watching.status_of(path), **({"stacks": found} if stacks else {})})
    watching.show(path, watch and not stacks, found)


@app.command()
def report(
    job: Job = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
) -> None:
    """Show what happened to a job: each attempt, its cause and its remedies."""
    path = lookup.find(Path.cwd(), job)
    damaged = list[Path]()
    built = whole_report(path, damaged.append)
    for each, count in Counter(damaged).items():
        print(f"healrun: passed over {plural(count, 'damaged line')} of {each}", file=sys.stderr)
    if html:
        content = page(built).encode(errors="replace")
        try:
            html.write_bytes(content)
        except OSError as error:
            raise UsageError(f"cannot write {html}: {error.strerror}") from None
    if as_json:
        print_json(built)
    elif not html:
        print_lines(text.report(built))


checkpoints = typer.Typer()
app.add_typer(checkpoints, name="checkpoints")


@checkpoints.callback(invoke_without_command=True)
def list_checkpoints(context: typer.Context, as_json: AsJson = False) -> None:
    """List the checkpoints that healrun knows in this folder, and the files that it keeps."""
    if not context.invoked_subcommand:
        entries = keeping.entries(Path.cwd())
        return print_json(entries) if as_json else print_lines(keeping.as_text(entries))


@checkpoints.command()
def restore(path: Annotated[str, typer.Argument(help="A kept file or folder, as the list gives it.")]) -> None:
    """Copy a kept checkpoint back to its own name. The files that stood there are kept."""
    keeping.restore(Path.cwd(), path)


@checkpoints.command()
def clean(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[JOB|PATH]...", help="Remove all that these jobs keep, or these files."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove all that ended jobs keep.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove kept files. With no argument, only the backups that ended jobs can do without."""
    sys.exit(keeping.clean(Path.cwd(), names or [], everything, dry_run))


@app.command()
def explain(
    logs: Annotated[list[str] | None, typer.Argument(help="Files, folders, or - for standard input.")] = None,
    as_json: AsJson = False,
) -> None:
    """Diagnose the log of a job, whichever launcher ran it."""
    if not logs and sys.stdin.isatty():
        raise UsageError("no log given; name a file or a folder, or pipe one in")
    answer = explaining.explain_logs(logs or ["-"])
    return print_json(answer) if as_json else print_lines(explaining.as_text(answer))


@app.command()
def gpus(
    test: Annotated[bool, typer.Option("--test", help="Run the self-test. A GPU that fails is quarantined.")] = False,
    release: Annotated[
        list[str] | None, typer.Option(help="End the quarantine of this GPU: an index or a UUID.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the health and quarantine of this host's GPUs."""
    sys.exit(gpu_health.gpus(test, release or [], as_json))


@app.command(context_settings=_RAW)
def doctor(
    context: typer.Context,
    faults: Annotated[bool, typer.Option("--faults", help="Also throw six faults at a small job.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="FAULT", help=f"Throw only this one: {examining.FAULT_NAMES}.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The Python, or the environment's folder, in which ranks run.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check whether healrun can protect jobs on this machine.

    With torchrun's flags for several nodes, or under srun, it also compares the nodes and their links:

    healrun doctor --nnodes 4 --node-rank 0 --master-addr node0
    """
    sys.exit(examining.doctor(faults, only or [], python, as_json, context.args))


@app.command()
def completion(shell: Annotated[str, typer.Argument(help="bash, zsh or fish.")]) -> None:
    """Print a completion script: source <(healrun completion bash)"""
    if shell not in ("bash", "zsh", "fish"):
        raise UsageError(f"no completion for {shell!r}; expected bash, zsh or fish")
    commands: Any = typer.main.get_command(app)
    options = {
        name: [word for option in command.params for word in option.opts if word.startswith("--")]
        for name, command in commands.commands.items()
    }
    options["doctor"] += [f"--{name}" for name in examining.NODE_FLAGS]
    print(completing.script(shell, {**options, "submit": ["--wait", "--dry-run", "--spare-nodes"]}), end="")
