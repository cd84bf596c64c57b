"""Copies between host and GPU that never make the host wait for the GPU's queue."""

import functools
from collections.abc import Callable

import numpy as np
import torch


def batches_ahead(device: torch.device) -> int:
    """How many forward batches are launched after one, before its rows are needed.

    With two, a GPU runs one batch, the last one's rows cross to the host, and those before are copied into a window.
    """
    return 2 if device.type == "cuda" else 0


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def download(*tensors: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
    """Starts copying tensors of one device to the host, beside later kernels. Any thread may wait for the result.

    A thread's current device is GPU 0 until it says otherwise. Leaving a stream's context or waiting for an event would
    make a CUDA context there, so both are done under `torch.cuda.device`, which makes none when it is left.
    """
    device = tensors[0].device
    if device.type != "cuda":
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: copies
    with torch.cuda.device(device):
        stream = _copy_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # Into pinned memory.
        for tensor in tensors:
            tensor.record_stream(stream)
        done = stream.record_event(torch.cuda.Event(blocking=True))  # It sleeps instead of spinning on a core.

    def wait() -> list[torch.Tensor]:
        with torch.cuda.device(device):
            done.synchronize()
        return copies

    return wait


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
