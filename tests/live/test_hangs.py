"""Hangs are caught, named and cured, and honest waits are left alone."""

import os
import signal
import subprocess
import time

import pytest

from harness import ACCUMULATES, wait_for, write

QUICK = "--hang-timeout 2"
HELPERS = """
    import ctypes, subprocess, sys, threading
    from datetime import timedelta
    def block(): threading.Event().wait()
    def spin(seconds=600):
        end = time.monotonic() + seconds
        while time.monotonic() < end: pass
    def hold_gil():
        net.body[0].weight.sum().item()  # a real GPU would finish its queue anyway, but the stand-in needs the GIL
        ctypes.PyDLL(None).sleep(600)
    def stop():
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)  # healrun wakes it for its stack, which is time enough for this small job to finish
"""


def in_dataset(fault):
    return f"""
        def in_dataset(index):
            if epoch == 2 and last_rank() and once():
                open("sample", "w").write(str(index))
                {fault}
    """


def in_forward(fault):
    return f"""
        def in_forward(output):
            if step == 9 and last_rank() and once():
                {fault}
            return output
    """


@pytest.mark.parametrize(
    "backend, fault, ranks, workers",
    [("gloo", "block", 2, 0), ("nccl", "block", 2, 1), ("gloo", "spin", 2, 2), ("gloo", "hold_gil", 1, 1)],
    indirect=["backend"],
)
def test_a_hang_in_the_data_set_names_the_sample(train, clean, backend, fault, ranks, workers):
    job = train(HELPERS, in_dataset(f"{fault}()"), ranks=ranks, flags=QUICK, args=f"--workers {workers}").succeeds()
    assert (job.result["weights"], job.failures) == (clean, [("hang", ranks - 1)])
    first = job.attempts[0]
    assert f"loading sample {(job.folder / 'sample').read_text()}" in first["summary"]
    assert first["place"].startswith("changes.py:") and first["place"].endswith(f"in {fault}")
    assert ("rank 0 waiting in all_reduce #" in first["summary"]) == (ranks == 2)
    assert sorted(group["ranks"] for group in first["facts"]["stacks"]) == [[rank] for rank in range(ranks)]
    assert job.processes() == []


@pytest.mark.parametrize(
    "backend, fault, ranks",
    [("gloo", "hold_gil", 2), ("nccl", "hold_gil", 2), ("gloo", "stop", 2), ("gloo", "spin", 1), ("gloo", "stop", 1)],
    indirect=["backend"],
)
def test_a_hang_in_forward_names_the_line(train, clean, backend, fault, ranks):
    no_ddp = "wrap = lambda net: net" if ranks == 1 else ""
    job = train(HELPERS, no_ddp, in_forward(f"{fault}()"), ranks=ranks, flags=QUICK).succeeds()
    assert (job.result["weights"], job.failures) == (clean, [("hang", ranks - 1)])
    assert job.attempts[0]["place"].endswith(f"in {fault}")


def test_sequence_numbers_stand_in_for_the_flight_recorder(train):
    env = {"TORCH_FR_BUFFER_SIZE": "0"}
    job = train(HELPERS, in_forward("block()"), ranks=2, flags=QUICK, env=env).succeeds()
    assert job.failures == [("hang", 1)]
    counts = job.attempts[0]["facts"]["collectives"]
    assert counts["0"]["0"] == [counts["1"]["0"][0] + 1, None]


def test_a_sample_that_hangs_twice_is_skipped_and_named(train):
    bad_sample = "def in_dataset(index):\n if index == 41 and epoch >= 2: block()"
    job = train(HELPERS, bad_sample, flags=QUICK, args="--workers 1").succeeds()
    assert job.remedies == [["resume"], ["skip_sample", "resume"]]
    assert job.steps[-1] == 16
    assert job.says("THE EXPERIMENT WAS ALTERED by skip_sample: sample 41 hung twice")


def test_a_batch_that_hangs_the_model_twice_is_skipped(train):
    bad_batch = """
        def forward(self, x):
            if step == 9 and once("noted"):
                open("bad", "w").write(str(x.sum().item()))
            if step == 9 and open("bad").read() == str(x.sum().item()):
                block()
            return self.body(x)
        Net.forward = forward
    """
    job = train(HELPERS, bad_batch, flags=QUICK).succeeds()
    assert (job.remedies[1], job.steps[-1]) == (["skip_batch", "resume"], 16)
    assert job.says("rank 0's batch in step 10 hung twice")


def test_a_collective_timeout_grows_for_a_rank_at_honest_work(train, clean):
    validates = """
        def join():
            dist.init_process_group("gloo")
            global hasty
            hasty = dist.new_group(timeout=timedelta(seconds=3))
        def after_epoch():
            if epoch == 2:
                if rank == 0:
                    spin(7)
                dist.barrier(hasty)
        def save():
            if rank == 0 and epoch != 2:
                torch.save(state(), OUT / f"epoch_{epoch}.pt")
    """
    job = train(HELPERS, validates, ranks=2).succeeds()
    assert (job.failures, job.remedies) == ([("hang", 0)], [["longer_timeout", "resume"]])
    assert job.result["weights"] == clean


def test_mismatched_collectives_stop_the_job_with_both_call_sites(train, backend):
    extra_barrier = "def after_step():\n if step == 6 and rank == 1: dist.barrier()"
    job = train(extra_barrier, ranks=2, flags=QUICK).fails()
    assert [cause for cause, _ in job.failures] == ["collective_mismatch"] * 2
    summary = job.attempts[1]["summary"]
    assert "barrier #" in summary and "changes.py:2 in after_step" in summary
    assert "in all_reduce #" in summary and ("in train_on" in summary or backend == "nccl")  # whose host runs ahead


def test_the_rank_that_ran_out_of_data_is_named_and_ends_each_epoch(train, backend):
    uneven = """
        def make_loader(data, sampler):
            return DataLoader(torch.utils.data.Subset(data, range(32 - 8 * rank)), 8)
        def after_step():
            if step == 7 and last_rank() and once():
                die()
    """
    job = train(uneven, ranks=2, flags=QUICK).succeeds()
    assert job.failures == [("collective_mismatch", 1), ("killed", 1)]
    assert job.says("rank 1 ran out of data after 3 batches, and rank 0 has 4")
    assert job.remedies == [["end_with_shortest", "restart"], ["resume"]] and job.steps[-1] == 12
    assert job.says("THE EXPERIMENT WAS ALTERED by end_with_shortest: the ranks have from 3 to 4 batches")


def test_a_rank_that_raised_but_cannot_exit_has_failed(train):
    lingers = "def after_step():\n threading.Thread(target=block).start()\n raise MemoryError"
    assert train(HELPERS, lingers, flags=f"{QUICK} --max-restarts 0").fails().failures == [("host_oom", 0)]


def test_a_rank_that_raised_and_is_slow_to_shut_down_is_not_outweighed_by_its_waiting_peer(train):
    slow_exit = """
        import atexit
        from _healrun_probe.runtime import channel
        def after_step():
            if rank == 0 and step == 3:
                atexit.register(lambda: channel._hang_up() or time.sleep(600))  # as Python does in its shutdown
                raise MemoryError
    """
    assert train(slow_exit, ranks=2, flags=f"{QUICK} --max-restarts 0").fails().failures == [("host_oom", 0)]


HONEST_WAITS = {
    "slow start-up": "def load(): time.sleep(5)\ndef in_dataset(_): time.sleep(5 * once())",
    "a slow checkpoint": """
        class Slow:
            def __reduce__(self): return time.sleep(5) or (int, ())
        def save(): torch.save({**state(), "slow": Slow() if epoch == 1 else 0}, OUT / "last.pt")
    """,
    "compilation": """
        def backend(graph, inputs): return time.sleep(5) or graph
        compiled = torch.compile(lambda output: output + 0, backend=backend)
        def in_forward(output): return compiled(output) if step == 9 else output
    """,
    "a child at work": in_dataset("""subprocess.run(["timeout", "5", "sh", "-c", "while :; do :; done"])"""),
    "a sampler that is one long forward pass": """
        class Sampler(nn.Module):
            def forward(self):
                for _ in range(120):
                    net(loader.dataset.x)
        def in_forward(output):
            spin(0 if net.training else 0.1)
            return output
        def after_epoch():
            if epoch == 1:
                net.eval()
                Sampler()()
                net.train()
    """,
    "a download": """
        import socket
        def trickle(line):
            for _ in range(50):
                time.sleep(0.1)
                line.send(b"x")
        def in_dataset(index):
            if epoch == 2 and once():
                ours, theirs = socket.socketpair()
                threading.Thread(target=trickle, args=(theirs,)).start()
                ours.makefile("rb").read(50)
    """,
}


@pytest.mark.parametrize("name", HONEST_WAITS)
def test_no_false_alarm(train, name):
    assert len(train(HELPERS, HONEST_WAITS[name], flags=QUICK).succeeds().attempts) == 1


def test_a_long_validation_on_rank_0_is_no_hang_and_a_silent_one_gets_a_warning(train):
    validates = """
        def after_epoch():
            end = time.monotonic() + 12  # more than five deadlines, nearly all of it inside forward
            while (epoch, rank) == (1, 0) and time.monotonic() < end:
                with torch.no_grad():
                    net(loader.dataset.x)
            while (epoch, rank) == (2, 0) and "in after_epoch;" not in open("console").read():
                time.sleep(0.5)
        def in_forward(output):
            time.sleep(0.2 * (not torch.is_grad_enabled()))
            return output
    """
    job = train(validates, ranks=2, flags=QUICK).succeeds()
    assert len(job.attempts) == 1
    assert job.says("rank 0 is at changes.py:8 in after_epoch; it may be at honest work")


def test_a_debugger_at_its_prompt_is_no_hang(train):
    job = train(in_forward("breakpoint()"), flags=QUICK, stdin=subprocess.PIPE)
    wait_for(lambda: "(Pdb)" in job.console, "the prompt")
    time.sleep(5)
    job.process.communicate(b"c\n")
    assert len(job.succeeds().attempts) == 1


AWAITS_GO = in_dataset("""[time.sleep(0.02) for _ in iter(lambda: os.path.exists("go"), True)]""")


def test_a_job_that_is_suspended_and_continued_is_no_hang(train):
    job = train(AWAITS_GO, flags="--hang-timeout 4").wait_for_files("sample")
    everyone = job.processes()
    for process in everyone:
        process.suspend()
    time.sleep(6)
    os.kill(job.process.pid, signal.SIGCONT)  # the supervisor wakes first, and finds its rank stopped
    time.sleep(0.5)
    (job.folder / "go").touch()
    for process in everyone:
        process.resume()
    assert len(job.succeeds().attempts) == 1


def test_a_change_of_the_clock_is_no_hang(train, tmp_path):
    jumps = "import os, time\nreal = time.time\ntime.time = lambda: real() + 86400 * os.path.exists('sample')"
    write(tmp_path / "site/sitecustomize.py", jumps)
    job = train(in_dataset("time.sleep(2)"), env={"PYTHONPATH": str(tmp_path / "site")}).succeeds()
    (attempt,) = job.attempts
    assert attempt["ended"] - attempt["started"] > 86400


@pytest.mark.parametrize("flags", ["--hang-timeout 0", "--hang-timeout 1 --max-restarts 0"])
def test_the_verdict_is_off_when_asked_or_with_no_restart_left(train, flags):
    job = train(AWAITS_GO, flags=flags).wait_for_files("sample")
    if "restarts" in flags:
        wait_for(lambda: job.says("with no restart left, the job is left to run"), "a warning")
    else:
        time.sleep(3)
    (job.folder / "go").touch()
    assert len(job.succeeds().attempts) == 1


def test_a_crash_in_native_code_is_placed(train):
    job = train(HELPERS, in_forward("ctypes.string_at(0)")).succeeds()
    assert (job.failures, job.attempts[0]["place"].split()[-1]) == ([("segfault", 0)], "in_forward")


def test_memory_that_runs_out_inside_try_and_finally_is_cured(train, clean, backend):
    finally_destroys = """
        def in_forward(output):
            if step == 5 and last_rank() and len(output) == 8:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            return output
        def main(main=main):
            try:
                main()
            finally:
                if sys.exc_info()[0]:
                    dist.destroy_process_group()
    """
    job = train(ACCUMULATES, finally_destroys, ranks=2, args="--batch-size 8").succeeds()
    assert (job.failures, job.remedies[0][0], job.result["weights"]) == ([("device_oom", 1)], "split_batch", clean)
