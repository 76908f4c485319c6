"""Times saves of 1 GB that follow each other closely, each after a step."""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--rename", action="store_true", help="keep the last file until the next one is whole")
args = parser.parse_args()

model = torch.nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
state = {"model": {f"layer{n}.weight": torch.ones(2_500_000) for n in range(100)}, "optimizer": optimizer.state_dict()}
saves = []
for _ in range(10):
    for _ in range(3):
        model(torch.ones(16)).sum().backward()
        optimizer.step()
        time.sleep(0.5)
    began = time.perf_counter()
    torch.save(state, "big.tmp" if args.rename else "big.pt")
    if args.rename:
        os.replace("big.tmp", "big.pt")
    saves.append(time.perf_counter() - began)
Path("result.txt").write_text(str(statistics.mean(saves[3:])))  # until then, no earlier file has been freed
