"""Writes a crosscoder's report as one HTML page, which needs no other file and runs no script."""

import base64
from html import escape
from pathlib import Path

import torch
from torch import Tensor

from activation_client import BufferClient, Evaluation
from crosscoder import Crosscoder
from validation import Validation

SHOWN_ROLES = ("text", "template", "user", "assistant")
BEFORE, AFTER = 24, 8  # Tokens around the highest.
CHOICE = "The two that lean most to each site and the two most even, with their highest validation activations."
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; color: #1c1c1c; }
table { border-collapse: collapse; } td, th { padding: .2em 1.2em .2em 0; text-align: left; }
img { max-width: 100%; } h3 { margin-bottom: 0; }
.context { font: 13px/1.7 monospace; white-space: pre-wrap; overflow-wrap: anywhere; border-top: 1px solid #ddd; }
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [[f"<th>{escape(cell)}</th>" for cell in header], *([f"<td>{escape(c)}</td>" for c in row] for row in rows)]
    return "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"


def losses(spliced: Evaluation) -> str:
    rows = []
    for tokens, part in {"all": spliced, **spliced.by_role}.items():
        measures = torch.stack([part.loss, part.spliced_loss, part.ablated_loss, part.recovered, part.kl], 1)
        for site, values in zip(part.sites, measures.tolist(), strict=True):
            rows.append([tokens, site.model, *(f"{value:.3f}" for value in values)])
    return table(["tokens", "model", "loss", "spliced", "ablated", "recovered", "KL"], rows)


def context(tokens: list[str], values: list[float], position: int, highest: float) -> str:
    spans = []
    for index in range(max(0, position - BEFORE), min(len(tokens), position + AFTER + 1)):
        shown = "".join(character if character.isprintable() else repr(character)[1:-1] for character in tokens[index])
        shade = f"background: rgb(255 150 0 / {min(1.0, values[index] / highest):.2f})"
        spans.append(f'<span style="{shade}" title="{values[index]:.2f}">{escape(shown)}</span>')
    return f'<div class="context">{"".join(spans)}</div>'


@torch.no_grad()
def latent_sections(model: Crosscoder, latents: dict[int, str], found: Validation, server: BufferClient) -> list[str]:
    """`latents` has each one's relative norms, in words."""
    ids = found.top_places[:, list(latents), 0].unique().tolist()
    tokens = {id: server.sequence(id).tokens for id in ids}
    values: dict[int, Tensor] = {}  # [positions, latents] for each sequence.
    for block in server.sequences(ids=ids):
        fired = model.encode(block.site_acts) * block.served[..., None]
        values |= dict(zip(block.sequence.tolist(), fired.cpu(), strict=True))
    sections = []
    for latent, relative in latents.items():
        rates = found.firing_rates(latent, server.info.roles)
        often = ", ".join(f"{rates[role]:.1%} of {role} tokens" for role in SHOWN_ROLES if role in rates)
        sections.append(
            f"<h3>Latent {latent}</h3><p>Relative norms {relative}. {often and f'It fires on {often}.'}</p>"
        )
        for id, position in found.top_places[:, latent].tolist():
            highest = float(found.top_values[0, latent])
            sections.append(context(tokens[id], values[id][:, latent].tolist(), position, highest))
    return sections


def write_page(path: Path, summary: str, histogram: Path, spliced: Evaluation | None, latents: list[str]) -> None:
    image = base64.b64encode(histogram.read_bytes()).decode()
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Crosscoder</title><style>{STYLE}</style>',
        f"<h1>Crosscoder</h1><p>{escape(summary)}</p>",
        f"<h2>Spliced into the models</h2>{losses(spliced)}" if spliced else "",
        f'<h2>Decoder norms</h2><img alt="A histogram of relative norms" src="data:image/png;base64,{image}">',
        f"<h2>Latents</h2><p>{CHOICE}</p>" if latents else "",
    ]
    path.write_text("\n".join([*parts, *latents, "</html>"]), encoding="utf-8")
