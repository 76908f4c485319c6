import staged
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner


def updates():
    return runner.iter // runner.optim_wrapper._accumulative_counts


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = staged.network()

    def forward(self, x, y, mode):
        return {"loss": staged.loss_of(self.net, x, y, updates())}


class Faults(Hook):
    def after_train_iter(self, runner, *_, **__):
        if (runner.iter + 1) % runner.optim_wrapper._accumulative_counts == 0:
            staged.after_step(updates() + 1)


runner = Runner(
    model=Model(),
    work_dir="out",
    train_dataloader={
        "dataset": staged.points(),
        "batch_size": 8,
        "sampler": {"type": "DefaultSampler", "shuffle": True},
        "collate_fn": {"type": "default_collate"},
    },
    train_cfg={"by_epoch": True, "max_epochs": 3},
    optim_wrapper={"optimizer": {"type": "AdamW", "lr": 1e-2}},
    param_scheduler={"type": "StepLR", "step_size": 1, "gamma": 0.7},
    default_hooks={"checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 1}},
    custom_hooks=[Faults()],
    randomness={"seed": 0},
    log_level="WARNING",
)
runner.train()
staged.finish(runner.model.parameters(), updates())
