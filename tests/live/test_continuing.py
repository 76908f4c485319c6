"""`--continue`, after a failure, a stop and the loss of a machine."""

import json
import shlex
import signal
import subprocess

from harness import HEALRUN, TRAIN, free_port, wait_for, write
from healrun.job import past_jobs

HELD_AT_10 = """
    def after_step():
        if step == 10 and not Path("go").exists():
            Path(f"held-{rank}").touch()
            time.sleep(600)
"""


def stored(folder):
    return [job.saved.snapshot.state for job in past_jobs.latest(folder)]


def test_the_closing_command_continues_a_failed_job_with_the_flag_that_was_advised(train, start, tmp_path, clean):
    hidden_option = """
        def load():
            return torch.load(os.environ["FROM"]) if "FROM" in os.environ else None
        def add_options(parser):
            pass
    """
    bug = "def after_step():\n if step == 10: raise ValueError('typo')"
    failed = train(hidden_option, bug, flags="--max-restarts 0").fails()
    (line,) = [line for line in failed.said if line.startswith("to continue: healrun ")]
    write(tmp_path / "changes.py", hidden_option)
    job = start(["--resume-arg", "env:FROM={checkpoint}", *shlex.split(line)[3:]]).succeeds()
    assert (job.result["weights"], job.steps.count(8), job.failures) == (clean, 1, [("user_error", 0)])
    assert not job.says("to continue")


def test_a_job_is_not_taken_over_until_its_machine_is_lost(train, tmp_path, clean):
    overwrites = "def save():\n torch.save(state(), OUT / 'last.pt')"
    first = train(HELD_AT_10, overwrites).wait_for_files("held-0")
    assert train(HELD_AT_10, overwrites, flags="--continue", console="2").exits(2).says("is still running")
    wait_for(lambda: [job for job in past_jobs.latest(tmp_path) if job.best and job.best.step == 8], "the state")
    first.end()
    listed = json.loads(subprocess.check_output([*HEALRUN, "checkpoints", "--json"], cwd=tmp_path))
    assert {"step": 8, "job_state": "lost", "path": str(first.out / "last.pt")}.items() < listed[0].items()

    # A start without the flag, which is stopped in time, does not hide that job.
    (began,) = [state.began for state in stored(tmp_path)]
    mistake = train("def join():\n Path('begun').touch()\n time.sleep(600)").wait_for_files("begun")
    mistake.process.send_signal(signal.SIGINT)
    assert mistake.exits(130).says("unfinished, with out/last.pt at step 8")
    assert [state.began for state in stored(tmp_path)] == [began, began]

    job = train(overwrites, flags="--continue").succeeds()
    assert (job.result["weights"], job.steps.count(8)) == (clean, 1)


def test_two_nodes_continue_with_their_remedies_although_only_one_has_the_state(start, tmp_path, clean):
    unused = "def wrap(net):\n net.spare = nn.Linear(1, 1)\n return DistributedDataParallel(net)"
    shared = f"OUT = Path({str(tmp_path / 'out')!r})"

    def nodes(*folders):
        flags = f"--continue --nnodes 2 --master-port {free_port()}"
        for folder in folders:
            write(tmp_path / folder / "changes.py", HELD_AT_10, unused, shared)
        return [start(f"{flags} --node-rank {n} {TRAIN}", tmp_path / folder) for n, folder in enumerate(folders)]

    jobs = [job.wait_for_files(f"held-{n}") for n, job in enumerate(nodes("a", "b"))]
    jobs[0].process.send_signal(signal.SIGINT)
    assert all(job.exits(130).says("to continue: healrun --continue --nnodes") for job in jobs)
    for job in jobs:
        (job.folder / "go").touch()
    job, _ = [job.succeeds() for job in nodes("b", "a")]
    assert (job.result["weights"], job.steps[0]) == (clean, 9)
    assert job.remedies == [["find_unused_parameters", "restart"], ["resume"]]


def test_a_drill_leaves_no_job_to_continue(start, tmp_path):
    write(tmp_path / "script.py", "raise SystemExit(1)")
    assert not start("drill script.py").exits(1).says("to continue")
    assert not stored(tmp_path)


def test_a_state_that_cannot_be_written_or_read_is_said_to_be_so(run, tmp_path):
    assert run("raise ValueError").fails().says("to continue")
    (path,) = tmp_path.glob(".healrun/*/state-*")
    path.write_text("{")
    assert run("", flags="--continue").exits(2).says("cannot be continued")
    (tmp_path / ".healrun").rename(tmp_path / "old")
    (tmp_path / ".healrun").touch()
    job = run("raise ValueError", flags="--continue").fails()
    assert job.says("its state cannot be written") and not job.says("to continue")
