"""An ordinary DDP script. It logs each step, and a file named `hang` makes its last rank hang once."""

import argparse
import datetime
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Points(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 16)
        self.may_hang = dist.get_rank() == dist.get_world_size() - 1

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index]

    def __getitems__(self, indices):
        if self.may_hang and os.path.exists("hang"):
            os.unlink("hang")
            time.sleep(3600)
        return [self.x[index] for index in indices]


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10**6)
parser.add_argument("--steps", type=int, default=20, help="in an epoch, which ends with a save")
parser.add_argument("--pause", type=float, default=0.02, help="seconds of work in each step")
parser.add_argument("--tensors", type=int, default=4, help="of parameters")
parser.add_argument("--timeout", type=float, default=1800)
parser.add_argument("--resume", default="", help="a checkpoint, if it exists")
args = parser.parse_args()

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=args.timeout))
rank = dist.get_rank()
Path(f"pid-{rank}").write_text(str(os.getpid()))
torch.manual_seed(0)
more = [nn.LayerNorm(16) for _ in range(args.tensors // 2 - 2)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16), *more))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
data = Points(24 * args.steps * dist.get_world_size())
loader = DataLoader(data, 24, sampler=DistributedSampler(data))

first = 0
if os.path.exists(args.resume):
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["epoch"] + 1

with open("steps.log", "a", buffering=1) as log:
    for epoch in range(first, args.epochs):
        for x in loader:
            nn.functional.mse_loss(model(x), x).backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                print(os.getpid(), time.time(), file=log)
            time.sleep(args.pause)
        if rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.tmp")
            os.replace("last.tmp", "last.pt")
        dist.barrier()
dist.destroy_process_group()
