"""Moves the server's factors into trained weights, so that they work on a model's own activations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from activation_client.errors import RequestError


def fold_factors(
    weights: Mapping[str, torch.Tensor],
    factors: torch.Tensor | Sequence[float],
    *,
    encoder: str = "W_enc",
    decoder: str = "W_dec",
    decoder_bias: str | None = "b_dec",
    widths: Sequence[int] | None = None,
) -> dict[str, torch.Tensor]:
    """A new state dict, whose latents for raw activations are those of `weights` for the normalized stream.

    The encoder is multiplied by each site's factor, and the decoder and its bias are divided by it. Other entries
    are passed on as they are, and `weights` is not changed. Fold once, and not if the client had `normalize=False`.

    Args:
        weights: The state dict of a crosscoder or SAE. The encoder and decoder have the axes sites, d_model and
            latents, in any order, and the bias has the first two. With one site, that axis may be left out.
        factors: One for each site: `normalisation_factor` of the client that the weights were trained on.
        encoder, decoder, decoder_bias: Keys of `weights`. None if the decoder has no bias.
        widths: `info.widths`, for weights that have the sites side by side on one axis, as `torch.cat(site_acts, 1)`.

    For sites of unequal width, a weight may also be a list with a tensor for each site, or be saved as `key.0`,
    `key.1` and so on, as an `nn.ParameterList` is.
    """
    scale = _checked(factors)
    roles = [("encoder", encoder, 3), ("decoder", decoder, 3)]
    if decoder_bias is not None:
        roles.append(("decoder_bias", decoder_bias, 2))
    if len({key for _, key, _ in roles}) < len(roles):
        raise RequestError("encoder, decoder and decoder_bias must be different keys. Tied weights cannot be folded.")
    if not isinstance(weights, Mapping):
        raise RequestError(f"weights must be a state dict, not a {type(weights).__name__}.")

    folded: dict[str, Any] = dict(weights)
    for role, key, n_axes in roles:
        by = scale if role == "encoder" else 1 / scale
        parts = [f"{key}.{site}" for site in range(len(scale))]
        if isinstance(weight := folded.get(key), list | tuple) and len(weight) == len(scale):
            folded[key] = [_scaled(key, part, factor) for part, factor in zip(weight, by, strict=True)]
        elif key in weights:
            shape = list(_scalable(key, weight).shape)
            if widths is None:
                folded[key] = _scaled(key, weight, by.view(_site_shape(key, shape, n_axes, len(scale))))
            else:
                folded[key] = _scaled(key, weight, _along_width(key, shape, by, widths))
        elif {name for name in weights if name.startswith(f"{key}.")} == set(parts):
            folded |= {part: _scaled(part, weights[part], factor) for part, factor in zip(parts, by, strict=True)}
        else:
            raise RequestError(f"weights has no {key!r}. Set {role}= to one of {list(weights)}.")
    return folded


def _scalable(key: str, weight: object) -> torch.Tensor:
    if not (isinstance(weight, torch.Tensor) and weight.is_floating_point()):
        raise RequestError(f"weights[{key!r}] must be a floating-point tensor, or one for each factor.")
    return weight.detach()


def _scaled(key: str, given: object, by: torch.Tensor) -> torch.Tensor:
    weight = _scalable(key, given)
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))  # Or half precision would round the factors.
    return (wide * by.to(wide)).to(weight.dtype)


def _along_width(key: str, shape: list[int], by: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
    if len(widths) != len(by) or shape.count(sum(widths)) != 1:
        raise RequestError(
            f"weights[{key!r}] has shape {shape}, which does not fit {len(by)} factor(s) and the widths "
            f"{list(widths)}: it needs a width for each factor, and exactly one axis of length {sum(widths)}."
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
            "on, and give the sites an axis of their own."
        )
    return [n_sites if length == n_sites else 1 for length in shape]
