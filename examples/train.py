"""An ordinary DDP script: a small classifier for two spirals. It knows nothing of healrun.

healrun --nproc-per-node 2 examples/train.py --out runs/spirals
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def spirals(count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % 2
    radius = torch.rand(count, generator=generator)
    angle = 9 * radius + torch.pi * labels
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--resume", help="a checkpoint to go on from")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    data = spirals(12800)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, args.batch_size, sampler=sampler)

    first_epoch = 0
    if args.resume:
        state = torch.load(args.resume)
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1

    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        for points, labels in loader:
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            args.out.mkdir(parents=True, exist_ok=True)
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, args.out / "latest.pt")
            print(f"epoch {epoch}: loss {loss.item():.4f}")

    if dist.get_rank() == 0:
        weights = str([weight.tolist() for weight in net.parameters()])
        print(f"final weights: {hashlib.sha256(weights.encode()).hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
