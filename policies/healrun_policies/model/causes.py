"""Why an attempt can fail. The values appear in records and reports, so they never change."""

from enum import Enum
from typing import NamedTuple


class Cause(str, Enum):
    """These are the causes that healrun can name. Their values are in the journal, so they never change."""

    KILLED = "killed"
    SEGFAULT = "segfault"
    NETWORK = "network"
    UNKNOWN = "unknown"
    UNUSED_PARAMETERS = "unused_parameters"
    DDP_MARKED_TWICE = "ddp_marked_twice"
    HANG = "hang"
    COLLECTIVE_MISMATCH = "collective_mismatch"
    HOST_OOM = "host_oom"
    SHM_EXHAUSTED = "shm_exhausted"
    FD_EXHAUSTED = "fd_exhausted"
    DEVICE_OOM = "device_oom"
    GPU_FAULT = "gpu_fault"
    CUDA_ERROR = "cuda_error"
    NON_FINITE = "non_finite"
    CORRUPT_CHECKPOINT = "corrupt_checkpoint"
    PORT_IN_USE = "port_in_use"
    RENDEZVOUS = "rendezvous"
    PREEMPTED = "preempted"
    DISK_FULL = "disk_full"
    USER_ERROR = "user_error"
    DEVICE_ASSERT = "device_assert"
    BAD_CONFIG = "bad_config"

    def __str__(self) -> str:
        return self.value


class Advice(NamedTuple):
    """This is what `healrun explain` says of a cause."""

    fix: str  # for the user to make
    cure: str  # what healrun would do in a live job
