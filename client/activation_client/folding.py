"""Moves the server's factors into trained weights, so that they work on a model's own activations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from activation_client.errors import RequestError
from activation_client.options import whole_number

_TRANSCODER = "For a transcoder, give all the client's factors, and its sites as inputs= and outputs=."


def fold_factors(
    weights: Mapping[str, torch.Tensor],
    factors: torch.Tensor | Sequence[float],
    *,
    inputs: int | Sequence[int] | None = None,
    outputs: int | Sequence[int] | None = None,
    encoder: str = "W_enc",
    decoder: str = "W_dec",
    decoder_bias: str | None = "b_dec",
    widths: Sequence[int] | None = None,
) -> dict[str, torch.Tensor]:
    """A new state dict, whose latents for raw activations are those of `weights` for the normalized stream.

    The encoder is multiplied by each site's factor, and the decoder and its bias are divided by it. Other entries
    are passed on as they are, and `weights` is not changed. Fold once, and not if the client had `normalize=False`.

    Args:
        weights: The state dict of a crosscoder, SAE or transcoder. The encoder and decoder have the axes sites,
            d_model and latents, in any order, and the bias has the first two. With one site, that axis may be left out.
        factors: One for each site: `normalisation_factor` of the client that the weights were trained on.
        inputs, outputs: For a transcoder, the indices into `factors` of the encoder's sites and of the decoder's.
        encoder, decoder, decoder_bias: Keys of `weights`. None if the decoder has no bias.
        widths: `info.widths`, for weights that have the sites side by side on one axis, as `torch.cat(site_acts, 1)`.

    A weight may also be a list with a tensor for each of its sites, or be saved as `key.0`, `key.1` and so on, as an
    `nn.ParameterList` is. In a cross-layer transcoder, each output's decoder takes all the latents that write to it.
    """
    scale = _checked(factors)
    roles = [("encoder", encoder, 3), ("decoder", decoder, 3)]
    if decoder_bias is not None:
        roles.append(("decoder_bias", decoder_bias, 2))
    if len({key for _, key, _ in roles}) < len(roles):
        raise RequestError("encoder, decoder and decoder_bias must be different keys. Tied weights cannot be folded.")
    if not isinstance(weights, Mapping):
        raise RequestError(f"weights must be a state dict, not a {type(weights).__name__}.")
    if (inputs is None) != (outputs is None):
        raise RequestError("Give both inputs and outputs, or neither.")
    if widths is not None and len(widths) != len(scale):
        raise RequestError(f"widths is {list(widths)}, but needs a width for each of the {len(scale)} factor(s).")
    if inputs is not None and (skips := [key for key in weights if "skip" in key.lower()]):
        raise RequestError(
            f"weights has {skips[0]!r}, which would keep its old scale. Multiply a skip connection by its input's "
            "factor over its output's yourself, and leave it out of this call."
        )

    folded: dict[str, Any] = dict(weights)
    sizes = {}
    for role, key, n_axes in roles:
        sites = _sites("inputs", inputs, len(scale)) if role == "encoder" else _sites("outputs", outputs, len(scale))
        by = scale[sites] if role == "encoder" else 1 / scale[sites]
        parts = [f"{key}.{site}" for site in range(len(by))]
        if isinstance(weight := folded.get(key), list | tuple) and len(weight) == len(by):
            folded[key] = tensors = _each_scaled(key, weight, by, n_axes)
        elif key in weights:
            shape = list(_scalable(key, weight).shape)
            if widths is None:
                by = by.view(_site_shape(key, shape, n_axes, len(by)))
            else:
                by = _along_width(key, shape, by, [widths[site] for site in sites])
            folded[key] = _scaled(key, weight, by)
            tensors = [folded[key]]
        elif (numbered := {name for name in weights if name.startswith(f"{key}.")}) == set(parts):
            tensors = _each_scaled(key, [weights[part] for part in parts], by, n_axes)
            folded |= dict(zip(parts, tensors, strict=True))
        elif f"{key}.0" in numbered:
            raise RequestError(f"{key} has {len(numbered)} parts, and {len(by)} factor(s) are for it. {_TRANSCODER}")
        else:
            raise RequestError(f"weights has no {key!r}. Set {role}= to one of {list(weights)}.")
        sizes[role] = sum(tensor.numel() for tensor in tensors)
    if inputs is None and sizes["encoder"] != sizes["decoder"]:
        raise RequestError(
            f"{encoder} and {decoder} differ in size, so the decoder writes other sites than the encoder reads, and "
            f"needs other factors. {_TRANSCODER}"
        )
    return folded


def _sites(argument: str, given: Any, count: int) -> list[int]:
    listed = range(count) if given is None else [given] if np.ndim(given) == 0 else given
    return [whole_number(f"each of {argument}", site, 0, count - 1) for site in listed]


def _each_scaled(key: str, parts: Sequence[object], by: torch.Tensor, n_axes: int) -> list[torch.Tensor]:
    if any(_scalable(key, part).squeeze().ndim >= n_axes for part in parts):
        raise RequestError(f"A part of {key} has {n_axes} axes or more, so it is not of one site. Divide it by site.")
    return [_scaled(key, part, factor) for part, factor in zip(parts, by, strict=True)]


def _scalable(key: str, weight: object) -> torch.Tensor:
    if not (isinstance(weight, torch.Tensor) and weight.is_floating_point()):
        raise RequestError(f"weights[{key!r}] must be a floating-point tensor, or one for each factor.")
    return weight.detach()


def _scaled(key: str, given: object, by: torch.Tensor) -> torch.Tensor:
    weight = _scalable(key, given)
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))  # Or half precision would round the factors.
    return (wide * by.to(wide)).to(weight.dtype)


def _along_width(key: str, shape: list[int], by: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
    if shape.count(sum(widths)) != 1:
        raise RequestError(
            f"weights[{key!r}] has shape {shape}, which does not fit the widths {list(widths)}: it needs exactly one "
            f"axis of length {sum(widths)}."
        )
    return by.repeat_interleave(torch.tensor(widths, device="cpu")).view([-1 if n == sum(widths) else 1 for n in shape])


def _checked(factors: torch.Tensor | Sequence[float]) -> torch.Tensor:
    problem = f"factors must be one positive number for each site, such as a client's normalisation_factor: {factors!r}"
    try:
        scale = torch.as_tensor(factors, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError) as error:
        raise RequestError(problem) from error
    if scale.ndim != 1 or not len(scale) or not (scale.isfinite() & (scale > 0)).all():
        raise RequestError(problem)
    return scale


def _site_shape(key: str, shape: list[int], n_axes: int, n_sites: int) -> list[int]:
    """The shape that lays the factors along the weight's site axis. Nothing is left to broadcasting."""
    if n_sites == 1 and (len(shape) == n_axes - 1 or (len(shape) == n_axes and 1 in shape)):
        return [1] * len(shape)
    if len(shape) != n_axes or shape.count(n_sites) != 1:
        raise RequestError(
            f"weights[{key!r}] has shape {shape}, which does not fit {n_sites} factor(s): it needs {n_axes} axes, "
            f"exactly one of them of length {n_sites}. Take the factors from a client with the sites that you trained "
            f"on, and give the sites an axis of their own. {_TRANSCODER}"
        )
    return [n_sites if length == n_sites else 1 for length in shape]
