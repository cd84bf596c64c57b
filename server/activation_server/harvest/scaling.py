"""Turns raw activations into what is served: scaled, in bfloat16, and marked if unfit."""

import torch

from activation_client.layout import ELEMENT, RowLayout

# A row's mark. `NON_FINITE + site` names the first site at which it is not finite.
FIT, OUTLIER, NON_FINITE = 0, 1, 2


def site_norms(layout: RowLayout, raw: torch.Tensor) -> torch.Tensor:
    """[rows, sites], for [rows, width]."""
    return torch.stack([torch.linalg.vector_norm(site, dim=-1) for site in layout.split(raw)], dim=1)


class Scaler:
    def __init__(
        self, layout: RowLayout, factors: list[float], limits: list[float] | None, device: torch.device
    ) -> None:
        self._layout = layout
        self._factors = torch.tensor(factors, dtype=torch.float32, device=device)
        self._column_factors = layout.spread(factors).to(device)
        self._norm_limits = torch.tensor(limits or [torch.inf], dtype=torch.float32, device=device)

    def marks(self, raw: torch.Tensor) -> torch.Tensor:
        """int32 [rows], for float32 [rows, width]."""
        norms = site_norms(self._layout, raw)
        # A norm is finite only if all its terms are, and no term is larger, so this also catches overflow by scaling.
        non_finite, site = (~(norms * self._factors).to(ELEMENT).isfinite()).max(dim=1)
        outlier = (norms > self._norm_limits).any(dim=1)
        return torch.where(non_finite, NON_FINITE + site, outlier * OUTLIER).int()

    def scale(self, raw: torch.Tensor) -> torch.Tensor:
        return torch.mul(raw, self._column_factors, out=torch.empty_like(raw, dtype=ELEMENT))
