"""16-bit matrix products on a CPU that has no instructions for them.

There PyTorch's own are 3 to 90 times slower than in float32. Widening the operands and rounding the result is the same
arithmetic, because 16-bit products are summed in float32 anyway.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    *(F.linear, F.scaled_dot_product_attention),
    *(torch.addmm, torch.baddbmm, torch.bmm, torch.einsum, torch.matmul, torch.Tensor.matmul),
}


def has_fast_products(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype == torch.float32:
        return True
    # With AVX-512 alone, as on Skylake to Ice Lake, they are emulated.
    return dtype == torch.bfloat16 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def fast_matmul(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if has_fast_products(device, dtype) else _Widened(dtype)


class _Widened(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or "out" in kwargs or not all(map(self._is_narrow, filter(torch.is_tensor, args[:2]))):
            return func(*args, **kwargs)
        return func(*map(self._widen, args), **{name: self._widen(each) for name, each in kwargs.items()}).to(
            self._dtype
        )

    def _is_narrow(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.dtype == self._dtype

    def _widen(self, value: Any) -> Any:
        return value.float() if self._is_narrow(value) else value
