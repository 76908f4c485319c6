"""A trial under a real SLURM, whose faults also take nodes and whole allocations away."""

import json
import os
import shutil
import subprocess
import sys

from harness import ROOT, SWALLOWED_ERROR, Job, wait_for

from . import faults
from .trial import SCRIPT, STEPS_BETWEEN_SAVES, Trial, main

CLUSTER = ROOT / "tests" / "slurm-cluster"
FOLDER = "/dev/shm/slurm"  # the trial has a /dev/shm of its own
NODES = "4"
LIMIT = "120"  # minutes


def is_possible():
    return not os.geteuid() and all(
        shutil.which(name, path=f"{os.defpath}:/usr/sbin") for name in ("slurmctld", "munged")
    )


def ask(*command):
    return subprocess.check_output(command, text=True).strip()


def field(name):
    return ask("squeue", "-h", "-j", "1", "-t", "all", "-O", name)


class SlurmTrial(Trial):
    """One `healrun submit --wait` stands for all nodes. Two train, and seeds 2 and 3 of every four have a spare."""

    def __init__(self, seed, folder, steps):
        super().__init__(seed, folder, steps)
        self.nodes, self.ranks, self.jobs = 2, 2, []
        self.spares = seed // 2 % 2
        self.requeues = 0  # that the faults call for

    def start_node(self, node):
        if not self.jobs:
            options = f"-N{self.nodes} --spare-nodes {self.spares} -t{LIMIT} -o slurm.log"
            words = f"submit --wait {options} -- --hang-timeout {self.hang_timeout} {SCRIPT}"
            self.jobs = self.started = [Job(self.folder, words, self.env)]

    def node_of(self, rank):
        return self.reports()[-1]["attempts"][-1]["nodes"][rank]["name"]

    def requeued(self):
        """Wait until the job has left its allocation."""
        self.requeues += 1
        self.wait_for(lambda: int(field("restartcnt")) >= self.requeues and field("state") != "COMPLETING", "a requeue")

    def facts(self):
        return {**super().facts(), "spares": self.spares, "requeues": self.requeues}

    def run(self, faults, weights):
        subprocess.run(["sh", "-ec", "PATH=$PATH:/usr/sbin; ip addr add 127.0.0.2/8 dev lo"], check=True)
        os.environ["SLURM_CONF"] = f"{FOLDER}/slurm.conf"
        try:
            ask(CLUSTER, "up", FOLDER, NODES)
            super().run(faults, weights)
            assert int(field("restartcnt")) == self.requeues, f"5: {field('restartcnt')} requeues, for {self.requeues}"
            assert not SWALLOWED_ERROR.search((self.folder / "slurm.log").read_text(errors="replace"))
        finally:
            shutil.copy(f"{FOLDER}/ctl/slurmctld.log", self.folder)
            ask(CLUSTER, "down", FOLDER)

    def _leftovers(self):
        """Only processes count. SLURM has sockets of its own, and a crashed node takes its files with it."""
        wait_for(lambda: not self.jobs[0].processes(), "the end of the job's processes")
        return []


def _standing_by(trial):
    """Return the spares that could take over now."""
    attempt = trial.reports()[-1]["attempts"][-1]
    taken = {*attempt["left_out"], *(node["name"] for node in attempt["nodes"])}
    alive = {p.info["environ"].get("SLURMD_NODENAME") for p in trial.jobs[0].processes() if _is_supervisor(p)}
    return sorted(alive - taken)


def _is_supervisor(process):
    environ = process.info["environ"]
    return environ.get("SLURM_TASK_PID") == str(process.pid) and "SLURM_STEP_ID" in environ


def _lose(trial, strike, takes_srun):
    """Strike the node of a rank, and wait until the others have found it gone."""
    rank = trial.any_rank()
    node = trial.node_of(rank)
    stays = _standing_by(trial) and not (takes_srun and node == field("batchhost"))
    trial.witness.may_go_back = STEPS_BETWEEN_SAVES  # the others may not have heard of its very last save
    strike(rank, node)
    trial.witness.may_go_back = STEPS_BETWEEN_SAVES  # a save may have ended while it was struck
    trial.wait_for(lambda: len(trial.failures()) > len(trial.expected), "the record of the loss")
    return rank, node, stays


def crash_node(trial):
    """SLURM hears of it only after healrun has, and the node is then repaired."""
    rank, node, stays = _lose(trial, lambda _, node: ask(CLUSTER, "crash", FOLDER, node), takes_srun=True)
    ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=soak")
    if not stays:
        trial.requeued()
    ask(CLUSTER, "up", FOLDER)
    return [("killed", rank)]


def kill_healrun(trial):
    rank, _, stays = _lose(trial, lambda rank, _: trial.process_of(rank).parent().kill(), takes_srun=False)
    if not stays:
        trial.requeued()
    return [("killed", rank)]


def crash_spare(trial):
    """The ranks notice nothing, unless the spare ran the batch script."""
    if not (spares := _standing_by(trial)):
        return crash_node(trial)
    node, batch_host = spares[0], field("batchhost")
    ask(CLUSTER, "crash", FOLDER, node)
    ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=soak")
    if node == batch_host:
        trial.requeued()
    ask(CLUSTER, "up", FOLDER)
    return [("preempted", None)] * (node == batch_host)


def preempt(trial):
    ask("sbatch", "-p", "high", f"-N{NODES}", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    trial.requeued()
    return [("preempted", None)]


def requeue(trial):
    """As an administrator does."""
    ask("scontrol", "requeue", "1")
    trial.requeued()
    return [("preempted", None)]


def time_limit(trial):
    """Either healrun or SLURM finds out first, since each looks every 30 s."""
    ends_first = int(trial.env["SOAK_STEPS"]) - trial.witness.step < 350
    if ends_first or "ResizeTime" in ask(
        "scontrol", "show", "job", "1"
    ):  # after a node's loss, this SLURM would refuse
        return requeue(trial)
    ask("scontrol", "update", "JobId=1", "EndTime=now+5")
    trial.requeued()
    ask("scontrol", "update", "JobId=1", f"TimeLimit={LIMIT}")
    return [("preempted", None)]


FAULTS = (
    *(crash_node, kill_healrun, crash_spare, preempt, requeue, time_limit),
    *(faults.kill_rank, faults.hang, faults.kill_in_save),
)

if __name__ == "__main__":
    main(**json.load(sys.stdin), kind=SlurmTrial, choices=FAULTS)
