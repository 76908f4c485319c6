"""Ranks on Python 3.8 and torch 1.12, where healrun is not installed."""

import os
import sys
from pathlib import Path

import pytest

from harness import KILL_AT_10, ROOT, TRAIN, write

OLD = Path(os.environ.get("OLD_ENVIRONMENT", ROOT / ".venv-old"))
pytestmark = pytest.mark.skipif(not OLD.exists(), reason="no old environment; `make test` builds one given Python 3.8")


def test_a_kill_and_a_hang_are_healed(train, tmp_path):
    hangs = "def in_dataset(_):\n if epoch == 3 and rank == 1 and once('hang'): time.sleep(600)"
    options = {"ranks": 2, "flags": f"--python {OLD} --hang-timeout 2", "args": "--workers 1"}
    calm = train(folder=tmp_path / "calm", **options).succeeds()
    job = train(KILL_AT_10, hangs, **options).succeeds()
    assert (job.result, job.failures) == (calm.result, [("killed", 1), ("hang", 1)])
    assert job.says("with rank 0 waiting")


def test_mmcv_is_healed_of_unused_parameters_and_a_kill(start, tmp_path):
    words = f"--python {OLD}/bin/python --nproc-per-node 2 {TRAIN.with_name('with_mmcv.py')}"
    calm = start(words, tmp_path / "calm").succeeds()
    job = start(words, env={"UNUSED": "1", "KILL_AT": "6"}).succeeds()
    assert (job.result, job.steps.count(4)) == (calm.result, 1)
    assert [cause for cause, _ in job.failures] == ["unused_parameters", "killed"]
    assert job.says("spare_head.weight")


def test_nothing_of_our_environment_leaks_into_theirs(run):
    source = f"""
        import importlib.util, os, shutil, sys
        assert not any(map(importlib.util.find_spec, ["healrun", "healrun_policies", "typer", "pynvml"]))
        assert sys.version_info[:2] == (3, 8) and shutil.which("python") == sys.executable
        assert "VIRTUAL_ENV" not in os.environ and {os.path.dirname(sys.executable)!r} not in os.environ["PATH"]
        import torch
        assert os.environ["NCCL_ASYNC_ERROR_HANDLING"] == "1"  # as under its own torchrun
    """
    env = {"VIRTUAL_ENV": sys.prefix, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    run(source, f"--python {OLD}", env=env).succeeds()


def test_installed_with_pipx_it_uses_the_python_on_path(run, tmp_path):
    write(tmp_path / "pipx/pipx_metadata.json", "{}")
    in_pipx = f"import sys; from healrun.cli import main; sys.prefix = {str(tmp_path / 'pipx')!r}; main()"
    env = {"PATH": f"{OLD}/bin:{os.environ['PATH']}"}
    run(
        "import sys; assert sys.version_info[:2] == (3, 8)", env=env, launcher=[sys.executable, "-c", in_pipx]
    ).succeeds()
