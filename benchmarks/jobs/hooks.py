"""Times a step with no work in it, and the saving of 1 GB. The disk's speed varies, so the writing is timed too."""

import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.randn(200, 16), 1)
steps = []
for _ in range(50):
    began = time.perf_counter()
    for x in loader:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    steps.append((time.perf_counter() - began) / len(loader))

state = {"model": {f"layer{n}.weight": torch.ones(2_500_000) for n in range(100)}, "optimizer": optimizer.state_dict()}
saves, writing = [], []
write = torch.serialization._save


def timed_write(*args, **kwargs):
    began = time.perf_counter()
    write(*args, **kwargs)
    writing.append(time.perf_counter() - began)


torch.serialization._save = timed_write
for _ in range(5):
    # As between real saves: the last one has been checked, and a virtual machine has given its freed pages back.
    # Pages that it still holds are three times as fast to write to, and only a launcher that keeps no backup has any.
    time.sleep(10)
    began = time.perf_counter()
    torch.save(state, "big.pt")
    saves.append(time.perf_counter() - began)
    time.sleep(0.5)
    os.unlink("big.pt")
    os.sync()
share = statistics.median(whole / part for whole, part in zip(saves, writing, strict=True))
Path("result.json").write_text(json.dumps({"step": min(steps), "save": statistics.median(saves), "share": share}))
dist.destroy_process_group()
