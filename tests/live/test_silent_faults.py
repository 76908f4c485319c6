"""Faults that raise no error: a bit that flips in one replica, and a rank that is slow."""

import pytest
from test_gpus import MY_GPU, healrun_gpus, used

from harness import TORCHRUN, TRAIN, Job, free_port, wait_for, write

FLIP = """
    def flip():
        net.body[0].weight.data.view(torch.int32)[3, 5] ^= 1 << 20
"""
OVERWRITES = """
    def save():
        if rank == 0:
            torch.save(state(), OUT / "last.pt")
"""
# It trains until `is_done`, which rank 0 asks after each epoch. A slow rank sleeps, so load on the machine hides none.
UNTIL_DONE = """
    def in_forward(output):
        time.sleep(0.05 * is_slow())
        return output
    def said(words):
        return any(words in path.read_text() for path in Path().glob("console*"))
    def after_epoch():
        done = torch.tensor(int(rank == 0 and is_done()))
        dist.all_reduce(done)
        if done:
            Path(f"gpu{rank}").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
            dist.destroy_process_group()
            sys.exit(0)
"""
FOR_EVER = "--epochs 100000"


def on_nodes(start, tmp_path, count, nnodes, *changes, args=""):
    write(tmp_path / "changes.py", *changes)
    flags = f"--nnodes {nnodes} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"
    jobs = []
    for node in range(count):
        words = f"{flags} --rdzv-conf is_host={int(not node)},last_call_timeout=60 --node-rank {node} {TRAIN} {args}"
        if node == nnodes:  # so that this one is the spare
            wait_for(lambda: jobs[0].says("starting"), "the start")
        jobs.append(start(words, console=f"console-{node}"))
    for job in jobs:
        job.succeeds()
    return jobs[0]


def test_a_flipped_bit_on_the_node_that_saves_is_rolled_back_to_the_very_same_weights(start, tmp_path):
    """With three ranks the order of a sum shows in its rounding, so DDP's buckets must be as they were, too."""
    flips = "def after_step():\n if step == 10 and rank == 0 and once(): flip()"
    job = on_nodes(start, tmp_path, 3, 3, FLIP, OVERWRITES, flips)
    assert job.failures == [("silent_corruption", 0)] and job.says("first in body.0.weight")
    assert job.steps.count(5) == 1 and job.steps.count(6) == 2, job.console  # it saves every five steps
    calm = Job(tmp_path / "calm", f"--nproc-per-node 3 {TRAIN}", launcher=TORCHRUN).succeeds()
    assert job.result == calm.result


def test_a_bit_that_flips_in_the_last_step_does_not_stay_in_the_last_checkpoint(train, clean):
    # After the epoch's own digest, which could end the attempt before the save has begun.
    flips = "overwrite = save\ndef save():\n if step == 16 and rank == 0 and once(): flip()\n overwrite()"
    job = train(FLIP, OVERWRITES, flips, ranks=2).succeeds()
    assert (job.failures, job.result["weights"]) == ([("silent_corruption", None)], clean)
    assert job.says("last.pt was saved after the replicas had last agreed") and job.steps.count(12) == 1


def test_a_bit_that_flips_just_before_a_save_is_rolled_back_although_the_ranks_hear_late_of_that_save(train, clean):
    flips = """
        import psutil
        overwrite, supervisor = save, psutil.Process(os.getppid())
        def save():
            if step == 12 and rank == 0 and once():
                supervisor.suspend()
                flip()
            overwrite()
        def after_step():
            if step == 13 and rank == 0:
                supervisor.resume()
    """
    # Saves at uneven distances, so that the ranks cannot expect this one.
    uneven = "regular = save\nsave = lambda: step == 4 or regular()"
    job = train(FLIP, OVERWRITES, flips, uneven, ranks=2).succeeds()
    assert (job.failures, job.result["weights"]) == ([("silent_corruption", None)], clean)


def test_a_corrupted_job_is_not_ended_for_a_checkpoint_that_is_gone(train):
    """After a full disk only the last checkpoint has a backup, and this script removes the others."""
    changes = """
        import subprocess
        def save():
            if rank == 0:
                if step == 12 and once("full"):
                    raise OSError(28, "No space left on device")
                if step == 20:
                    flip()
                for old in OUT.glob("*.pt"):
                    old.unlink()
                torch.save(state(), OUT / f"step_{step}.pt")
        def train_on(x, y):
            nn.functional.mse_loss(model(x), y).backward()
            while step == 20 and rank == 1 and "step_16" in subprocess.getoutput("ls -R out/.healrun"):
                time.sleep(0.05)
            optimizer.step()
            optimizer.zero_grad()
            return True
    """
    job = train(FLIP, changes, ranks=2, args="--epochs 6").succeeds()
    assert job.remedies == [["release_spares", "resume"]]
    assert job.says("memory may have been corrupted, but no checkpoint is from before it, so the job is left to run")


def test_a_gpu_that_corrupts_its_weights_again_is_excluded(train, gpus):
    flips = "def after_step():\n if step in (6, 14) and my_gpu() == 1 and once(str(step)): flip()"
    job = train(MY_GPU, FLIP, flips, ranks=3, env=gpus(4)).succeeds()
    assert (job.failures, used(job)) == ([("silent_corruption", 1), ("gpu_fault", 1)], [0, 3, 2]), job.console
    assert "corrupted a second time" in healrun_gpus(gpus(4))


@pytest.mark.parametrize(
    "changes, words",
    [
        ("def wrap(net):\n global kept; kept = DistributedDataParallel(net)\n return net", "first in body.0.weight"),
        ("def after_step():\n if step > 6: optimizer.param_groups[0]['lr'] *= 1 + rank", "as in local SGD"),
    ],
    ids=["from_the_start", "by_design"],
)
def test_replicas_that_the_script_lets_differ_get_one_warning(train, changes, words):
    job = train(changes, ranks=2).succeeds()
    (warning,) = job.report["warnings"]
    assert "rank 0 and rank 1 have drifted apart" in warning and words in warning and len(job.attempts) == 1


def test_a_spare_takes_the_place_of_a_gpu_that_the_swap_has_shown_to_be_slow(train, gpus):
    slow = "is_slow = lambda: my_gpu() == 1\nis_done = lambda: said('leave_slow_gpu')"
    job = train(MY_GPU, UNTIL_DONE, slow, ranks=2, args=FOR_EVER, env=gpus(3)).succeeds()
    assert job.failures == [("straggler", 1), ("straggler", 0)], job.console
    assert job.remedies == [["swap_gpus", "resume"], ["leave_slow_gpu", "resume"]]
    assert (job.folder / "gpu0").read_text() == "2,0"


def test_a_slow_node_is_replaced_and_comes_back_if_that_does_not_help(start, tmp_path):
    slow = "is_slow = lambda: rank == 1\nis_done = lambda: said('undo_exclude_node')"
    job = on_nodes(start, tmp_path, 3, 2, UNTIL_DONE, slow, args=FOR_EVER)
    moves = [["exclude_node", "replace_node", "resume"], ["undo_exclude_node", "replace_node", "resume"]]
    assert job.remedies == moves, job.console
    first, moved, last = (attempt["nodes"] for attempt in job.attempts)
    assert first == last != moved


def test_a_slow_loader_is_only_named(train):
    slow = """
        is_slow = lambda: False
        is_done = lambda: said("steadily slower")
        def in_dataset(index):
            time.sleep(0.04 * rank)
    """
    job = train(UNTIL_DONE, slow, ranks=2, args=FOR_EVER).succeeds()
    (warning,) = job.report["warnings"]
    assert warning.startswith("rank 1 is steadily slower") and warning.endswith("data loading")
