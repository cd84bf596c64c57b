"""Host memory for batches, which is used again once a batch is dropped."""

import collections
import contextlib
import weakref
from collections.abc import Callable

import numpy as np
import torch

_SLACK = 32  # A block has one part in this many to spare, so that it also fits a slightly larger batch.


class HostMemory:
    """An allocator that reuses the memory of dropped batches, since faulting in new pages costs more than the copy."""

    def __init__(self, spare_blocks: int = 4) -> None:
        self._spare: collections.deque[np.ndarray] = collections.deque(maxlen=spare_blocks)

    def allocate(self, n_bytes: int) -> torch.Tensor:
        """It may be called from any thread."""
        block, slack = None, n_bytes // _SLACK
        with contextlib.suppress(IndexError):
            block = self._spare.pop()
        if block is None or not n_bytes <= len(block) <= n_bytes + 2 * slack:
            block = np.empty(n_bytes + slack, np.uint8)  # numpy asks Linux for huge pages.
        array = block[:n_bytes]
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
