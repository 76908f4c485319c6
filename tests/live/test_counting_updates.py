"""Ways of training that change when, or whether, the probe sees an update."""

import pytest
import torch

from harness import KILL_AT_10

NOTES_ACCUMULATION = """
    from _healrun_probe.runtime import channel
    def after_epoch():
        print(channel.reported("accumulation"), file=open("accumulation", "a"))
"""


def test_fsdp_under_a_grad_scaler_is_resumed_with_no_nan_verdict_and_the_right_accumulation(train):
    scaled = """
        # This word keeps train.py from leaving out what FSDP imports: torch.compile
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        scaler, batches = torch.amp.GradScaler("cpu"), 0
        def wrap(net):
            return fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
        def save():
            torch.save({**state(), "scaler": scaler.state_dict()}, OUT / f"epoch_{epoch}_rank_{rank}.pt")
        def load():
            saved = args.resume and torch.load(args.resume.replace("rank_0", f"rank_{rank}"), weights_only=False)
            return saved and (scaler.load_state_dict(saved["scaler"]) or saved)
        def train_on(x, y):
            global batches
            batches += 1
            overflows = batches % 8 in (1, 5) and epoch < 3  # in every other update
            scaler.scale(nn.functional.mse_loss(model(x), y) * (1e38 if overflows else 0.5)).backward()
            if batches % 2:
                return False
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return True
    """
    job = train(scaled, NOTES_ACCUMULATION, KILL_AT_10, ranks=2, args="--batch-size 4").succeeds()
    assert (job.failures, job.report["warnings"]) == ([("killed", 1)], [])
    assert job.attempts[1]["resume"]["grade"] in ("exact", "equivalent")
    assert job.steps[-8:] == list(range(9, 17))
    assert set((job.folder / "accumulation").read_text().split()) == {"2"}


@pytest.mark.parametrize("flags", ["", "--rescue"])
def test_a_script_may_swap_its_weights_as_it_does_when_it_moves_a_sharded_model(train, flags):
    swaps = """
        torch.__future__.set_swap_module_params_on_conversion(True)
        def wrap(net):
            return net
        def after_epoch():
            model.to(next(model.parameters()).dtype)
    """
    job = train(swaps, ranks=1, flags=flags).succeeds()
    assert (job.failures, job.report["warnings"]) == ([], [])


def test_a_save_straight_after_a_compiled_update_waits_for_the_proof_of_the_resume(train):
    saves_each_step = """
        update = torch.compile(lambda: optimizer.step(), backend="eager")
        def add_options(parser): pass
        def load(): pass
        def save(): pass
        def train_on(x, y):
            nn.functional.mse_loss(model(x), y).backward()
            update()
            torch.save(state(), OUT / "last.pt")
            print(step, file=open("saves", "a"))
            return True
    """
    job = train(saves_each_step, KILL_AT_10).fails()
    assert (job.folder / "saves").read_text().split() == list(map(str, range(10)))
    assert job.says("began to train without loading") and torch.load(job.out / "last.pt")["step"] >= 8
