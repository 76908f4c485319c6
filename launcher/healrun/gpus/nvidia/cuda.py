"""How CUDA numbers GPUs, and how a process is shown only some."""

from ...system.event_loop import MakeCall
from ...system.interpreter import ask

VISIBLE = "CUDA_VISIBLE_DEVICES"


def cuda_uuids(python: str, make_call: MakeCall) -> list[str]:
    """Return the host's GPUs, in the order in which CUDA numbers them."""
    program = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
answer = [cuda.cuDeviceGetUuid(raw, n) or f"GPU-{uuid.UUID(bytes=raw.raw)}" for n in range(count.value)]
"""
    return list(ask(python, program, env={VISIBLE: None}, make_call=make_call) or [])
