"""`healrun submit`: its batch script, what it says of mistakes, and how its job is found afterwards."""

import json
import os
import subprocess
import time

import pytest

from harness import write
from healrun.cli import lookup
from healrun.cli.submit import submit
from healrun.slurm import sbatch
from healrun.system.errors import UsageError


@pytest.mark.parametrize(
    "variables, cpus",
    [
        ({"NTASKS": "16", "TASKS_PER_NODE": "8(x2)"}, 64),  # -N2 -n16
        ({"NTASKS": "16", "TASKS_PER_NODE": "8(x2)", "NTASKS_PER_NODE": "8"}, 64),
        ({"NTASKS": "19", "TASKS_PER_NODE": "10,9", "NTASKS_PER_NODE": "10"}, 72),  # no node is asked for too many
        ({"TASKS_PER_NODE": "4(x2)", "NTASKS_PER_NODE": "4"}, 32),  # SLURM 23.02.3 leaves the total out
        ({"TASKS_PER_NODE": "16(x2)"}, 8),  # with no tasks asked for, that is only how many would fit
    ],
)
def test_each_node_gets_the_cpus_of_all_its_tasks(tmp_path, variables, cpus):
    write(tmp_path / "srun", '#!/bin/sh\necho "$@"').chmod(0o755)
    variables = {"JOB_NUM_NODES": "2", "CPUS_PER_TASK": "8", **variables}
    env = {"PATH": f"{tmp_path}:{os.defpath}", **{f"SLURM_{name}": value for name, value in variables.items()}}
    words = subprocess.check_output(["bash", "-c", sbatch.script([], ["healrun"], "job")], env=env, text=True).split()
    assert f"--cpus-per-task={cpus}" in words


@pytest.mark.parametrize(
    "options, added",
    [
        ("-N2 -n16 -c8", ["8"]),
        ("-N2 -n15", []),
        ("-N2-4 -n16", []),
        ("-N0 -n0", []),
        ("-N2 -n8 --ntasks-per-node=6", ["6"]),
    ],
)
def test_tasks_are_spread_evenly_over_the_nodes_where_they_can_be(capfd, options, added):
    assert submit([*options.split(), "--dry-run", "--", "-m", "train"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert [line.partition("=")[2] for line in lines if line.startswith("#SBATCH --ntasks-per-node")] == added


@pytest.fixture
def login_node(tmp_path, monkeypatch):
    """This is a folder whose sbatch gives out the id 2, and knows no --nproc-per-node."""
    write(tmp_path / "sbatch", '#!/bin/sh\ncase "$*" in *--nproc*) exit 1;; esac\necho 2').chmod(0o755)
    write(tmp_path / "train.py", "")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def start_job(folder, name, seconds_ago=0, **fields):
    event = {"event": "job", "time": time.time() - seconds_ago, "format": 1, "id": name, "command": ["healrun"]}
    (folder / ".healrun" / name).mkdir(parents=True)
    return write(folder / ".healrun" / name / "journal-n1.jsonl", json.dumps({**event, **fields}) + "\n")


@pytest.mark.parametrize(
    "words, advice",
    [("-N2 train.py", "put -- between"), ("-N2 -- torchrun train.py", "leave out 'torchrun'")],
)
def test_a_habit_from_torchrun_is_named(login_node, words, advice):
    with pytest.raises(UsageError, match=advice):
        submit(words.split())


def test_a_launch_flag_that_sbatch_refuses_is_sent_after_the_dashes(login_node, capfd):
    assert submit(["-N2", "--nproc_per_node=2", "--", "train.py"]) == 2
    assert "--nproc_per_node, put it after --" in capfd.readouterr().err


@pytest.mark.parametrize("options, log", [("-N2", "slurm-2.out"), ("-a0-3", "slurm-2_*.out"), ("-o mine.log", "")])
def test_the_default_log_is_named(login_node, capfd, options, log):
    assert submit([*options.split(), "--", "train.py"]) == 0
    assert capfd.readouterr().err.strip().partition("its log will be ")[2] == log


def test_a_job_in_the_queue_is_not_mistaken_for_an_earlier_one(login_node, capfd):
    submit(["--", "train.py"])
    with pytest.raises(UsageError, match="SLURM job 2 has no record yet"):
        lookup.find(login_node, None)
    earlier = start_job(login_node, "20260101-a", seconds_ago=60, slurm_job="1")
    with pytest.raises(UsageError, match="SLURM job 2 has no record yet"):
        lookup.find(login_node, "2")
    assert lookup.find(login_node, None) == earlier
    assert "the job before it" in capfd.readouterr().err

    started = start_job(login_node, "20260101-b", seconds_ago=30, slurm_job="2")  # on a node whose clock is behind
    assert lookup.find(login_node, None) == started
    assert not capfd.readouterr().err


def test_a_job_is_found_by_slurms_id_and_still_by_the_start_of_its_own(tmp_path):
    plain = start_job(tmp_path, "20260101-a", seconds_ago=30, slurm_job="2")
    first_task = start_job(tmp_path, "20260102-b", seconds_ago=20, slurm_job="7_0")
    second_task = start_job(tmp_path, "20260103-c", seconds_ago=10, slurm_job="7_1")
    found = [lookup.find(tmp_path, job) for job in ("2", "7_0", "7", "20260101")]
    assert found == [plain, first_task, second_task, plain]
    with pytest.raises(UsageError, match="no job in this folder has SLURM's id 202"):
        lookup.find(tmp_path, "202")
