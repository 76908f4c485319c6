"""A process group with NCCL's manners, over gloo, and a device with CUDA's, on the CPU.

torch calls `install` as it is imported, in the environment of the `nccl` fixture. Every process group is then one of
these, whichever backend the script names. A script may also ask for faults: `torch.cuda._sleep` and `cut_link`.

The behaviours are those of torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp, and a comment names the function that each
comes from. It does not stand in for coalesced collectives, CUDA graphs, torch.compile or a lazily made communicator.
Its streams are Python threads, so unlike a GPU they stand still while the script holds the GIL.
"""

import functools

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import device, group, recorder
from .group import cut_link

__all__ = ["cut_link", "install"]


def install():
    make_group = distributed_c10d._new_process_group_helper

    @functools.wraps(make_group)
    def new_group(size, rank, members, backend, *args, **kwargs):
        device.turn_on()
        return make_group(size, rank, members, dist.Backend("fake_nccl"), *args, **kwargs)

    dist.Backend.register_backend("fake_nccl", group.Group, extended_api=True, devices=["cpu"])
    distributed_c10d._new_process_group_helper = new_group
    distributed_c10d._get_default_timeout = lambda backend: group.DEFAULT_TIMEOUT
    torch._C._distributed_c10d._dump_nccl_trace_json = recorder.dump
    del torch._C._distributed_c10d._dump_fr_trace_json  # it would show the gloo underneath
