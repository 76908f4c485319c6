"""--rescue: a job goes on from the step that it was at with the bits of an undisturbed run, or says why it does not."""

import json
import signal
import subprocess

import pytest
import torch
from test_nodes import HELD_AT_10, Nodes

from harness import HEALRUN, KILL_AT_10, TRAIN, Job, wait_for, write

HIDDEN_STATE = TRAIN.with_name("with_hidden_state.py")
ALL_STEPS = list(range(1, 17))
KILL_AT_15 = KILL_AT_10.replace("step == 10", "step == 15")
SAVES_NOTHING = "def save(): pass"
CANNOT_RESUME = "add_options = load = lambda *_: None"
SAVES_ONCE = "def save(real=save): epoch or real()"
# Each is a change to train.py that a replay cannot follow, and words of the reason.
HAZARDS = {
    "a generator of the data set's own": (
        """
        import random
        own = random.Random(0)
        Points.__getitem__ = lambda self, index: (self.x[index] + own.random(), self.y[index])
        def state(real=state): return {**real(), "own": own.getstate()}
        def apply(saved, real=apply): real(saved), own.setstate(saved["own"])
        def make_loader(data, sampler): return DataLoader(data, 8, sampler=sampler)
        """,
        "gives another batch than before",
    ),
    "an average in a list": (
        """
        shadow = []
        def train_on(x, y, real=train_on):
            weights = [weight.detach() for weight in net.parameters()]
            shadow[:] = [0.9 * old + 0.1 * new for old, new in zip(shadow or weights, weights)]
            return real(x, y)
        """,
        "follows the weights, and that no module holds",
    ),
    "an average that only the dead rank has": (
        """
        def wrap(net, real=wrap):
            global average
            average = last_rank() and Net().requires_grad_(False)
            return real(net)
        """,
        "no other rank has the same state",
    ),
    "replicas that differ": (
        """
        def train_on(x, y, real=train_on):
            net.body[0].bias.data += rank
            return real(x, y)
        """,
        "no other rank has the same state",
    ),
    "a count that a module keeps": (
        """
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return self.body(x)
        Net.forward = forward
        """,
        "Net.calls changes in each forward pass",
    ),
    "a table of totals": (
        """
        totals = torch.zeros(2)
        def train_on(x, y):
            output = model(x)
            totals.add_(output.detach().sum(0))
            nn.functional.mse_loss(output, y).backward()
            optimizer.step()
            optimizer.zero_grad()
            return True
        def after_epoch(): print(totals.tolist())
        """,
        "changes.py:10 reads a value that a skipped step would have computed",
    ),
}


def results(job):
    return [json.loads(path.read_text()) for path in sorted(job.folder.glob("result-*.json"))]


def rescued_steps(job):
    return [attempt.get("rescued_at") for attempt in job.attempts[1:]]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return results(Job(tmp_path_factory.mktemp("undisturbed"), f"--nproc-per-node 2 {HIDDEN_STATE}").succeeds())


def test_a_script_that_cannot_resume_loses_and_doubles_nothing(start, backend, undisturbed):
    faults = "1:10:forward:KILL 0:12:save:KILL 0:16:row:KILL 0:19:updated:KILL 1:22:forward:STOP"
    job = start(f"--nproc-per-node 2 --rescue --hang-timeout 3 {HIDDEN_STATE}", env={"FAULTS": faults}).succeeds()
    assert job.failures == [("killed", 1), *[("killed", 0)] * 3, ("hang", 1)]
    assert all(attempt["steps_lost"] <= 1 for attempt in job.attempts[:-1])
    assert None not in rescued_steps(job)
    assert job.console.count("rank 1 made step") == 24
    assert job.console.count("rank 0 made step") in (24, 25)  # a line that comes just before a kill may come twice
    assert results(job) == undisturbed
    assert not list(job.folder.glob(".healrun/*/step-logs")) + list(job.folder.glob(".healrun/*/rescued"))


def test_a_replay_starts_from_the_last_checkpoint_and_the_log_before_it_is_dropped(train, with_standbys):
    dies_at_70 = """
        def after_step():
            if step == 70 and last_rank() and once():
                while list(Path().glob(".healrun/*/step-logs/1/rank-*/log-1-1")):
                    time.sleep(0.02)
                die()
    """
    job = train(dies_at_70, ranks=2, flags="--rescue", args="--epochs 18").succeeds()
    assert job.attempts[1]["resumed_from"].endswith("epoch_16.pt")
    assert (rescued_steps(job), job.attempts[0]["steps_lost"]) == ([70], 0)
    assert job.steps == list(range(1, 73))


def test_late_changes_of_buffers_and_files_in_odd_places_come_out_as_before(train):
    odd_ways = """
        import bz2, contextlib, pickle
        torch.autograd._unsafe_preserve_version_counter = contextlib.nullcontext  # as DDP was in older releases
        torch.set_default_device("cpu")
        OUT = Path(".cache")
        def wrap(net, real=wrap):
            net.register_buffer("bias", torch.zeros(2))
            net.register_buffer("mask", torch.ones(300, 300))
            net.body = torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), net.body))
            return real(net)
        def in_forward(output):
            if step == 9 and last_rank() and "EARLY" in os.environ and once("early"):
                die()
            return output + net.bias
        def train_on(x, y):
            nn.functional.mse_loss(model(x), y).backward()
            net.bias += 0.1 * (step > 5)
            optimizer.step()
            optimizer.zero_grad()
            return True
        def save():
            if rank == 0 and epoch < 3:
                (OUT / "last.json").write_text(str(epoch))
                epoch or torch.save(net.state_dict(), OUT / "best.pt")
                net.body.save(OUT / f"{epoch}.script")
                with bz2.open(OUT / f"{epoch}.bz2", "wb") as file:
                    pickle.dump(epoch, file)
        def after_epoch():
            if step == 16:
                torch.set_default_device(None)
                sums = [torch.jit.load(OUT / f"{n}.script").state_dict()["1.0.bias"].sum().item() for n in range(3)]
                epochs = [pickle.load(bz2.open(OUT / f"{n}.bz2")) for n in range(3)]
                seen = [sums, epochs, (OUT / "last.json").read_text(), net.bias.tolist()]
                Path(f"result-{rank}.json").write_text(json.dumps(seen))
    """
    job = train(odd_ways, CANNOT_RESUME, KILL_AT_15, ranks=2, flags="--rescue", env={"EARLY": "1"}).succeeds()
    calm = train(odd_ways, CANNOT_RESUME, ranks=2, folder=job.folder / "calm").succeeds()
    assert (rescued_steps(job), job.result, results(job)) == ([9, 15], calm.result, results(calm))


@pytest.mark.parametrize("hazard", HAZARDS)
def test_what_a_replay_cannot_follow_is_refused_and_costs_no_restart(train, hazard):
    changes, words = HAZARDS[hazard]
    job = train(changes, SAVES_ONCE, KILL_AT_15, ranks=2, flags="--rescue --max-restarts 1").succeeds()
    assert [cause for cause, _ in job.failures] == ["killed", "rescue_refused"]
    assert words in job.attempts[1]["summary"]
    assert job.attempts[2]["resumed_from"].endswith("epoch_0.pt")
    assert job.steps[-12:] == ALL_STEPS[4:]


def test_a_script_that_can_neither_be_replayed_nor_resume_is_told_of_both(train):
    changes, words = HAZARDS["a count that a module keeps"]
    job = train(changes, CANNOT_RESUME, SAVES_ONCE, KILL_AT_15, ranks=2, flags="--rescue").exits(1)
    assert [cause for cause, _ in job.failures[-2:]] == ["rescue_refused", "bad_config"]
    (advice,) = (line for line in job.console.splitlines() if line.startswith("healrun: next:"))
    assert "--resume-arg" in advice and words in advice
    assert not job.says("no step is rescued")


def test_nothing_is_rescued_after_nan(train, clean):
    nan_once = "def in_forward(output): return output * float('nan') if step == 10 and once() else output"
    job = train(nan_once, flags="--rescue").succeeds()
    assert job.says("no step is rescued: after non_finite")
    assert (rescued_steps(job), job.result["weights"]) == ([None], clean)


def test_shards_are_rescued_over_a_stop_and_stay_as_files_meanwhile(train, start, tmp_path, clean):
    sharded = """
        # DTensor needs the modules of torch.compile
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        def wrap(net): return fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
        def after_epoch():
            if step == 16:
                net.unshard()
        def after_step():
            if step == 10 and not Path("go").exists():
                Path(f"held-{rank}").touch()
                time.sleep(600)
    """
    job = train(sharded, SAVES_NOTHING, ranks=2, flags="--rescue").wait_for_files("held-0", "held-1")
    job.process.send_signal(signal.SIGTERM)
    assert job.exits(143).says("the state of step 10 is kept as")
    listed = json.loads(subprocess.check_output([*HEALRUN, "checkpoints", "--json"], cwd=tmp_path))
    assert [(entry["kind"], entry["step"]) for entry in listed] == [("rescued", 10)] * 2
    assert torch.load(listed[0]["path"])["models"][0]["body.0.weight"].shape == (8, 8)
    (tmp_path / "go").touch()
    again = train(sharded, SAVES_NOTHING, ranks=2, flags="--rescue --continue").succeeds()
    assert (again.steps, again.result["weights"]) == (ALL_STEPS, clean)


def test_the_leaders_node_is_lost_and_a_spare_takes_its_place(start, tmp_path, clean):
    nodes = Nodes(start, tmp_path)
    leader, survivor = nodes.train(HELD_AT_10, SAVES_NOTHING, flags="--rescue")
    leader.wait_for_files("held-0", "held-1")
    spare = nodes.add(flags="--rescue")
    wait_for(lambda: spare.says("joining job"), "the spare")
    leader.end()
    wait_for(lambda: list(tmp_path.glob(".healrun/*/rescued/*.pt")), "the hand-over")
    (tmp_path / "go").touch()
    spare.succeeds()
    assert rescued_steps(survivor.succeeds()) == [10]
    assert (survivor.steps, survivor.result["weights"]) == (ALL_STEPS, clean)


def test_a_script_with_no_optimizer_and_one_rank_is_rescued_from_its_own_error(train):
    by_hand = """
        import errno
        torch.optim.SGD = torch.optim.lr_scheduler.LambdaLR = lambda *_, **__: None
        def wrap(net): return net
        def train_on(x, y):
            net.zero_grad()
            loss = nn.functional.mse_loss(net(x), y)
            if step == int(os.environ["FAIL_AT"]) and once():
                raise OSError(errno.EIO, "Input/output error")
            loss.backward()
            for weight in net.parameters():
                weight.data.add_(weight.grad, alpha=-0.05)
            return True
    """
    job = train(by_hand, SAVES_NOTHING, flags="--rescue", env={"FAIL_AT": "10"}).succeeds()
    calm = train(by_hand, SAVES_NOTHING, folder=job.folder / "calm", env={"FAIL_AT": "-1"}).succeeds()
    assert (rescued_steps(job), job.steps, job.result) == ([10], ALL_STEPS, calm.result)


def test_a_tracker_gets_each_point_once(train, tmp_path):
    tracker = """
        import os
        class SummaryWriter:
            def add_scalar(self, step):  # as a native library would, past the files that a replay holds back
                os.write(os.open("points", os.O_WRONLY | os.O_CREAT | os.O_APPEND), b"%d " % step)
    """
    write(tmp_path / "site-packages/tensorboardX/writer.py", tracker)
    tracks = """
        import errno
        from tensorboardX.writer import SummaryWriter
        def after_step(): SummaryWriter().add_scalar(step)
        def in_forward(output):
            if step == 10 and once():
                raise OSError(errno.EIO, "Input/output error")
            return output
    """
    job = train(tracks, SAVES_NOTHING, flags="--rescue", env={"PYTHONPATH": str(tmp_path / "site-packages")}).succeeds()
    assert rescued_steps(job) == [10]
    assert list(map(int, (job.folder / "points").read_text().split())) == ALL_STEPS


def test_without_the_flag_none_of_it_is_imported(train):
    shows = "def after_epoch(): print('loaded:', [name for name in sys.modules if 'rescue' in name])"
    job = train(shows, env={"PYTHONPROFILEIMPORTTIME": "1"}).succeeds()
    assert "loaded: []" in job.console
    assert "healrun.job.build" in job.console
    assert "healrun.rescue" not in job.console


@pytest.mark.parametrize("hazard", [None, "an average in a list"])
def test_a_drill_tells_whether_a_script_qualifies(train, hazard):
    changes = HAZARDS[hazard][0] if hazard else ""
    changes = [changes, CANNOT_RESUME, "def save(): rank or epoch or torch.save(net.state_dict(), 'best.pt')"]
    job = train(*changes, ranks=2, args="--epochs 99", flags="--rescue", launcher=[*HEALRUN, "drill"])
    job.exits(1 if hazard else 0)
    *_, before, last = job.console.splitlines()
    assert HAZARDS[hazard][1] in last if hazard else "the loss of any of them is covered" in before
    assert not list(job.folder.glob(".healrun/*/rescued"))


def test_a_drill_names_what_rules_out_any_rescue(train):
    in_a_thread = """
        import threading
        def train_on(x, y):
            nn.functional.mse_loss(model(x), y).backward()
            thread = threading.Thread(target=optimizer.step)
            thread.start()
            thread.join()
            optimizer.zero_grad()
            return True
    """
    job = train(in_a_thread, args="--epochs 2", flags="--rescue", launcher=[*HEALRUN, "drill"]).exits(1)
    assert "NOT qualify for --rescue: this job cannot be rescued: an optimizer steps in another thread" in job.console
