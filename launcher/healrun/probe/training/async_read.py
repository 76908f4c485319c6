"""Reads a small tensor without making the step wait for the GPU."""

from __future__ import annotations

import sys
from typing import Any


def capturing() -> bool:
    """Whether a CUDA graph is being recorded, which our own work must stay out of."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)())


class AsyncRead:
    def __init__(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        self._copy, self._event = tensor, None
        if tensor.is_cuda:
            self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._copy.copy_(tensor, non_blocking=True)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(tensor.device))

    def ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def value(self) -> Any:
        return self._copy.tolist()
