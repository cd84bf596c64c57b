"""Runs a model on a few tokens, precisely enough that two ways of running it can be compared."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from activation_server.errors import InputError
from activation_server.models.taps import Taps, Target
from activation_server.models.token_batch import TokenBatch

Forward = Callable[[TokenBatch], list[torch.Tensor]]
"""From tokens to [rows, length, width] for each hook."""

SAMPLE_IDS = np.array([[3, 4, *range(5, 16)], [3, 4, *range(26, 15, -1)]])
"""Two sequences that begin alike."""
ROUGH_TOLERANCE = 0.02
"""For modules that round their inputs to their weights' type, and for experts, whose batches change their rounding."""

_SHARED = 2
_ROUNDED_TOKENS = 128  # Rounding in attention grows with the position.
_TOLERANCE = 1e-3
_NEED_ONE_TYPE = {
    *(F.linear, F.layer_norm, F.conv1d, F.rms_norm),
    *(torch.addmm, torch.baddbmm, torch.bmm, torch.einsum, torch.matmul, torch.Tensor.matmul),
}


class Reference:
    """The values that a model gives for `SAMPLE_IDS` as it stands, with its own eager attention.

    In 16 bits, rounding alone can move values as far as a wrong attention does. So runs are in float32 if they can be.
    """

    def __init__(self, model: Any, forward: Forward, is_float32: bool) -> None:
        self.model, self.forward, self._widens = model, forward, not is_float32
        self.tolerance = _TOLERANCE if is_float32 else ROUGH_TOLERANCE
        try:
            self.values = self.run(TokenBatch(SAMPLE_IDS))
        except (RuntimeError, TypeError, ValueError):  # Some kernels, such as quantized ones, take only their own type.
            self._widens = False
            self.values = self.run(TokenBatch(SAMPLE_IDS))

    def run(self, batch: TokenBatch) -> list[torch.Tensor]:
        with _in_float32(self.model) if self._widens else contextlib.nullcontext():
            return self.forward(batch)

    def rounding_error(self, seq_len: int) -> float:
        """How far the model's own type moves its values from float32's. The ids are fixed, so every shard agrees."""
        spread = 7919 * np.arange(min(seq_len, _ROUNDED_TOKENS))
        batch = TokenBatch(3 + spread[None] % (self.model.get_input_embeddings().weight.shape[0] // 2))
        return difference(self.forward(batch), self.run(batch)) if self._widens else 0.0


def check_causal(label: str, sites: list[torch.Tensor]) -> None:
    """For the values of `SAMPLE_IDS`. transformers builds some encoders as causal models."""
    for one, other in (site[:, :_SHARED].float() for site in sites):
        if (one - other).norm() > ROUGH_TOLERANCE * one.norm():
            raise InputError(f"model {label!r} attends to later tokens. Only causal models can be served.")


def check_sums(label: str, model: Any, sums: Collection[tuple[Target, ...]], is_float32: bool) -> None:
    """With the real weights, the first target of each tuple must be the sum of the others, or a multiple of that."""
    taps, targets = Taps(label), {str(target): target for each in sums for target in each}
    device = model.get_input_embeddings().weight.device
    with taps.attached(model, targets):
        sample = Reference(model, lambda batch: taps.read(model, targets, batch.upload(batch.ids, device)), is_float32)
    values = {target: each.float().cpu() for target, each in zip(targets.values(), sample.values, strict=True)}
    for total, *terms in sums:
        added = torch.stack([values[term] for term in terms]).sum(0)
        scale = (added * values[total]).nansum() / added.square().nansum().clamp(min=1e-30)
        if (error := difference([scale * added], [values[total]])) > sample.tolerance:
            raise InputError(
                f"In {label}, {' and '.join(term.path for term in terms[1:])} seemed to be what a block adds to the "
                f"residual stream, but that is {error:.1%} off. Name the hooks inside its blocks by their module paths."
            )


def difference(found: list[torch.Tensor], expected: list[torch.Tensor], quantile: float = 0.5) -> float:
    """At the worst site, that quantile of the tokens' relative errors. Rounding may send a few to other experts."""
    errors = map(token_errors, found, expected)
    return max((float(each.quantile(quantile, interpolation="lower")) for each in errors if len(each)), default=0.0)


def token_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Rows that are not finite in `expected` are never served, and do not count."""
    found, expected = found.float(), expected.float()
    relative = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return relative[expected.isfinite().all(-1)].nan_to_num(nan=torch.inf)


@contextlib.contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    with model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.float()), _Float32():
        yield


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
