"""Shows how two sites differ: a histogram of relative decoder norms, and what a few latents respond to."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from activation_client import BufferClient, RequestError, ServerError, Site
from crosscoder import Crosscoder
from validation import TOP_ROWS, Validation


def relative_norms(model: Crosscoder) -> Tensor:
    """[latents]: 0 for one that writes only to the first site, and 1 for only the second."""
    norms = model.decoder_norms().detach().cpu()
    return norms[:, 1] / norms.sum(1)


def plot_histogram(relative: Tensor, sites: Sequence[Site], path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.hist(relative.tolist(), bins=torch.linspace(0, 1, 101).tolist())
    axes.set(xlim=(0, 1), ylim=(0.7, max(len(relative), 10)), yscale="log", ylabel="latents")
    axes.set_title(f"Relative decoder norms of {len(relative):,} live latents")
    ends = [f"{end}: only in {site.model} at {site.hook}" for end, site in enumerate(sites)]
    axes.set_xlabel("\n".join(ends), parse_math=False)  # A folder's name may have dollar signs.
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def pick_latents(relative: Tensor, found: Validation) -> dict[int, float]:
    """The two that lean most to each site and the two that are most evenly shared, with their relative norms."""
    candidates = (found.fired >= TOP_ROWS).nonzero()[:, 0].tolist()
    return {
        latent: float(relative[latent])
        for target in (0, 0.5, 1)
        for latent in sorted(candidates, key=(relative - target).abs().tolist().__getitem__)[:2]
    }


def print_contexts(latents: dict[int, float], found: Validation, texts: BufferClient) -> None:
    try:
        for latent, relative in latents.items():
            lines = [f"\nlatent {latent}: relative norm {relative:.2f}, in {found.fired[latent]} rows"]
            values, places = found.top_values[:, latent].tolist(), found.top_places[:, latent].tolist()
            for value, (sequence, position) in zip(values, places, strict=True):
                lines.append(f"{value:8.2f}  {context(texts.sequence(sequence).tokens, position)}")
            print(*lines, sep="\n")
    except (RequestError, ServerError) as error:
        print(f"No contexts. {error} Run this again with --text-from HOST:PORT; it will not train again.")


def context(tokens: Sequence[str], position: int) -> str:
    before, after = "".join(tokens[max(0, position - 10) : position]), "".join(tokens[position + 1 : position + 4])
    # Quoted, so that newlines and terminal escapes in the corpus are shown and not obeyed.
    return repr(f"{before}[[{tokens[position]}]]{after}")
