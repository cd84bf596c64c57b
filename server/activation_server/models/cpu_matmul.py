"""Matrix products on the CPUs where PyTorch's own choice is slow.

Without instructions for them, 16-bit products are 3 to 90 times slower than in float32. Widening the operands and
rounding the result is the same arithmetic, because 16-bit products are summed in float32 anyway.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = {torch.nn.functional.linear, torch.Tensor.matmul, torch.matmul, torch.addmm, torch.bmm, torch.einsum}
_LEAST_WEIGHTS_FOR_ONEDNN = 1 << 16


def has_fast_products(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype == torch.float32:
        return True
    # With AVX-512 alone, as on Skylake to Ice Lake, they are emulated.
    return dtype == torch.bfloat16 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def fast_matmul(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if has_fast_products(device, dtype) else _Widened(dtype)


def prefer_onednn(model: torch.nn.Module) -> None:
    """Float32 products go to Intel's MKL, which leaves AMD's AVX-512 unused. There oneDNN is twice as fast."""
    cpu = torch.cpu.get_capabilities()
    if not (cpu.get("avx512_f") and "AMD" in cpu.get("cpu_name", "") and torch.backends.mkldnn.is_available()):
        return
    for layer in model.modules():
        if type(layer) is not torch.nn.Linear or layer.weight.numel() < _LEAST_WEIGHTS_FOR_ONEDNN:
            continue
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            _use_onednn(layer)


def _use_onednn(layer: Any) -> None:
    def forward(values: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() or not values.numel():
            return torch.nn.functional.linear(values, layer.weight, layer.bias)
        return torch.ops.mkldnn._linear_pointwise(values, layer.weight, layer.bias, "none", [], "")

    layer.forward = forward


class _Widened(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _PRODUCTS and not kwargs and {a.dtype for a in args if torch.is_tensor(a)} == {self._dtype}:
            return func(*(a.float() if torch.is_tensor(a) else a for a in args)).to(self._dtype)
        return func(*args, **kwargs or {})
