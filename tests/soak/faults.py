"""Each fault strikes a job that is training, and returns the failures that the record must name, as cause and rank."""

import contextlib
import operator
import re
import signal
import time

import psutil

from harness import wait_for


def kill_rank(trial):
    rank = trial.any_rank()
    trial.process_of(rank).kill()
    return [("killed", rank)]


def kill_worker(trial):
    rank = trial.any_rank()
    (worker,) = trial.process_of(rank).children()
    worker.kill()
    return [("killed", rank)]


def kill_standby(trial):
    trial.random.choice(trial.wait_for(trial.standbys, "a standby")).kill()
    return []


def kill_supervisor(trial):
    """It is started again, as its owner or Kubernetes would."""
    node = trial.random.randrange(trial.nodes)
    trial.kill_node(node)
    time.sleep(trial.random.uniform(0, 1))
    trial.start_node(node)
    return [("killed", node)] if trial.nodes > 1 else [("lost", None)]


def stop_rank(trial):
    rank = trial.any_rank()
    trial.process_of(rank).suspend()
    return [("hang", rank)]


def pause_job(trial):
    """As `scontrol suspend` does, for longer than the hang timeout."""
    everyone = [process for job in trial.jobs for process in job.processes()]
    for number in signal.SIGSTOP, signal.SIGCONT:
        for process in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(trial.hang_timeout + 1 if number == signal.SIGSTOP else 0)
    return []


def hang(trial):
    rank = trial.any_rank()
    trial.order(trial.random.choice(["hang-in-forward", "hang-in-loader"]), rank)
    return [("hang", rank)]


def nan(trial):
    rank = trial.any_rank()
    trial.order("nan", rank)
    return [("non_finite", rank)]


def flip_bit(trial):
    """Of two replicas, neither is the minority."""
    rank = trial.any_rank()
    trial.order("flip", rank)
    return [("silent_corruption", rank if trial.ranks > 2 else None)]


def slow_rank(trial):
    """With no spare it is only named."""
    rank = trial.any_rank()
    named = rf"rank {rank} (on \S+ )?is steadily slower"
    (slow := trial.folder / f"slow-{rank}").touch()
    trial.wait_for(lambda: any(re.search(named, job.console) for job in trial.jobs), "its name")
    slow.unlink()
    return []


def kill_in_save(trial):
    rank = trial.any_rank() if trial.style == "shards" else 0
    trial.order("die-in-save", rank)
    return [("killed", rank)]


def full_disk(trial):
    """Whatever comes free is filled again, until the job has failed of it."""
    before, ballast = len(trial.failures()), trial.folder / "out" / "ballast"
    with open(ballast, "wb", buffering=0) as file:

        def full_and_failed():
            with contextlib.suppress(OSError):
                while file.write(bytes(1 << 20)):
                    pass
            return len(trial.failures()) > before

        trial.wait_for(full_and_failed, "a failure for the full disk")
    ballast.unlink()
    # healrun stops if it has no space of its own to give back. Then the job's owner starts it again.
    saves = trial.witness.saves
    wait_for(lambda: trial.ended() or trial.witness.saves > saves + 1, "a stop or a save")
    if trial.ended():
        trial.start_again()
    return [("disk_full", ... if trial.style == "shards" else 0)]


def fault_in_recovery(trial):
    first = trial.random.choice([kill_rank, kill_in_save, hang, nan])
    phase, rank = trial.random.choice(["starting", "joined", "loaded", "training"]), trial.any_rank()
    trial.order(f"die-{phase}-in-attempt-{len(trial.reports()[-1]['attempts'])}", rank)
    return [*first(trial), ("killed", rank)]


def kill_supervisor_in_recovery(trial):
    def told():
        return [sum(" failed at step " in line for line in job.said) for job in trial.jobs]

    before, attempt = told(), len(trial.reports()[-1]["attempts"])
    fault = trial.random.choice([kill_rank, kill_in_save])
    first = fault(trial)
    trial.wait_for(lambda: all(map(operator.gt, told(), before)), "the first failure")
    time.sleep(trial.random.uniform(0, 0.5) ** 2)
    second = kill_supervisor(trial)

    def warned():  # a node that is lost between two attempts fails neither
        journals = trial.folder.glob(f".healrun/{trial.reports()[-1]['id']}/journal-*")
        return any(f"from attempt {attempt}, a node was lost" in path.read_text() for path in journals)

    trial.wait_for(lambda: warned() or len(trial.failures()) > len(trial.expected) + 1, "the record of the loss")
    if fault is kill_in_save and trial.nodes == 1:  # the torn save may still be there, for the new job to trip over
        saves = trial.witness.saves
        trial.wait_for(lambda: trial.witness.saves > saves + 1, "a new checkpoint")
        if trial.reports()[-1]["attempts"][0]["cause"] == "corrupt_checkpoint":
            second.append(("corrupt_checkpoint", ...))
    return first if warned() else first + second


FAULTS = (
    *(kill_rank, kill_worker, kill_standby, kill_supervisor, stop_rank, pause_job),
    *(hang, nan, kill_in_save, full_disk, fault_in_recovery, kill_supervisor_in_recovery),
    *(flip_bit, slow_rank),
)
