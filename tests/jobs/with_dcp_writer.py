"""Saves with DCP's async_save from another process, keeps only the newest folder, and resumes from that."""

import shutil
from pathlib import Path

import staged
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType


def saved():
    return sorted(path.parent for path in Path("out").glob("*/.metadata"))


def main():
    dist.init_process_group("gloo")
    net = staged.network()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)

    def state(step):
        return {**dict(zip(("model", "optimizer"), get_state_dict(net, optimizer))), "step": step}

    step, saving = 0, None
    if saved():
        loaded = state(0)
        dcp.load(loaded, checkpoint_id=saved()[-1])
        set_state_dict(net, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        step = loaded["step"]

    batches = list(torch.utils.data.DataLoader(staged.points(), 8))
    while step < 12:
        staged.loss_of(net, *batches[step % 4], step).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if saving and step % 4 == 2:
            saving.result()
            for old in saved()[:-1]:
                shutil.rmtree(old)
        staged.after_step(step)
        if step in (4, 8):
            staging = state(step)
            if step == 8 and staged.once("poison"):
                staging["model"] = {name: tensor * float("nan") for name, tensor in staging["model"].items()}
            process = AsyncCheckpointerType.PROCESS
            saving = dcp.async_save(staging, checkpoint_id=f"out/at_{step}", async_checkpointer_type=process)
    staged.finish(net.parameters(), step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
