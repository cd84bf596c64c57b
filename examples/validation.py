"""Measures a crosscoder on the validation split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from activation_client import Batch, BufferClient
from crosscoder import Crosscoder

TOP_ROWS = 4


@dataclass(frozen=True)
class Validation:
    explained_variance: list[float]
    """For each site."""
    l0: float
    """Active latents in an average row."""
    rows_by_role: Tensor
    fired_by_role: Tensor
    """[roles, latents]: the number of rows in which each was active."""
    top_values: Tensor
    """[TOP_ROWS, latents]: the highest activations, in falling order."""
    top_places: Tensor
    """[TOP_ROWS, latents, 2]: their sequence and position."""

    @property
    def fired(self) -> Tensor:
        return self.fired_by_role.sum(0)

    def firing_rates(self, latent: int, roles: tuple[str, ...]) -> dict[str, float]:
        counts = zip(roles, self.fired_by_role[:, latent].tolist(), self.rows_by_role.tolist(), strict=True)
        return {role: fired / rows for role, fired, rows in counts if rows}

    def __str__(self) -> str:
        variance = " and ".join(f"{value:.3f}" for value in self.explained_variance)
        alive = f"{self.fired.count_nonzero()} of {len(self.fired)}"
        return f"explained variance {variance}, L0 {self.l0:.1f}, {alive} latents alive"


def validation_batches(address: str, batch_size: int, device: torch.device) -> Iterator[Batch]:
    with BufferClient(address, split="validation", batch_size=batch_size, device=device) as validation:
        for _ in range(len(validation)):
            yield validation.next_batch()


@torch.no_grad()
def measure(model: Crosscoder, batches: Iterable[Batch], n_roles: int) -> Validation:
    n_rows, n_latents = 0, len(model.b_enc)
    total, squares, errors = (torch.zeros_like(model.b_dec) for _ in range(3))
    fired = model.b_enc.new_zeros(n_roles, n_latents, dtype=torch.long)
    rows_by_role = fired.new_zeros(n_roles)
    top_values, top_places = model.b_enc.new_zeros(TOP_ROWS, n_latents), fired.new_zeros(TOP_ROWS, n_latents, 2)
    for batch in batches:
        acts = model.stack(batch.site_acts)
        latents = model.encode(acts)
        shifted = acts - model.b_dec  # A shift leaves the variance as it is, and keeps these sums precise.
        n_rows += len(latents)
        total += shifted.sum(0)
        squares += shifted.square().sum(0)
        errors += (model.decode(latents) - acts).square().sum(0)
        fired.index_add_(0, batch.role, (latents > 0).long())
        rows_by_role += batch.role.bincount(minlength=n_roles)

        places = torch.stack([batch.sequence, batch.position], -1)[:, None].expand(-1, n_latents, -1)
        top_values, rows = torch.cat([top_values, latents]).topk(TOP_ROWS, dim=0)
        top_places = torch.cat([top_places, places]).take_along_dim(rows[..., None], dim=0)
    explained = 1 - errors.sum(-1) / (squares - total.square() / n_rows).sum(-1)
    on_host = (each.cpu() for each in (rows_by_role, fired, top_values, top_places))
    return Validation(explained.tolist(), fired.sum().item() / n_rows, *on_host)
