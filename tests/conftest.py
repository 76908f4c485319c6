import shlex

import pytest

from harness import TORCHRUN, TRAIN, Job, write


@pytest.fixture
def start(tmp_path):
    """Starts a launcher on some words, in tmp_path unless another folder is named."""
    jobs = []

    def start(words, folder=tmp_path, **options):
        jobs.append(Job(folder, words, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()


@pytest.fixture
def run(start, tmp_path):
    """Runs a script given as source."""

    def run(source, flags="", args="", **options):
        write(tmp_path / "script.py", source)
        return start(f"{flags} script.py {args}", **options)

    return run


@pytest.fixture
def train(start, tmp_path):
    """Runs jobs/train.py with some of its functions replaced."""

    def train(*changes, ranks=1, flags="", args="", folder=tmp_path, **options):
        write(folder / "changes.py", *changes)
        return start(f"--nproc-per-node {ranks} {flags} {shlex.quote(str(TRAIN))} {args}", folder, **options)

    return train


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The final weights of an undisturbed run under torchrun. The number of ranks only changes the rounding."""
    job = Job(tmp_path_factory.mktemp("clean"), [TRAIN], launcher=TORCHRUN).succeeds()
    return pytest.approx(job.result["weights"], rel=1e-6)
