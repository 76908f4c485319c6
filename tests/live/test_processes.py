"""Signals, and that no process outlives the job."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import HEALRUN, wait_for, write

# A rank that ignores SIGTERM, with a child that ignores it too and a daemon that has left its session.
STUBBORN = """
    import os, signal, sys, time
    rank = os.environ["RANK"]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not os.fork():
        if not os.fork():
            os.setsid()
            if os.fork():
                os._exit(0)
            open(f"ready{rank}", "w")
        time.sleep(600)
    while not (rank == "1" and os.path.exists("crash")):
        time.sleep(0.02)
    os._exit(3)
"""
NOTES_SIGNALS = """
    import os, signal, sys, time
    for number in signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda number, _: open(signal.Signals(number).name, "w"))
    open("ready", "w")
    while not os.path.exists("finish"):
        time.sleep(0.02)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_job_and_everything_in_it(run, number):
    job = run(STUBBORN, "--nproc-per-node 2 --shutdown-timeout 0.5").wait_for_files("ready0", "ready1")
    job.process.send_signal(number)
    job.exits(128 + number)
    assert job.processes() == []
    assert (job.report["outcome"], len(job.attempts)) == ("stopped", 1)
    assert job.attempts[0]["cause"] == (None if number == signal.SIGINT else "preempted")


def test_nothing_outlives_a_sigkill_to_healrun(run):
    job = run(STUBBORN, "--nproc-per-node 2").wait_for_files("ready0", "ready1")
    assert job.report["outcome"] == "running"
    os.killpg(job.process.pid, signal.SIGKILL)
    wait_for(lambda: not job.processes(), "every process gone")
    assert job.report["outcome"] == "lost"


def test_nothing_outlives_a_failure(run, tmp_path):
    job = run(STUBBORN, "--nproc-per-node 2 --max-restarts 0").wait_for_files("ready0", "ready1")
    (tmp_path / "crash").touch()
    assert job.fails().processes() == []
    assert job.failures == [("unknown", 1)]


def test_nothing_outlives_a_success(run):
    job = run("import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)")
    assert job.succeeds().processes() == []


def test_a_gloo_thread_that_is_late_does_not_abort_a_finished_rank(run, tmp_path):
    job = run(
        """
        import os, threading, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        begun = threading.Event()
        def late(_):
            begun.set()
            for _ in range(50):
                torch.ones(400, 400) @ torch.ones(400, 400)
            open("rested", "w")
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(late)
            open("attached", "w")
            begun.wait()
        else:
            while not os.path.exists("attached"):  # or the callback could run in the main thread
                time.sleep(0.02)
            dist.all_reduce(torch.ones(1))
        """,
        "--nproc-per-node 2 --max-restarts 0",
    )
    job.succeeds()
    assert (tmp_path / "rested").exists()


@pytest.mark.parametrize("last_owner", ["model", "copy.deepcopy(model)"])
def test_a_gloo_thread_that_is_late_does_not_deadlock_with_the_freeing_of_a_model(run, last_owner):
    job = run(
        f"""
        import copy, os, time, torch, torch.distributed as dist
        import torch.distributed.nn  # as in a standby. Imported later, its default arguments would keep the group
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model = {last_owner}
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
            dist.destroy_process_group()
            open("freeing", "w")
            del model
        else:
            while not os.path.exists("freeing"):
                time.sleep(0.02)
            time.sleep(0.2)
            dist.all_reduce(torch.ones(1))
        """,
        "--nproc-per-node 2 --max-restarts 0 --stall-timeout 20",
    )
    job.succeeds()


def test_ctrl_c_during_the_imports_shows_no_traceback(run, tmp_path):
    write(tmp_path / "slow/msgspec.py", "import time; open('importing', 'w'); time.sleep(600)")
    job = run("", env={"PYTHONPATH": str(tmp_path / "slow")}).wait_for_files("importing")
    job.process.send_signal(signal.SIGINT)
    assert job.exits(130).console == ""


def test_a_second_ctrl_c_cuts_the_grace_short(run):
    job = run(STUBBORN, "--shutdown-timeout 1000").wait_for_files("ready0")
    wait_for(lambda: job.process.send_signal(signal.SIGINT) or job.process.poll(), "the end")
    # A last Ctrl-C may come as Python shuts down. A shell shows both as 130.
    assert job.process.returncode in (130, -signal.SIGINT)
    assert job.says("stopped by SIGINT") and job.processes() == []


def test_ranks_get_their_grace_and_keep_their_children_through_it(train):
    saves_on_sigterm = """
        def on_term(*_):
            time.sleep(6)  # longer than survivors of a failure get
            torch.save(state(), OUT / "preempted.pt")
            os._exit(0)
        def after_step():
            signal.signal(signal.SIGTERM, on_term)
            open("ready", "w")
            time.sleep(600)
    """
    job = train(saves_on_sigterm, args="--workers 1").wait_for_files("ready")
    job.process.terminate()
    assert job.exits(143).says("last good checkpoint: out/preempted.pt")
    assert job.processes() == []


def test_a_survivor_may_finish_its_checkpoint(train, clean):
    slow_save = """
        class Slow:
            def __reduce__(self):
                open("saving", "w")
                time.sleep(7)
                return int, ()
        def save():
            slow = epoch == 1 and once(f"slow{rank}")
            if rank == 0:
                torch.save({**state(), "slow": Slow() if slow else 0}, OUT / f"epoch_{epoch}.pt")
            elif slow:
                while not os.path.exists("saving"):
                    time.sleep(0.02)
                die()
        def load():
            return torch.load(args.resume, weights_only=False) if args.resume else None
    """
    job = train(slow_save, ranks=2).succeeds()
    assert (job.steps, job.result["weights"]) == (list(range(1, 17)), clean)


def test_usr1_and_usr2_are_forwarded_and_nohup_is_respected(run, tmp_path):
    job = run(NOTES_SIGNALS, launcher=["nohup", *HEALRUN]).wait_for_files("ready")
    for number in signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        job.process.send_signal(number)
    job.wait_for_files("SIGUSR1", "SIGUSR2")
    (tmp_path / "finish").touch()
    assert len(job.succeeds().attempts) == 1


def test_usr1_does_not_kill_a_script_that_has_no_handler(run, tmp_path):
    job = run(NOTES_SIGNALS.replace("signal.SIGUSR1, ", "signal.SIGUSR2, ")).wait_for_files("ready")
    job.process.send_signal(signal.SIGUSR1)
    wait_for(lambda: job.says("SIGUSR1 was not passed on"), "a warning")
    (tmp_path / "finish").touch()
    assert len(job.succeeds().attempts) == 1


def test_signals_to_handle_makes_usr1_stop_the_job(run):
    job = run(NOTES_SIGNALS, "--signals-to-handle SIGUSR1 --shutdown-timeout 2").wait_for_files("ready")
    job.process.send_signal(signal.SIGUSR1)
    job.exits(128 + signal.SIGUSR1).wait_for_files("SIGUSR1")


def test_ctrl_z_suspends_the_ranks_too(run, tmp_path):
    job = run(NOTES_SIGNALS).wait_for_files("ready")
    rank = next(p for p in job.processes() if "RANK" in p.environ())
    job.process.send_signal(signal.SIGTSTP)
    wait_for(lambda: rank.status() == psutil.Process(job.process.pid).status() == "stopped", "both stopped")
    (tmp_path / "finish").touch()
    job.process.send_signal(signal.SIGCONT)
    job.succeeds()


def test_the_shells_own_children_are_left_alone(run):
    job = run("pass", launcher=["sh", "-c", 'sleep 600 & exec "$@"', "sh", *HEALRUN]).succeeds()
    assert [process.name() for process in job.processes()] == ["sleep"]


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(start, tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")
    source = """
        import os, subprocess, time
        assert os.getppid() == 1
        orphan = subprocess.check_output("true & echo $!", shell=True, text=True).strip()
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.02)
        open("reaped", "w")
        time.sleep(600)
    """
    write(tmp_path / "script.py", source)
    job = start("script.py", launcher=[*unshare, *HEALRUN]).wait_for_files("reaped")
    psutil.Process(job.process.pid).children()[0].terminate()
    job.exits(143)


def test_the_supervisor_does_not_take_the_exit_code_of_a_command_that_a_thread_runs(tmp_path):
    supervisor = """
        from healrun.slurm import commands
        from healrun.system.event_loop import EventLoop
        from healrun.system.processes import Processes
        loop = EventLoop(on_fault=print)
        processes = Processes(loop, "a word that is in no environment")
        for _ in range(10):
            try:  # its output stays open for a while, so the loop hears of its end before the thread does
                loop.in_thread(lambda: commands.call("sh", "-c", "echo Access denied >&2; sleep 0.05 & exit 1"))
            except commands.SlurmError as error:
                print(error)
        processes.close()
    """
    said = subprocess.check_output([sys.executable, write(tmp_path / "supervisor.py", supervisor)], text=True)
    assert said.splitlines() == ["Access denied"] * 10
