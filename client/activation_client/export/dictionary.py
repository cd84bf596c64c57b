"""A trained dictionary in one form, whatever the layout of its weights, and its arithmetic."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from activation_client.errors import RequestError

_KEYS = ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")


@dataclass(frozen=True)
class Layer:
    """An SAE, or one block's part of a transcoder. Its tensors are float32, on the CPU."""

    W_enc: Tensor
    """[input width, latents]"""
    b_enc: Tensor
    W_dec: Tensor
    """[latents, output width]. In a cross-layer transcoder, the rows for every earlier layer's latents come first."""
    b_dec: Tensor
    threshold: Tensor | None = None
    k: int | None = None
    subtracts_b_dec: bool = False

    @property
    def is_cross_layer(self) -> bool:
        return len(self.W_dec) > len(self.b_enc)

    def scores(self, rows: Tensor) -> Tensor:
        """The latents before their activation function."""
        return (rows - self.b_dec if self.subtracts_b_dec else rows) @ self.W_enc + self.b_enc

    def activate(self, scores: Tensor) -> Tensor:
        if self.k:
            top = scores.topk(self.k)
            return torch.zeros_like(scores).scatter_(1, top.indices, top.values.relu())
        return scores * (scores > (0 if self.threshold is None else self.threshold))

    def folded(self, input_factor: float, output_factor: float, is_centred: bool) -> Self:
        """The layer that takes a model's own activations, where this one takes them scaled, and perhaps centred."""
        W_enc, b_enc, b_dec = self.W_enc * input_factor, self.b_enc, self.b_dec / output_factor
        if is_centred:  # An encoder whose columns have no mean cannot see a row's mean, nor that of b_dec.
            means = W_enc.mean(0)
            W_enc, b_enc = W_enc - means, b_enc - b_dec.sum() * means if self.subtracts_b_dec else b_enc
        return replace(self, W_enc=W_enc, b_enc=b_enc, W_dec=self.W_dec / output_factor, b_dec=b_dec)

    def with_threshold_for_k(self, rows: Tensor) -> Self:
        """JumpReLU in place of TopK, with the one threshold that leaves as many latents active on these rows."""
        scores = self.scores(rows)
        inactive = scores.numel() - int(self.activate(scores).count_nonzero())
        threshold = max(0.0, float(scores.flatten().kthvalue(inactive).values)) if inactive else 0.0
        return replace(self, threshold=torch.full_like(self.b_enc, threshold), k=None)


def encode(layers: Sequence[Layer], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Each layer's latents, as a sparse `[rows, latents]`."""
    return [layer.activate(layer.scores(rows)).to_sparse() for layer, rows in zip(layers, inputs, strict=True)]


def decode(layers: Sequence[Layer], latents: list[Tensor]) -> list[Tensor]:
    return [
        (torch.cat(latents[: number + 1], 1) if layer.is_cross_layer else latents[number]) @ layer.W_dec + layer.b_dec
        for number, layer in enumerate(layers)
    ]


def read_layers(weights: Mapping[str, Any], widths: Sequence[tuple[int, int]]) -> list[Layer]:
    """Checks a state dict against the input and output width of each layer."""
    if not isinstance(weights, Mapping):
        raise RequestError(f"weights must be a state dict, not a {type(weights).__name__}.")
    if unknown := [key for key in weights if re.sub(r"\.\d+$", "", str(key)) not in _KEYS]:
        raise RequestError(
            f"weights has {unknown!r:.200}, which the export would lose. It takes {', '.join(_KEYS)}. Rename those "
            "entries, fold them into the others, or leave them out if the latents and outputs do not depend on them."
        )
    parts = {key: _for_each_layer(weights, key, len(widths)) for key in _KEYS[:4]}
    has_threshold = any(key.startswith("threshold") for key in weights)
    thresholds = _for_each_layer(weights, "threshold", len(widths)) if has_threshold else None
    layers, earlier_latents = [], 0
    is_cross_layer = parts["W_dec"][-1].shape[:1] > parts["b_enc"][-1].shape[:1] and len(widths) > 1
    for number, (inputs, outputs) in enumerate(widths):
        latents = parts["b_enc"][number].numel()
        decoded = latents + earlier_latents * is_cross_layer
        shapes = {"W_enc": [inputs, latents], "b_enc": [latents], "W_dec": [decoded, outputs], "b_dec": [outputs]}
        for key, shape in shapes.items():
            if (found := list(parts[key][number].shape)) != shape:
                raise RequestError(
                    f"{key}{f' of layer {number}' * (len(widths) > 1)} has shape {found}, and must have {shape}: its "
                    f"input site is {inputs} wide, its output site {outputs}, and b_enc has {latents} latents. "
                    "Check the sites, and whether the weights are transposed."
                )
        threshold = _threshold(thresholds[number], latents) if thresholds else None
        W_enc, b_enc, W_dec, b_dec = (parts[key][number] for key in shapes)
        layers.append(Layer(W_enc, b_enc, W_dec, b_dec, threshold))
        earlier_latents += latents
    return layers


def _for_each_layer(weights: Mapping[str, Any], key: str, count: int) -> list[Tensor]:
    """A weight is a list, or `key.0`, `key.1` and so on, or has an axis of layers, which one layer may leave out."""
    numbered = sum(name.startswith(f"{key}.") for name in weights)
    given = [weights.get(f"{key}.{number}") for number in range(numbered)] or weights.get(key)
    if given is None:
        raise RequestError(f"weights has no {key!r}. It needs W_enc, b_enc, W_dec and b_dec, even if a bias is zero.")
    axes = 2 if key.startswith("W") else 1
    if isinstance(given, list | tuple):
        parts = [_tensor(key, part) for part in given]
    elif (whole := _tensor(key, given)).ndim == axes + 1:
        # A crosscoder's decoder is [latents, sites, width].
        parts = [whole[:, 0]] if count == 1 and axes == 2 and len(whole) > 1 == whole.shape[1] else list(whole)
    else:
        parts = [whole] * (count if key == "threshold" and not whole.ndim else 1)
    if len(parts) != count:
        raise RequestError(
            f"{key} has weights for {len(parts)} layer(s) or site(s), and {count} were named. Give a transcoder's "
            "inputs and outputs, a pair for each layer. Neither library has crosscoders."
        )
    return parts


def _tensor(key: str, given: object) -> Tensor:
    if not (isinstance(given, Tensor) and given.is_floating_point() and given.numel()):
        raise RequestError(f"weights[{key!r}] must be a floating-point tensor, or a list with one for each layer.")
    if not given.isfinite().all():
        raise RequestError(f"weights[{key!r}] has NaN or infinity.")
    return given.detach().to("cpu", torch.float32)


def _threshold(given: Tensor, latents: int) -> Tensor:
    if list(given.shape) not in ([], [1], [latents]):
        raise RequestError(f"threshold has shape {list(given.shape)}, and must be one number or have {latents}.")
    return given.expand(latents).relu()  # The libraries differ on whether a negative latent can pass.
