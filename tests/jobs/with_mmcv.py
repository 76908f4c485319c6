import logging

import staged
import torch
from mmcv.parallel import MMDistributedDataParallel
from mmcv.runner import EpochBasedRunner, Hook


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = staged.network()
        if staged.setting("UNUSED"):
            self.spare_head = torch.nn.Linear(2, 2)

    def train_step(self, batch, optimizer):
        return {"loss": staged.loss_of(self.net, *batch, runner.iter)}


class Faults(Hook):
    def after_train_iter(self, runner):
        staged.after_step(runner.iter + 1)


torch.distributed.init_process_group("gloo")
model = MMDistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
runner = EpochBasedRunner(model, optimizer=optimizer, work_dir="out", logger=logging.getLogger(), max_epochs=3)
runner.register_training_hooks({"policy": "step", "step": 1}, {"grad_clip": None}, {"interval": 1})
runner.register_hook(Faults(), "LOWEST")
runner.run([torch.utils.data.DataLoader(staged.points(), 8)], [("train", 1)])
staged.finish(model.module.net.parameters(), runner.iter)
