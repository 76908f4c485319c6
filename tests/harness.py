"""Runs real jobs, and waits on what they do rather than on the clock."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from healrun.record import journal
from healrun.record.merge import whole_report

ROOT = Path(__file__).parent.parent
TRAIN = ROOT / "tests" / "jobs" / "train.py"
QUICK_LINK = ROOT / "tests" / "quick_link"
HEALRUN = [sys.executable, "-m", "healrun"]
# The first line of a script that wants torch as train.py has it, which takes half the time.
IMPORT_TORCH = f"import sys; sys.path.append({str(TRAIN.parent)!r}); from train import torch"
QUICK_TORCH = f"import sys; sys.path.append({str(TRAIN.parent)!r}); import quick_torch; quick_torch.import_torch()"
TORCHRUN = [sys.executable, "-c", f"{QUICK_TORCH}; import torch.distributed.run as r; r.main()"]
PATIENCE = 180
# healrun reports its own errors and goes on, so only these words show that a part of it did not work.
SWALLOWED_ERROR = re.compile(
    r"the probe's hook|a bug in healrun|a probe's message was ignored|runs without the probe"
    r"|\(healrun_policies\.\S+\) (failed|could not be loaded)"
)

KILL_AT_10 = """
def after_step():
    if step == 10 and last_rank() and once():
        die()
"""
SPAWNER = f"""
    import os, sys
    sys.path.insert(0, {str(TRAIN.parent)!r})
    import train, torch.multiprocessing as mp
    def worker(rank):
        train.join = lambda: train.dist.init_process_group("gloo", rank=rank, world_size=2)
        train.main()
    if __name__ == "__main__":
        mp.spawn(worker, nprocs=2)
"""
ACCUMULATES = """
    def add_options(parser):
        parser.add_argument("--resume")
        parser.add_argument("--accum-steps", type=int, default=1)
    batches = 0
    def train_on(x, y):
        global batches
        batches += 1
        (nn.functional.mse_loss(model(x.to(net.body[0].bias)), y.to(net.body[0].bias)) / args.accum_steps).backward()
        if batches % args.accum_steps:
            return False
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return True
"""
ON_GPU = (
    ACCUMULATES
    + """
    def join():
        torch.cuda.set_device(0)
        dist.init_process_group("nccl")
    def wrap(net):
        return DistributedDataParallel(net.cuda(), device_ids=[0])
    def occupy_gpu(seconds):
        torch.cuda._sleep(int(seconds * 2e9))  # clock cycles
"""
)


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.02)
    return found


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


def go_on_once_asked_to_save(jobs, step, times=1):
    """The ranks of jobs/staged.py wait inside this step, so its end is where they will agree to save."""

    def is_asked():
        said = sum("saving a checkpoint before" in line for job in jobs for line in job.said)
        return said >= times or any(job.process.poll() is not None for job in jobs)

    wait_for(is_asked, "the order to save")
    (jobs[0].folder / f"go-{step}").touch()


def checkpoint_steps(job):
    return sorted(int(path.name.partition("-")[2]) for path in job.out.glob("checkpoint-*"))


def write(path, *sources):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(textwrap.dedent, sources)))
    return path


def plug_in(folder, name, source):
    """Installs a policy into a folder, and returns the environment in which healrun finds it."""
    write(folder / f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1")
    write(folder / f"{name}-1.dist-info/entry_points.txt", f"[healrun.policies]\n{name} = {name}:policy")
    write(folder / f"{name}.py", source)
    return {"PYTHONPATH": str(folder)}


def install_fake_nccl(folder):
    """Returns the environment in which each process group has NCCL's manners. As a library, it is no user's code."""
    packages = folder / "site-packages"
    shutil.copytree(ROOT / "tests" / "fake_nccl", packages / "fake_nccl", dirs_exist_ok=True)
    write(packages / "fake_nccl-1.dist-info/METADATA", "Name: fake_nccl\nVersion: 1")
    write(packages / "fake_nccl-1.dist-info/entry_points.txt", "[torch.backends]\nfake_nccl = fake_nccl:install")
    return {"PYTHONPATH": str(packages), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}


def default_signals():
    for number in signal.SIGINT, signal.SIGHUP, signal.SIGTSTP:
        signal.signal(number, signal.SIG_DFL)


class Job:
    """A launcher at work in a folder of its own."""

    def __init__(self, folder, words, env=None, launcher=HEALRUN, console="console", expects=None, **popen):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.out = folder, folder / "out"
        self.tag = f"{folder}-{time.monotonic_ns()}"
        self.env = {**os.environ, "XDG_STATE_HOME": str(folder / "state"), "TEST_TAG": self.tag, **(env or {})}
        if re.search(r"--node-rank|--rdzv-backend|\bsubmit\b", str(words)):
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [self.env.get("PYTHONPATH"), str(QUICK_LINK)]))
        self._console = folder / console
        self._expects = expects  # words of an error in healrun that the test brings about
        with open(self._console, "wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
            self.process = subprocess.Popen(
                [*launcher, *(shlex.split(words) if isinstance(words, str) else words)],
                cwd=folder,
                env=self.env,
                start_new_session=True,
                **{**streams, "preexec_fn": default_signals, **popen},
            )

    @property
    def console(self):
        return self._console.read_text(errors="replace")

    @property
    def said(self):
        return [line.removeprefix("healrun: ") for line in self.console.splitlines() if line.startswith("healrun: ")]

    @property
    def steps(self):
        log = self.folder / "steps.log"
        return list(map(int, log.read_text().split())) if log.exists() else []

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def report(self):
        """This is what `healrun report --json` prints, without the second that a process would take."""
        return json.loads(json.dumps(whole_report(journal.find(self.folder, None))))

    @property
    def attempts(self):
        return self.report["attempts"]

    @property
    def failures(self):
        return [(attempt["cause"], attempt["rank"]) for attempt in self.attempts if attempt["cause"]]

    @property
    def remedies(self):
        return [attempt["remedies"] for attempt in self.attempts if attempt["remedies"]]

    def says(self, words):
        return any(words in line for line in self.said)

    def exits(self, code):
        assert self.process.wait(PATIENCE) == code, self.console[-4000:]
        return self.had_no_error_of_its_own()

    def had_no_error_of_its_own(self):
        errors = [line for line in self.console.splitlines() if SWALLOWED_ERROR.search(line)]
        assert [line for line in errors if not (self._expects and self._expects in line)] == []
        return self

    def succeeds(self):
        return self.exits(0)

    def fails(self):
        return self.exits(1)

    def wait_for_files(self, *names):
        wait_for(lambda: all((self.folder / name).exists() for name in names), names)
        return self

    def wait_until_all_know_of(self, checkpoint, nodes="*"):
        """A save counts as torn if its node dies before the others have heard of it."""

        def known():
            journals = [path.read_text() for path in self.folder.glob(f".healrun/*/journal-{nodes}.jsonl")]
            return journals and all(checkpoint in journal for journal in journals)

        wait_for(known, f"every node's word of {checkpoint}")
        return self

    def processes(self):
        """Every living process that this job's launcher started, however it has hidden since."""
        everyone = psutil.process_iter(["environ", "status"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TEST_TAG") == self.tag]

    def end(self):
        for process in self.processes():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
        self.process.wait()
