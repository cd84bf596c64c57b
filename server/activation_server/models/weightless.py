"""Modules that keep their shapes and take no memory."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

PROBE_SHAPE = (2, 7)
"""Of the ids that find a hook's shape."""


def strip(model: Any, path: str, keep: Container[str] = ()) -> None:
    """Turns a module's weights into plain attributes on the meta device, which nothing loads or moves."""
    for prefix, module in model.get_submodule(path).named_modules(prefix=path):
        for tensors in (module._parameters, module._buffers):
            for name, tensor in list(tensors.items()):
                if tensor is not None and f"{prefix}.{name}" not in keep:
                    del tensors[name]
                    vars(module)[name] = (
                        tensor if tensor.is_meta else _like(tensor, torch.empty_like(tensor, device="meta"))
                    )
                    module._is_hf_initialized = True


def unstrip(model: Any) -> None:
    """Makes them parameters again, still without values, so that an adapter can find them."""
    for module in model.modules():
        for name, tensor in list(vars(module).items()):
            if isinstance(tensor, torch.nn.Parameter) and tensor.is_meta:
                module._parameters[name] = vars(module).pop(name)


@contextlib.contextmanager
def zero_weights(model: Any) -> Iterator[None]:
    """Lets a model from the meta device run on the CPU, where code that branches on values works too.

    Each matrix becomes a view of a single zero, for good. Vectors get their own zeros, as LongRoPE writes to one.
    """
    for module in model.modules():
        for tensors in (module._parameters, module._buffers, vars(module)):
            for name, tensor in list(tensors.items()):
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    zeros = torch.zeros(tensor.shape if tensor.ndim < 2 else (), dtype=tensor.dtype)
                    tensors[name] = _like(tensor, zeros.expand(tensor.shape))
    with torch.no_grad(), _ZeroProducts():
        yield


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(new, requires_grad=False) if isinstance(old, torch.nn.Parameter) else new


class _ZeroProducts(TorchFunctionMode):
    """A real product would first copy its weight out to full size."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            return args[0].new_zeros(*args[0].shape[:-1], *args[1].shape[:-1])
        if func is torch.addmm:
            return args[1].new_zeros(len(args[1]), args[2].shape[1])
        if func in (torch.bmm, torch.matmul, torch.Tensor.matmul) and len(args) == 2 and not any(args[1].stride()):
            return args[0].new_zeros(func(*(each.to("meta") for each in args)).shape)
        if getattr(func, "__name__", "") in ("mul_", "div_", "clamp_") and 0 in args[0].stride():
            return args[0]  # RWKV rescales its weights in place, which a view of one element does not allow.
        return func(*args, **kwargs or {})
