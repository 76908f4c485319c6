"""Reads a small tensor without making the step wait for the GPU."""

from __future__ import annotations

import sys
from typing import Any


def capturing() -> bool:
    """Tell whether a CUDA graph is being recorded, which our own work must stay out of."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)())


class AsyncRead:
    """This is a copy on its way to the host. Looking at it makes no CUDA call, so that works after a GPU error too."""

    def __init__(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        self._copy = tensor
        self._marker = None
        if tensor.is_cuda:
            self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._marker = torch.finfo(tensor.dtype).min
            self._copy.fill_(self._marker)
            self._copy.copy_(tensor, non_blocking=True)

    def ready(self) -> bool:
        return self._marker is None or self._marker not in self._copy.reshape(-1).tolist()

    def value(self) -> Any:
        return self._copy.tolist()
