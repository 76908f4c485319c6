"""A small regression under Lightning. It has no resume option, and needs none.

healrun exec -- python examples/lightning_fit.py         Lightning starts the two ranks
healrun --nproc-per-node 2 examples/lightning_fit.py     healrun starts them
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Wave(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
x = torch.linspace(-4, 4, 2048)[:, None]
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=6, default_root_dir="runs/wave")
trainer.fit(Wave(), DataLoader(TensorDataset(x, x.sin()), batch_size=32, shuffle=True))
