"""Takes small sums over tensors, safely on whatever kind of tensor a script may have."""

from __future__ import annotations

import math
import sys
from typing import Any

placeholders: set[int] = set()  # addresses of unused parameters that have held NaN from the start
names: dict[int, str] = {}  # of the parameters of DDP models, by id


def local(tensor: Any) -> Any:
    """Return this rank's plain part of a tensor, or None. Arithmetic on a sharded one could start a collective."""
    torch = sys.modules["torch"]
    tensor = getattr(tensor, "_local_tensor", tensor)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if plain and (tensor.is_cuda or tensor.device.type in ("cpu", "xpu")) and tensor.is_floating_point():
        width = tensor.element_size()
        # FSDP and offloading free storage in place. A view's address is then its bare offset.
        stored = address(tensor) > tensor.storage_offset() * width
        return tensor.detach() if stored and width > 1 and tensor.numel() else None
    return None


def address(tensor: Any) -> int:
    try:
        return int(getattr(tensor, "_local_tensor", tensor).data_ptr())
    except (RuntimeError, AttributeError):  # it has no storage
        return 0


def has_nan(tensor: Any) -> bool:
    part = local(tensor)
    if part is None or address(part) in placeholders:
        return False
    # A sum is fast and needs no memory, but is also NaN for +inf beside -inf.
    return bool(part.sum().isnan() and part.isnan().any())


def with_nan(tensors: list[Any]) -> list[Any]:
    return list(filter(has_nan, tensors))


def fingerprint(tensors: list[Any]) -> float:
    """Return one number from the first and last few. This waits for the GPU."""
    parts = [part for part in map(local, tensors[:2] + tensors[-2:]) if part is not None]
    return sum(float(part.flatten()[:4096].cpu().double().abs().nan_to_num().sum()) for part in parts)


def sample(tensor: Any) -> float:
    """Return a number that tells this tensor from any other, whatever its device. This waits for the GPU."""
    part = local(tensor)
    return 0.0 if part is None else math.fsum(part.flatten()[:256].cpu().float().nan_to_num().tolist())


def checksums(groups: list[list[Any]]) -> Any:
    """Return a tensor with a sum of each group's bits, which any one flipped bit changes, with no wait for the GPU.

    They must have one device and one type. The sums wrap around, as wider ones would need a copy.
    """
    torch = sys.modules["torch"]
    whole = {2: torch.int16, 4: torch.int32, 8: torch.int64}[groups[0][0].element_size()]
    parts = (torch._utils._flatten_dense_tensors(group) if len(group) > 1 else group[0] for group in groups)
    sums = torch.stack([part.view(whole).sum(dtype=whole) for part in parts])
    return (sums % ((1 << 53) - 111) if whole is torch.int64 else sums).double()


def norms(tensors: list[Any]) -> Any:
    """Return a tensor of their norms, 0 for those that cannot be read. This does not wait for the GPU."""
    torch = sys.modules["torch"]
    parts = list(map(local, tensors))
    device = next((part.device for part in parts if part is not None), None)
    if device is None:
        return None
    zero = torch.zeros((), dtype=torch.float32, device=device)

    def norm(part: Any) -> Any:
        if part is None or part.device != device:
            return zero
        return torch.norm(part, dtype=torch.float32) if part.element_size() < 4 else torch.norm(part).float()

    return torch.stack(list(map(norm, parts)))
