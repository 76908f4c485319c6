"""Says whether a job was healed, stopped or wrong, by "What may be called healed" in the design."""

import dataclasses
from pathlib import PurePath

HEALED = ("identical", "equivalent", "altering")


@dataclasses.dataclass
class Outcome:
    """An outcome is what can be seen of a job from outside. Files are given as their contents, by name."""

    code: int | None  # None if it never ended
    files: dict
    console: str = ""
    attempts: list = dataclasses.field(default_factory=list)  # from `healrun report`
    at_fault: dict | None = None  # the files when the fault struck, if it did
    kept: list = dataclasses.field(default_factory=list)  # the contents of what `healrun checkpoints` lists


def is_best(name):
    return PurePath(name).name == "best.pt"


def outputs(files):
    """Checkpoints are a means, and not among the outputs."""
    chosen = {name: file for name, file in files.items() if name.endswith(("result.json", ".csv", "pretrained.pt"))}
    return chosen | {name: file and file["model"] for name, file in files.items() if is_best(name)}


def without_floats(value):
    if isinstance(value, dict):
        return {key: without_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_floats(item) for item in value]
    return float if isinstance(value, float) else value


def structure(files):
    """Steps, rows and names. With other random draws, another epoch may be the best."""
    return {name: bool(file) if is_best(name) else without_floats(file) for name, file in outputs(files).items()}


def step_of(file):
    return file.get("step", file.get("updates", -1)) if isinstance(file, dict) else -1


def is_superseded(name, old, files, oracle):
    """Whether training went on and replaced or removed the file, as it does in the oracle."""
    new = files.get(name)
    if is_best(name):
        return bool(new) and step_of(new) > step_of(old) and new["loss"] < old["loss"]
    if name not in oracle.files:
        run = name.partition("step_")[0].partition("epoch_")[0].partition("recovery")[0]
        return any(step_of(file) > step_of(old) for other, file in files.items() if other.startswith(run))
    return old != oracle.files[name] and (new == oracle.files[name] or step_of(new) > step_of(old))


def lost_files(job, oracle):
    def is_safe(name, old):
        new = job.files.get(name)
        extended = name.endswith(".csv") and (new or [])[: len(old)] == old
        return new == old or extended or old in job.kept or is_superseded(name, old, job.files, oracle)

    return [name for name, old in job.at_fault.items() if old is not None and not is_safe(name, old)]


def judge(traits, oracle, job):
    """Returns one of HEALED, "stopped" or "wrong", and the reason for a "wrong"."""
    if job.code is None:
        return "wrong", "it never ended"
    if job.at_fault is None:
        return "wrong", f"it exited {job.code} without coming to its fault"
    grades = [(attempt.get("resume") or {}).get("grade") for attempt in job.attempts]
    remedies = [remedy["grade"] for attempt in job.attempts for remedy in attempt["remedy_details"]]
    got, wanted = outputs(job.files), outputs(oracle.files)

    # A job that stops at the fault has the exit code of one that comes to the script's own error.
    if job.code == oracle.code and traits.last_words in job.console:
        if got == wanted:
            return "identical", ""
        # No remedy excuses a missing result, or a success where the script itself fails.
        if job.code == 0 and "altering" in remedies and got.get("result.json"):
            return "altering", ""
        if "equivalent" in grades and traits.loses_random_draws and structure(job.files) == structure(oracle.files):
            return "equivalent", ""

    if job.code != 0:
        lost = lost_files(job, oracle)
        return ("wrong", f"it exited {job.code} and lost {', '.join(lost)}") if lost else ("stopped", "")
    if oracle.code != 0:
        return "wrong", "it exited 0, and the script fails under torchrun"
    differing = [name for name in sorted(got | wanted) if got.get(name) != wanted.get(name)]
    return "wrong", f"it exited 0 with another {', '.join(differing)}"
