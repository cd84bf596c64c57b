"""The checks on a few tokens that each model gets once it is loaded."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from activation_server.errors import InputError, one_line
from activation_server.models.attention import ATTENTION
from activation_server.models.cpu_matmul import fast_matmul

log = logging.getLogger(__name__)

Forward = Callable[[torch.Tensor], list[torch.Tensor]]
"""From ids to [batch, length, width] for each hook."""

_SHARED = 2
_CAUSAL_TOLERANCE = 0.02  # Not 0: later tokens change how a mixture of experts batches, and so its rounding.
_TOLERANCE = 1e-3
_TOLERANCE_16_BITS = 0.02  # Some modules round their inputs to their weights' type.
_NAMES = {ATTENTION: "the server's attention", "sdpa": "SDPA"}
_NEED_ONE_TYPE = {
    *(F.linear, F.layer_norm, F.conv1d, F.rms_norm),
    *(torch.addmm, torch.baddbmm, torch.bmm, torch.einsum, torch.matmul, torch.Tensor.matmul),
}


def sample_ids(device: torch.device) -> torch.Tensor:
    """Two sequences that begin alike."""
    return torch.tensor([[3, 4, *range(5, 16)], [3, 4, *range(26, 15, -1)]], device=device)


def check_causal(label: str, sites: list[torch.Tensor]) -> None:
    """For the values of `sample_ids`. transformers builds some encoders as causal models."""
    for one, other in (site[:, :_SHARED].float() for site in sites):
        if (one - other).norm() > _CAUSAL_TOLERANCE * one.norm():
            raise InputError(f"model {label!r} attends to later tokens. Only causal models can be served.")


@torch.no_grad()
def choose_attention(model: Any, label: str, forward: Forward, candidates: list[str], dtype: torch.dtype) -> str:
    """Switches an eager model to the first candidate that gives the same values, and returns it, or else "eager"."""
    embedding = model.get_input_embeddings()
    ids = sample_ids(next(embedding.parameters()).device)

    def precisely() -> list[torch.Tensor]:
        """In 16 bits, rounding alone can move values as far as a wrong attention does."""
        with embedding.register_forward_hook(lambda module, inputs, output: output.float()), _Float32():
            return forward(ids)

    def plainly() -> list[torch.Tensor]:
        with fast_matmul(ids.device, dtype):
            return forward(ids)

    run = plainly if dtype == torch.float32 else precisely
    try:
        expected = run()
    except (RuntimeError, TypeError, ValueError):  # Some kernels, such as quantized ones, take only their own type.
        run = plainly
        expected = run()
    check_causal(label, expected)
    for candidate in candidates:
        _set_attention(model, candidate)
        try:
            difference = max(map(_difference, run(), expected))
            if difference <= (_TOLERANCE if dtype == torch.float32 else _TOLERANCE_16_BITS):
                return candidate
            fault = f"differs from its own eager pass by {difference:.1%}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model's forward pass may raise anything.
            fault = f"fails ({one_line(error)[:300]})"
        log.warning("With %s, %s %s, so it falls back to a slower attention.", _NAMES[candidate], label, fault)
    _set_attention(model, "eager")
    return "eager"


def _set_attention(model: Any, name: str) -> None:
    for module in model.modules():
        if hasattr(settings := vars(module).get("config"), "_attn_implementation"):
            settings._attn_implementation = name


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The median token's, because rounding may send a few to other experts. Rows that are never served do not count."""
    found, expected = found.float(), expected.float()
    relative = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    relative = relative[expected.isfinite().all(-1)].nan_to_num(nan=torch.inf)
    return float(relative.median()) if len(relative) else 0.0


class _Float32(TorchFunctionMode):
    """Widens 16-bit weights one at a time, as they are used."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def widen(value: Any) -> Any:
            return value.float() if torch.is_tensor(value) and value.is_floating_point() else value

        if func in _NEED_ONE_TYPE:
            return func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})
        return func(*args, **kwargs or {})
