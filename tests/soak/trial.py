"""One job and its faults, all drawn from one seed. It runs in mount and network namespaces of its own."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil

from harness import HEALRUN, Job, free_port, install_fake_nccl, wait_for
from healrun.record import journal
from healrun.record.report import build_report
from healrun.system.errors import UsageError

from .faults import FAULTS, flip_bit
from .witness import Witness

SCRIPT = Path(__file__).with_name("script.py")
STEPS_BETWEEN_SAVES = 5
TEMPORARY = Path("/dev/shm/tmp")


class Trial:
    hang_timeout = 4

    def __init__(self, seed, folder, steps):
        self.random, self.folder = random.Random(seed), folder
        self.nodes = self.random.choice([1, 1, 1, 1, 2, 2, 2, 3])
        self.ranks = max(self.nodes, 2)
        self.style = self.random.choice(["in_place", "rename", "rotate", "shards"])
        self.env = {"SOAK_STYLE": self.style, "SOAK_STEPS": str(steps), "SOAK_OPTION": self.random.choice(["", "1"])}
        self.env |= {"TMPDIR": str(TEMPORARY), "GLOO_SOCKET_IFNAME": "lo", "HEALRUN_NO_STANDBY": ""}
        self.backend = "nccl" if seed % 2 else "gloo"
        if self.backend == "nccl":
            self.env |= install_fake_nccl(folder)
        port = free_port()
        self._meeting = self.random.choice(
            [f"--master-port {port}", f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host={{}}"]
        )
        self.altered = False
        self.witness = Witness()
        self.jobs, self.started, self.struck, self.expected = [None] * self.nodes, [], [], []

    # What faults may ask for.

    def any_rank(self):
        return self.random.randrange(self.ranks)

    def process_of(self, rank):
        return psutil.Process(self.witness.pids[rank])

    def standbys(self):
        children = [child for job in self.jobs for child in psutil.Process(job.process.pid).children()]
        return [c for c in children if c.pid not in self.witness.pids.values() and str(SCRIPT) in c.cmdline()]

    def order(self, fault, rank):
        (self.folder / f"order-{fault}-{rank}").touch()

    def start_node(self, node):
        meeting = f"--nnodes {self.nodes} --node-rank {node} {self._meeting.format(int(not node))}" * (self.nodes > 1)
        words = f"--nproc-per-node {self.ranks // self.nodes} --hang-timeout {self.hang_timeout} {meeting} {SCRIPT}"
        self.jobs[node] = Job(self.folder, words, self.env, console=f"console-{len(self.started)}-node-{node}")
        self.started.append(self.jobs[node])

    def kill_node(self, node):
        job = self.jobs[node]
        job.process.kill()
        job.process.wait()
        wait_for(lambda: not job.processes(), "the end of a killed supervisor's processes")
        # A new job takes whatever the script finds. Other nodes may not have heard of this one's very last save.
        self.witness.may_go_back = float("inf") if self.nodes == 1 else STEPS_BETWEEN_SAVES

    def start_again(self):
        assert [job.process.wait(60) for job in self.jobs] == [1] * self.nodes
        for node in range(self.nodes):
            self.start_node(node)

    def ended(self):
        return any(job.process.poll() is not None for job in self.jobs)

    def wait_for(self, condition, what):
        def over():
            ended, met = self.ended(), condition()
            assert met or not ended, f"the job ended before {what}"
            return met

        return wait_for(over, what)

    def reports(self):
        """Of each job, oldest first."""
        try:
            paths = [journal.find(self.folder, str(record)) for record in self._records()]
        except UsageError:  # one is being begun
            time.sleep(0.1)
            return self.reports()
        return sorted((build_report(journal.read(path)) for path in paths), key=lambda report: report["started"])

    def failures(self, reports=None):
        found = []
        for report in reports or self.reports():
            found += [(attempt["cause"], attempt["rank"]) for attempt in report["attempts"] if attempt["cause"]]
            found += [("lost", None)] * (report["outcome"] == "lost" and self.nodes == 1)
        return found

    def _records(self):
        return [path for path in self.folder.glob(".healrun/*") if path.is_dir()]

    # The trial itself.

    def facts(self):
        return {"nodes": self.nodes, "style": self.style, "faults": self.struck, "altered": self.altered}

    def run(self, faults, weights):
        slowly = self.folder / "slowly"
        slowly.touch()
        for node in range(self.nodes):
            self.start_node(node)
        self._let_it_train()
        for fault in faults:
            if self.witness.step > 0.8 * int(self.env["SOAK_STEPS"]):
                break  # or it might end before the fault can strike
            if fault is flip_bit and any("release_spares" in job.console for job in self.jobs):
                continue  # the checkpoint to go back to would have no backup
            time.sleep(5 * self.random.random() ** 3)  # before the standbys are ready, or after
            self.struck.append(fault.__name__)
            self.expected += fault(self)
            self.wait_for(lambda: len(self.failures()) >= len(self.expected), f"the record of {fault.__name__}")
            self._let_it_train()
        if faults:
            slowly.unlink()
        for job in self.jobs:
            job.succeeds()
        self._check(weights)

    def _let_it_train(self):
        """Until the job has made progress, which renews its budget."""
        step, saves = self.witness.step, self.witness.saves
        self.wait_for(lambda: self.witness.step > step and self.witness.saves > saves + 1, "a new checkpoint")

    def _check(self, weights):
        reports = [_report(record) for record in self._records()]
        reports.sort(key=lambda report: report["started"])
        # The script resumes exactly, so no grade of a resume excuses its weights.
        grades = {
            each["grade"]
            for r in reports
            for attempt in r["attempts"]
            for each in attempt["remedy_details"]
            if each["name"] != "resume"
        }
        self.altered = bool(grades - {"exact"})
        error = max(abs(ours - theirs) for ours, theirs in zip(self.jobs[0].result, weights, strict=True))
        assert error < 1e-10 or self.altered, f"1: the weights are off by {error}"

        self.witness.close()
        assert not self.witness.breaches, f"2: {self.witness.breaches}"

        assert not (left := self._leftovers()), f"3: left behind: {left}"

        named = self.failures(reports)
        pairs = zip(named, self.expected, strict=False)
        agree = all(got in (wanted, (wanted[0], got[1]) * (wanted[1] is ...)) for got, wanted in pairs)
        assert agree and len(named) == len(self.expected), f"4: the record names {named}, for {self.expected}"
        assert not any("a bug in healrun" in job.console or "probe's" in job.console for job in self.started)

    def _leftovers(self):
        def look():
            files = [
                p for p in Path("/dev/shm").rglob("*") if p.is_socket() or (p.parent.name == "shm" and p.is_file())
            ]
            sockets = [c for c in psutil.net_connections("all") if c.status != psutil.CONN_TIME_WAIT and c.laddr]
            return [*(process for job in self.started for process in job.processes()), *files, *sockets]

        deadline = time.monotonic() + 5  # a helper exits when it finds its line to the supervisor closed
        while (left := look()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left


def _report(record):
    return json.loads(subprocess.check_output([*HEALRUN, "report", "--json", "--html", os.devnull, record]))


def main(seed, folder, steps, faults, weights, kind=Trial, choices=FAULTS):
    os.chdir(folder)
    os.mkdir("out")
    setting = "ip link set lo up; mount -t tmpfs none /dev/shm; mount -t tmpfs -o size=128m none out"
    subprocess.run(["sh", "-ec", f"PATH=$PATH:/usr/sbin; {setting}"], check=True)
    TEMPORARY.mkdir()
    trial, problem = kind(seed, Path(folder), steps), ""
    by_name = {fault.__name__: fault for fault in choices}
    try:
        trial.run(
            [by_name[name] for name in faults] if isinstance(faults, list) else trial.random.choices(choices, k=faults),
            weights,
        )
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        Path("out.txt").write_text("\n".join(map(str, Path("out").rglob("*"))))
    finally:
        for job in trial.started:
            job.end()
    print(json.dumps({"seed": seed, "backend": trial.backend, "problem": problem, **trial.facts()}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
