"""Copies between host and GPU that never make the host wait for the GPU's queue."""

import functools
from collections.abc import Callable

import numpy as np
import torch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def download(*tensors: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
    """Starts copying tensors of one device to the host, beside later kernels. The result waits for the copies."""
    device = tensors[0].device
    if device.type != "cuda":
        return lambda: [tensor.cpu() for tensor in tensors]
    stream = _copy_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # Into pinned memory.
    for tensor in tensors:
        tensor.record_stream(stream)
    done = torch.cuda.Event(blocking=True)  # Sleeps instead of spinning on a core.
    done.record(stream)

    def wait() -> list[torch.Tensor]:
        done.synchronize()
        return copies

    return wait


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
