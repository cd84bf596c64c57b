"""How much arithmetic a row needs, and how fast the machine can do it."""

import time
from collections.abc import Callable
from typing import Any

import torch


def flops_per_row(architecture: Any, blocks: int, seq_len: int) -> float:
    """For one model with a gated MLP, counting only the causal half of attention."""
    queries = architecture.num_attention_heads * architecture.head_dim
    keys = architecture.num_key_value_heads * architecture.head_dim
    weights = architecture.hidden_size * (2 * queries + 2 * keys + 3 * architecture.intermediate_size)
    return blocks * (2 * weights + 2 * seq_len * queries)


def calls_per_second(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    """For long enough that a GPU settles at the clock that its power limit allows."""
    calls, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        work()
        calls += 1
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return calls / (time.perf_counter() - began)


def matmul_flops_per_second(size: int, device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 * calls_per_second(lambda: a @ b.T, device, seconds)
