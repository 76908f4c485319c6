"""The shape of detectron2's plain training loop, on the checkpointer that detectron2's own is built on."""

import os

import staged
import torch
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

os.makedirs("out", exist_ok=True)
net = staged.network()
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
checkpointer = Checkpointer(net, "out", optimizer=optimizer)
first = checkpointer.resume_or_load("", resume=False).get("iteration", -1) + 1
periodic = PeriodicCheckpointer(checkpointer, 4, max_iter=12, max_to_keep=1)
batches = list(torch.utils.data.DataLoader(staged.points(), 8))
for iteration in range(first, 12):
    staged.loss_of(net, *batches[iteration % 4], iteration).backward()
    optimizer.step()
    optimizer.zero_grad()
    staged.after_step(iteration + 1)
    periodic.step(iteration)
staged.finish(net.parameters(), 12)
