"""`export_dictionary`: checks a dictionary against its sites, writes it, and compares what it wrote with it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from activation_client.client import BufferClient
from activation_client.errors import ActivationError, EndOfStream, RequestError
from activation_client.export.dictionary import Layer, decode, encode, read_layers
from activation_client.export.files import REPORT, check_replaceable, draft_of, files_in, write_json
from activation_client.export.formats import FORMATS
from activation_client.info import Info, pick_sites, site_numbers
from activation_client.options import site_list, whole_number
from activation_client.stream.endpoint import log

_ROWS = 8192
"""Thresholds are fitted on the first half, and all else is measured on the second."""
_ROWS_OF_A_SEQUENCE = 256
_COMPARED_ROWS = 256
_TOLERANCE = 1e-3

SiteNames = int | str | Sequence[int | str] | None


@dataclass(frozen=True)
class Export:
    """How the given weights ("before") and the written files ("after") do on some of the server's rows.

    The two differ only where thresholds were fitted in place of TopK. Each figure is a mean over the layers.
    """

    l0_before: float
    l0_after: float
    explained_variance_before: float
    explained_variance_after: float


def export_dictionary(
    path: str | os.PathLike[str],
    weights: Mapping[str, Any],
    buffer: BufferClient,
    *,
    format: Literal["sae_lens", "circuit_tracer"],
    subtract_b_dec: bool | None = None,
    k: int | None = None,
    inputs: SiteNames = None,
    outputs: SiteNames = None,
) -> Export:
    """Writes an SAE or transcoder for another library, where it takes the model's own activations.

    Latents are `activation(x @ W_enc + b_enc)`: ReLU, or JumpReLU if there is a `threshold`, or TopK with `k`.

    Args:
        path: A folder for the export alone. It appears whole or not at all, in place of any earlier export.
        weights: A state dict, not folded: `W_enc` [width, latents], `b_enc`, `W_dec` [latents, width] and `b_dec`.
            With several layers, each has a first axis of layers, or is a list or an `nn.ParameterList`. In a
            cross-layer transcoder, layer n's `W_dec` has the rows for the latents of layers 0 to n.
        buffer: The client that they were trained on, or one with the same `normalize`. Its place does not move.
        format: "sae_lens" has SAEs and per-layer transcoders, and "circuit_tracer" both kinds of transcoder.
        subtract_b_dec: Whether an SAE takes `b_dec` from `x` first. The weights cannot tell, so it must be given.
        k: Active latents in each layer. Neither library has TopK transcoders, so those get a fitted threshold.
        inputs, outputs: A transcoder's sites among the client's, by number or name: one of each for each layer.
            `inputs` alone picks an SAE's site.
    """
    if format not in FORMATS:
        raise RequestError(f"format must be {' or '.join(map(repr, FORMATS))}, not {format!r}.")
    if not isinstance(buffer, BufferClient):
        raise RequestError(f"buffer must be a BufferClient, of a server or a replay, not a {type(buffer).__name__}.")
    folder, info = Path(path).expanduser().resolve(), buffer.info
    reads, writes = _paired_sites(info, inputs, outputs)
    pairs = list(zip(reads, writes, strict=True))
    layers = read_layers(weights, [(info.widths[read], info.widths[write]) for read, write in pairs])
    layers = _with_options(layers, reads == writes, subtract_b_dec, k)
    library = FORMATS[format](layers, [(info.sites[read], info.sites[write]) for read, write in pairs], info)
    check_replaceable(folder)

    fitting, rows = zip(*(site.chunk(2) for site in _sample_rows(buffer)), strict=True)
    factors, is_centred = info.factors if info.normalized else [1.0] * len(rows), info.config["center"]
    raw = [site / factor for site, factor in zip(rows, factors, strict=True)]

    def measure(layers: Sequence[Layer], rows: Sequence[Tensor]) -> tuple[float, float]:
        return _l0_and_explained_variance(layers, [rows[site] for site in reads], [rows[site] for site in writes])

    library.check_rows([rows[site] for site in reads])
    l0, explained = measure(layers, rows)
    if explained < 0:
        _explain_poor_fit(explained, measure(layers, raw)[1])
    if k and not library.has_top_k:
        layers = [layer.with_threshold_for_k(fitting[site]) for layer, site in zip(layers, reads, strict=True)]
    scales = [(factors[read], factors[write]) for read, write in pairs]
    with draft_of(folder) as draft:
        library.write(draft, [layer.folded(*scale, is_centred) for layer, scale in zip(layers, scales, strict=True)])
        written = library.read(draft)
        _compare(layers, written, [rows[site][:_COMPARED_ROWS] for site in reads], scales, is_centred)
        l0_after, explained_after = measure(written, raw)
        result = Export(l0, l0_after, explained, explained_after)
        (draft / "stream.json").write_text(info.to_json(), encoding="utf-8")
        write_json(draft / REPORT, {"format": format, "k": k, **asdict(result), "files": files_in(draft)})
    if is_centred:
        log.warning(
            "The stream is centred, so the export's outputs lack each row's mean. A model with LayerNorm does not "
            "read that. In any other, add it back where you splice them in."
        )
    return result


def _paired_sites(info: Info, inputs: SiteNames, outputs: SiteNames) -> tuple[list[int], list[int]]:
    if inputs is None and (outputs is not None or len(info.sites) > 1):
        raise RequestError(
            f"inputs must say which of the client's {len(info.sites)} site(s) the dictionary reads, and for a "
            "transcoder outputs must say which it predicts. Neither library has crosscoders."
        )
    reads, writes = (
        pick_sites(len(info.sites), site_numbers(site_list(given), info.sites), name)
        for name, given in (("inputs", inputs), ("outputs", inputs if outputs is None else outputs))
    )
    is_sae = len(reads) == 1 and reads == writes
    if not is_sae and (len(reads) != len(writes) or len({*reads, *writes}) < 2 * len(reads)):
        raise RequestError(
            f"inputs is {reads} and outputs is {writes}. An SAE has one site, and a transcoder has one input and one "
            "output for each layer, all different."
        )
    if len(models := {info.sites[site].model for site in (*reads, *writes)}) > 1:
        raise RequestError(f"The sites are of the models {sorted(models)}, and both libraries need them all in one.")
    return reads, writes


def _with_options(layers: list[Layer], is_sae: bool, subtract_b_dec: bool | None, k: int | None) -> list[Layer]:
    if is_sae and not isinstance(subtract_b_dec, bool):
        raise RequestError(
            "An SAE needs subtract_b_dec: True if its latents come from (x - b_dec) @ W_enc, and False if from "
            "x @ W_enc. The weights cannot tell, and the wrong one gives other latents."
        )
    if subtract_b_dec and not is_sae:
        raise RequestError("subtract_b_dec is for SAEs. If your transcoder does that, take b_dec @ W_enc from b_enc.")
    if k is not None and layers[0].threshold is not None:
        raise RequestError(
            "There is both k and a threshold. Leave out the one that the model does not use in inference."
        )
    k = None if k is None else whole_number("k", k, 1, min(len(layer.b_enc) for layer in layers))
    return [replace(layer, k=k, subtracts_b_dec=bool(subtract_b_dec)) for layer in layers]


def _sample_rows(buffer: BufferClient) -> list[Tensor]:
    """`[rows, width]` for each of the client's sites, at its scale."""
    parts: list[list[Tensor]] = []

    def needs_more() -> bool:
        return sum(len(sites[0]) for sites in parts) < _ROWS

    with buffer._sibling() as client, contextlib.suppress(EndOfStream):
        try:  # Whole sequences need no shuffle buffer filled, and keep no trainer waiting.
            for block in client.sequences():
                step = -(-block.served.shape[1] // _ROWS_OF_A_SEQUENCE)
                served = block.served & ((block.served.cumsum(1) - 1) % step == 0)
                parts.append([site[served] for site in block.site_acts])
                if not needs_more():
                    break
        except RequestError:  # A replay has none.
            while needs_more():
                parts.append(client.next_batch().site_acts)
    if (count := sum(len(sites[0]) for sites in parts)) < 4:
        raise RequestError(f"The server gave only {count} rows, which is too few to check an export on.")
    return [torch.cat(site)[:_ROWS] for site in zip(*parts, strict=True)]


def _l0_and_explained_variance(
    layers: Sequence[Layer], inputs: Sequence[Tensor], targets: Sequence[Tensor]
) -> tuple[float, float]:
    latents = encode(layers, inputs)
    unexplained = [
        float((output - target).square().sum() / (target - target.mean(0)).square().sum())
        for output, target in zip(decode(layers, latents), targets, strict=True)
    ]
    return sum(len(each.values()) / len(each) for each in latents) / len(layers), 1 - sum(unexplained) / len(layers)


def _explain_poor_fit(explained: float, explained_on_raw_rows: float) -> None:
    fault = f"The weights explain {explained:.0%} of the variance of this client's rows"
    if explained_on_raw_rows > 0.1:
        raise RequestError(
            f"{fault}, and {explained_on_raw_rows:.0%} of the model's own. So they are folded already, or were trained "
            "without the factors, and the export would scale them wrongly. Give it a client with normalize=False."
        )
    log.warning("%s. Check that they are trained, on these sites, and check k and subtract_b_dec.", fault)


def _compare(
    given: Sequence[Layer],
    written: Sequence[Layer],
    inputs: Sequence[Tensor],
    scales: Sequence[tuple[float, float]],
    is_centred: bool,
) -> None:
    """Step by step, because rounding may tip a latent that is at its threshold."""
    latents = encode(given, inputs)
    outputs = zip(decode(given, latents), decode(written, latents), strict=True)
    for ours, theirs, rows, scale, (our_output, their_output) in zip(
        given, written, inputs, scales, outputs, strict=True
    ):
        own_rows = (rows + rows.std() * is_centred) / scale[0]  # A model's own rows have a mean.
        scores = ours.scores(rows)
        steps = {
            "scores": (scores, theirs.scores(own_rows)),
            "latents": (ours.activate(scores), theirs.activate(scores)),
            "outputs": (our_output, their_output * scale[1]),
        }
        for step, (expected, found) in steps.items():
            if not (found - expected).norm() <= _TOLERANCE * expected.norm():
                raise ActivationError(f"The written files give other {step} than the weights, so none was kept.")
