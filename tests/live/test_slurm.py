"""`healrun submit` and `srun healrun` on a real SLURM, which tests/slurm-cluster starts on this machine."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import HEALRUN, KILL_AT_10, ROOT, TRAIN, wait_for, write

CLUSTER = ROOT / "tests" / "slurm-cluster"
# In its first allocation the job waits at step 10.
HELD = """
    def after_step():
        if step == 10 and "SLURM_RESTART_COUNT" not in os.environ:
            Path(f"held-{rank}").touch()
            while not Path("go").exists():
                time.sleep(0.02)
"""


@pytest.fixture
def cluster(monkeypatch):
    if os.geteuid() or not all(
        shutil.which(name, path=f"{os.defpath}:/usr/sbin") for name in ("slurmctld", "munged", "ss", "ps")
    ):
        if os.environ.get("REQUIRE_SLURM"):
            pytest.fail("SLURM is required here, and is missing")
        pytest.skip("needs root and Debian's slurm-wlm, munge, iproute2 and procps")
    folder = tempfile.mkdtemp()
    try:
        subprocess.run([CLUSTER, "up", folder], check=True)
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        yield folder
    finally:
        subprocess.run([CLUSTER, "down", folder], check=True)


@pytest.fixture
def submit(cluster, start, tmp_path):
    def submit(*changes, options="-N2", flags="", args=""):
        write(tmp_path / "changes.py", *changes)
        return start(f"submit --wait --time 10 {options} -- {flags} {TRAIN} {args}")

    return submit


def ask(*command):
    return subprocess.check_output(command, text=True).strip()


def field(name):
    return ask("squeue", "-h", "-j", "1", "-t", "all", "-O", name)


def log(folder):
    return "".join(path.read_text() for path in folder.glob("slurm-1.out"))


def preempt():
    ask("sbatch", "-p", "high", "-N3", "--exclusive", "-o", "/dev/null", "--wrap", "true")


def test_a_users_own_batch_script_needs_no_flags_and_heals_in_place(cluster, tmp_path, clean):
    write(tmp_path / "changes.py", KILL_AT_10)
    for script in TRAIN, TRAIN.with_name("quick_torch.py"):
        shutil.copy(script, tmp_path)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sbatch", "--wait", "--nodes=2", "--gpus-per-node=2", "-c1", ROOT / "examples" / "train.sbatch"]
    assert subprocess.run(command, cwd=tmp_path, env=env).returncode == 0, log(tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["world_size"], result["weights"], field("restartcnt")) == (4, clean, "0")
    assert log(tmp_path).count("rank 3 was killed by SIGKILL, on n2") == 1


def test_preemption_with_a_grace_time_carries_the_record_the_remedies_and_a_rescued_step_over(submit, tmp_path, clean):
    unused = "def wrap(net):\n net.spare = nn.Linear(1, 1)\n return DistributedDataParallel(net)"
    job = submit(HELD, unused, options="-N2 -p grace", flags="--rescue").wait_for_files("held-0", "held-1")
    preempt()
    job.succeeds()
    assert [cause for cause, _ in job.failures] == ["unused_parameters", "preempted"]
    assert (job.result["weights"], job.steps, field("restartcnt")) == (clean, [1, *range(1, 17)], "1")
    assert "it was preempted" in log(tmp_path)
    assert "starting 2 ranks" in log(tmp_path)  # from the first allocation


@pytest.mark.parametrize("lost, options", [("n1", ""), ("n2", "--no-kill")])
def test_a_lost_node_leads_to_one_requeue_that_resumes(submit, cluster, tmp_path, clean, lost, options):
    job = submit(HELD, options=f"-N2 --gpus-per-node 1 {options}").wait_for_files("held-0", "held-1")
    job.wait_until_all_know_of("epoch_1.pt")
    ask(CLUSTER, "crash", cluster, lost)
    if lost == "n2":  # spare the test SLURM's own timer
        wait_for(lambda: "waiting for SLURM" in log(tmp_path), "the loss to be seen")
        ask("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    assert job.succeeds().result["weights"] == clean
    assert job.attempts[0]["facts"]["lost"] == [lost]
    assert (field("restartcnt"), job.steps.count(8)) == ("1", 1)


def test_a_job_whose_only_node_is_lost_in_its_first_attempt_resumes(submit, cluster, tmp_path, clean):
    job = submit(HELD, options="-N1").wait_for_files("held-0")

    def carried():
        files = [json.loads(path.read_text()) for path in tmp_path.glob(".healrun/slurm-*.json")]
        return [saved["step"] for file in files for saved in file["briefing"]["checkpoints"] if saved["sealed"]]

    wait_for(lambda: 8 in carried(), "the second save to be noted")
    ask(CLUSTER, "crash", cluster, "n1")
    ask("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=test")
    assert (job.succeeds().result["weights"], job.steps.count(8), field("restartcnt")) == (clean, 1, "1")


def test_a_node_that_is_blamed_again_and_again_is_excluded(submit, clean):
    job = submit("def after_step():\n if os.environ['SLURMD_NODENAME'] == 'n2' and step > 4: die()").succeeds()
    assert job.remedies[2] == ["exclude_node", "replace_node", "resume"]
    assert ([node["name"] for node in job.attempts[3]["nodes"]], job.result["weights"]) == (["n1", "n3"], clean)


@pytest.mark.parametrize("lost, requeues", [("n2", "0"), ("n1", "1")])
def test_a_spare_replaces_any_lost_node_but_that_of_the_batch_script(submit, cluster, tmp_path, clean, lost, requeues):
    held = HELD.replace('"SLURM_RESTART_COUNT" not in os.environ', 'os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"')
    job = submit(held, options="-N2 --spare-nodes 1 --gpus-per-node 1 -c2").wait_for_files("held-0", "held-1")
    job.wait_until_all_know_of("epoch_1.pt", nodes="n[12]")
    ask(CLUSTER, "crash", cluster, lost)
    ask("scontrol", "update", f"NodeName={lost}", "State=DOWN", "Reason=test")
    if lost == "n1":  # whether the job gets to ask for fewer nodes in time depends on the machine's speed
        wait_for(lambda: field("restartcnt") == "1", "the requeue")
        ask(CLUSTER, "up", cluster)
    assert (job.succeeds().result["weights"], job.steps.count(8)) == (clean, 1)
    assert (job.attempts[0]["facts"]["lost"], field("restartcnt")) == ([lost], requeues)
    assert requeues == "1" or [node["name"] for node in job.attempts[1]["nodes"]] == ["n1", "n3"]


def test_a_drill_runs_through_submit_on_every_node(submit, tmp_path):
    old = {name: write(tmp_path / "out" / name, "last week's") for name in ("notes-0", "notes-1")}
    for path in old.values():
        os.utime(path, (1, 1))
    rewrites = "def after_step():\n (OUT / f'notes-{rank}').write_text('new')\n time.sleep(0.05)"
    write(tmp_path / "healrun.toml", "spare-nodes = 1")
    job = submit(rewrites, flags="drill", args="--epochs 1000").succeeds()
    assert (job.failures, job.attempts[0]["facts"]["node"], field("requeue")) == ([("killed", 1)], "n2", "0")
    assert log(tmp_path).count("the job would survive a failure") == 1
    assert "yes  spare node" in log(tmp_path)
    assert [path.read_text() for path in old.values()] == ["last week's"] * 2


def test_the_job_is_requeued_before_its_time_limit(cluster, start, tmp_path, clean):
    write(tmp_path / "changes.py", HELD)
    job = start(f"submit --wait -N1 --time 10 -- {TRAIN}").wait_for_files("held-0")
    ask("scontrol", "update", "JobId=1", "EndTime=now+32")
    assert job.succeeds().failures == [("preempted", None)]
    assert (job.result["weights"], job.steps.count(8)) == (clean, 1)


def test_the_warning_spares_a_rank_with_no_handler_and_an_exit_on_it_is_no_finish(submit, tmp_path, clean):
    quits = """
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGUSR1, lambda *_: Path("warned").touch())
        def after_step():
            if step == 10 and "SLURM_RESTART_COUNT" not in os.environ:
                Path(f"held-{rank}").touch()
                while not Path("warned").exists():
                    time.sleep(0.02)
                time.sleep(1)
                dist.barrier()
                Path(f"survived-{rank}").touch()
                sys.exit(0)
    """
    job = submit(quits).wait_for_files("held-0", "held-1")
    ask("scancel", "-s", "USR1", "1")
    assert (job.succeeds().result["weights"], job.failures) == (clean, [("preempted", None)])
    assert (tmp_path / "survived-1").exists()


def test_a_requeue_repeats_no_finished_command_and_spares_the_rest_of_an_array(cluster, tmp_path):
    write(tmp_path / "once.py", "import os; open('ran-' + os.environ['SLURM_ARRAY_TASK_ID'], 'a').write('x')")
    quits_once = """
        import os, signal, sys
        if os.environ["SLURM_ARRAY_TASK_ID"] == "1" and "SLURM_RESTART_COUNT" not in os.environ:
            signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
            os.kill(os.getppid(), signal.SIGUSR1)
            signal.pause()
    """
    write(tmp_path / "quits.py", quits_once)
    healrun = shlex.join(HEALRUN)
    ask("sbatch", "-D", tmp_path, "-a0-1", "-t10", "--wrap", f"set -e; {healrun} once.py; {healrun} quits.py")
    wait_for(lambda: ask("squeue", "-h", "-t", "all", "-o", "%T").split() == ["COMPLETED"] * 2, "both tasks")
    assert sorted(ask("squeue", "-h", "-t", "all", "-O", "restartcnt").split()) == ["0", "1"]
    assert [path.read_text() for path in tmp_path.glob("ran-?")] == ["x", "x"]


def test_scancel_is_final_until_a_new_job_continues(submit, tmp_path, clean):
    job = submit(HELD).wait_for_files("held-0", "held-1")
    ask("scancel", "1")
    job.exits(143)
    assert "it was cancelled, so it is not requeued" in log(tmp_path)
    assert "to continue: submit the job again" in log(tmp_path)
    job = submit(flags="--continue").succeeds()
    assert (job.result["weights"], job.steps.count(8)) == (clean, 1)


def test_a_hopeless_job_is_not_requeued(submit, tmp_path):
    submit("def join(): raise ValueError('typo')").fails()
    assert field("restartcnt") == "0"
    assert "the job is not requeued" in log(tmp_path)


def test_a_job_whose_allocations_end_before_it_saves_is_given_up(cluster, start, tmp_path):
    never_saves = """
        import os, pathlib, signal, sys
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        os.kill(os.getppid(), signal.SIGUSR1)
        signal.pause()
    """
    start(f"submit --wait --time 10 -- {write(tmp_path / 'job.py', never_saves)}").fails()
    assert field("restartcnt") == "2"
    assert "cut off 3 times in a row before it saved" in log(tmp_path)


def test_words_reach_the_script_and_sbatch_as_they_were_typed(cluster, start, tmp_path):
    write(tmp_path / "show.py", "import json, sys; json.dump(sys.argv[1:], open('seen.json', 'w'))")
    words = ["$(touch hacked)", "a b", "it's", '"', "line\r\n#SBATCH --hold", "", "größe", "--", "{0}"]
    comment = 'a "b" #c \\ $d'
    script = subprocess.check_output(
        [*HEALRUN, "submit", "--dry-run", "--comment", comment, "--", "show.py", *words], cwd=tmp_path
    )
    assert subprocess.run(["sbatch", "--wait"], input=script, cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "seen.json").read_text()) == words
    assert field("comment:40") == comment


def test_sbatchs_refusal_comes_back_in_its_own_words(cluster, start):
    assert "invalid partition specified: nowhere" in start(f"submit -p nowhere -- {TRAIN}").exits(2).console
    assert start(f"submit -o absent/log -- {TRAIN}").exits(2).says("'absent', does not exist")
