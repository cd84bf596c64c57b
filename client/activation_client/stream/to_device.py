"""The memory that batches are received into, and their way from there to the trainer's device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from activation_client.core.host_memory import HostMemory
from activation_client.errors import RequestError
from activation_client.v1 import activations_pb2 as pb


@dataclass(frozen=True)
class Arrival:
    """A batch that has been received, and that the trainer has not yet taken."""

    header: pb.BatchHeader
    labels: np.ndarray
    info: pb.Info
    """Of the server that sent it."""
    payload: Callable[[], torch.Tensor]
    shard_rows: tuple[int, ...] = ()
    """How many rows of each shard come before its end. Empty from a lone server."""
    link_seconds: float = 0.0
    """How long its payload took to come, once the server had the rows."""


class BatchMemory(Protocol):
    """The memory that batches are received into. Both methods run on the prefetcher's thread."""

    def allocate(self, n_bytes: int) -> torch.Tensor:
        """Host memory, as uint8, that nothing else refers to."""

    def deliver(self, payload: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Starts moving a filled allocation. The trainer's thread calls the result to get it."""


def memory_for(device: torch.device) -> BatchMemory:
    return CudaMemory(device) if device.type == "cuda" else HostMemory()


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """With its index, because the current device differs between threads."""
    if device is None:
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:  # A build without CUDA asserts.
        raise RequestError(f"device {device!r} cannot be used: {error}") from error


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only CUDA has read an unpinned tensor when a `non_blocking` copy returns. MPS may read it after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class CudaMemory:
    """Batch memory for a GPU. It is pinned and has its own stream, so the copy overlaps the training step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def allocate(self, n_bytes: int) -> torch.Tensor:
        with torch.cuda.device(self._device):  # Or pinning makes a context on GPU 0 from every rank.
            return torch.empty(n_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def deliver(self, payload: torch.Tensor) -> Callable[[], torch.Tensor]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            on_device = payload.to(self._device, non_blocking=True)
            copied = self._stream.record_event()

        def collect() -> torch.Tensor:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            on_device.record_stream(stream)
            return on_device

        return collect
