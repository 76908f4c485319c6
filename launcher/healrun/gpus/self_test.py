"""A short computation with known answers, run on one GPU by the ranks' own Python, in a process of its own."""

import re
from dataclasses import dataclass

from ..system import interpreter
from ..system.event_loop import MakeCall, call_directly
from .nvidia.cuda import VISIBLE

# Any other error may come from a lack of memory, or from libraries that do not suit the card or each other.
_HARDWARE = re.compile(
    r"uncorrectable|illegal (memory access|instruction)|misaligned address|unspecified launch failure"
    r"|fallen off the bus|GPU is lost|requires reset"
)

# Small whole numbers, so that every format and every order of summation gives the very same answer.
_PROGRAM = """
import torch
device = torch.device(sys.argv[1])
torch.zeros(1, device=device)  # a failure up to here says nothing of the GPU

def wrong():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-1, 2, (1024, 1024), generator=generator).float() for _ in range(2))
    product = a @ b
    for dtype in [torch.float32, torch.float16] if device.type == "cuda" else [torch.float32]:
        for _ in range(20):
            if not torch.equal((a.to(device, dtype) @ b.to(device, dtype)).float().cpu(), product):
                return f"a matrix product in {dtype} came out wrong"
    memory = torch.empty(1 << 25, dtype=torch.int32, device=device)
    for pattern in 0x55555555, -0x55555556:
        if not bool((memory.fill_(pattern) == pattern).all()):
            return "its memory did not hold what was written"
    return ""

try:
    answer = {"wrong": wrong()}
except RuntimeError as error:
    answer = {"error": str(error)}
"""


@dataclass(frozen=True)
class Result:
    """This is the outcome of one self-test."""

    ran: bool  # one that could not run proves nothing
    flaw: str = ""

    def __str__(self) -> str:
        return "could not run" if not self.ran else f"failed: {self.flaw}" if self.flaw else "passed"


def self_test(python: str, uuid: str, device: str = "cuda", make_call: MakeCall = call_directly) -> Result:
    answer = interpreter.ask(python, _PROGRAM, device, env={VISIBLE: uuid}, make_call=make_call) or {}
    if "wrong" in answer:
        return Result(True, answer["wrong"])
    error = answer.get("error", "")
    broke = _HARDWARE.search(error)
    return Result(True, error.splitlines()[0]) if broke else Result(False)
