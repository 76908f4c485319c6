"""Installed from a wheel or a git URL, away from the checkout, it heals a job."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from harness import KILL_AT_10, ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_heals_a_job(train, tmp_path, clean, source):
    def call(*words):
        subprocess.run(words, check=True, cwd=tmp_path)

    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build"))
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", copy)  # by way of the sdist
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]:
            call(*git, *words)
        requirement = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", requirement)
    shutil.rmtree(copy)
    # Dependencies are borrowed from this environment. Its editable healrun is not: that needs a .pth file run.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    says_where = "import _healrun_probe; print('probe at', _healrun_probe.__file__)"
    job = train(KILL_AT_10, says_where, folder=tmp_path / "job", launcher=[venv / "bin/healrun"]).succeeds()
    assert (job.result["weights"], job.steps.count(8)) == (clean, 1)
    assert f"probe at {venv}" in job.console
