"""Shows how the sites differ: a histogram of relative decoder norms, and what a few latents respond to."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from activation_client import BufferClient, RequestError, ServerError, Site
from crosscoder import Crosscoder
from validation import TOP_ROWS, Validation


def relative_norms(model: Crosscoder) -> Tensor:
    """[latents, sites]: each site's share of a latent's decoder norms. It is 1 if the latent writes only there."""
    # The stream's rows have norms of about sqrt(width), so a wider site's would otherwise count for more.
    norms = model.decoder_norms().detach().cpu() / torch.tensor(model.widths).sqrt()
    return norms / norms.sum(1, keepdim=True)


def plot_histogram(relative: Tensor, sites: Sequence[Site], path: Path) -> None:
    """One panel for each site. Of two sites, the second's says it all."""
    shown = [1] if len(sites) == 2 else range(len(sites))
    figure = Figure(figsize=(7, 1.5 + 2.5 * len(shown)), dpi=130, layout="constrained")
    figure.suptitle(f"Relative decoder norms of {len(relative):,} live latents")
    for axes, number in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
        axes.hist(relative[:, number].tolist(), bins=torch.linspace(0, 1, 101).tolist())
        axes.set(xlim=(0, 1), ylim=(0.7, max(len(relative), 10)), yscale="log", ylabel="latents")
        ends = dict(enumerate(sites)) if len(sites) == 2 else {1: sites[number]}
        label = "\n".join(f"{end}: only in {site.model} at {site.hook}" for end, site in ends.items())
        axes.set_xlabel(label, parse_math=False)  # A folder's name may have dollar signs.
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def pick_latents(relative: Tensor, found: Validation) -> dict[int, str]:
    """The two that lean most to each site and the two that are most evenly shared, with their relative norms."""
    candidates, alone = (found.fired >= TOP_ROWS).nonzero()[:, 0].tolist(), torch.eye(relative.shape[1])
    return {
        latent: " and ".join(f"{share:.2f}" for share in relative[latent])
        for target in (*alone, alone.mean(0))
        for latent in sorted(candidates, key=(relative - target).abs().sum(1).tolist().__getitem__)[:2]
    }


def print_contexts(latents: dict[int, str], found: Validation, texts: BufferClient) -> None:
    try:
        for latent, relative in latents.items():
            lines = [f"\nlatent {latent}: relative norms {relative}, in {found.fired[latent]} rows"]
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
