"""Host memory for batches, which is used again once a batch is dropped."""

import collections
import weakref
from collections.abc import Callable

import numpy as np
import torch

_SPARE_BLOCKS = 4


class HostMemory:
    """An allocator that reuses the memory of dropped batches, since faulting in new pages costs more than the copy."""

    def __init__(self) -> None:
        self._spare: collections.deque[np.ndarray] = collections.deque(maxlen=_SPARE_BLOCKS)

    def allocate(self, n_bytes: int) -> torch.Tensor:
        block = self._spare.pop() if self._spare else None
        if block is None or len(block) != n_bytes:
            block = np.empty(n_bytes, np.uint8)  # numpy asks Linux for huge pages.
        array = block[:]
        # The tensor's storage keeps `array` alive for as long as any view of the batch exists.
        weakref.finalize(array, self._spare.append, block)
        return torch.from_numpy(array)

    def deliver(self, payload: torch.Tensor) -> Callable[[], torch.Tensor]:
        return lambda: payload

    def convert(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Like `values.to(dtype)`, and on the CPU into this memory."""
        if values.dtype == dtype or values.device.type != "cpu":
            return values.to(dtype)
        return self.allocate(values.numel() * dtype.itemsize).view(dtype).view(values.shape).copy_(values)
