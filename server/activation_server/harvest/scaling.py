"""Turns raw activations into what is served: scaled, in bfloat16, and marked if unfit."""

import math

import torch

from activation_client.core.layout import ELEMENT, RowLayout

# A row's mark. `NON_FINITE + site` names the first site at which it is not finite.
FIT, OUTLIER, NON_FINITE = 0, 1, 2

_ROUNDS_TO_INFINITY = 2.0**128 - 2.0**119  # Halfway from the largest bfloat16 to the next power of two.
_HARMLESS_NORM = 2.0**60  # Even its square is finite.


def site_norms(layout: RowLayout, raw: torch.Tensor) -> torch.Tensor:
    """[rows, sites], for [rows, width]."""
    if layout.d_model:
        return torch.linalg.vector_norm(layout.stack(raw), dim=-1)
    return torch.stack([torch.linalg.vector_norm(site, dim=-1) for site in layout.split(raw)], dim=1)


class Scaler:
    def __init__(
        self, layout: RowLayout, factors: list[float], limits: list[float] | None, device: torch.device
    ) -> None:
        self._layout = layout
        self._factors = torch.tensor(factors, dtype=torch.float32, device=device)[:, None]
        self._column_factors = layout.spread(factors).to(device)
        self._norm_limits = torch.tensor(limits, dtype=torch.float32, device=device)[:, None] if limits else None
        self._harmless = _HARMLESS_NORM / math.sqrt(layout.width) / max(1.0, *factors)
        # Marks from the mildest to the worst. A row gets the worst of its sites' marks.
        ranked = [FIT, OUTLIER, *reversed(range(NON_FINITE, NON_FINITE + len(factors)))]
        self._ranked = torch.tensor(ranked, dtype=torch.int32, device=device)
        self._non_finite_ranks = self._ranked[NON_FINITE:, None]  # That part of the list is its own inverse.

    def marks(self, raw: torch.Tensor) -> torch.Tensor:
        """int32 [rows], for float32 [rows, width]. It takes few operations, as each is a launch on a GPU."""
        if raw.is_cpu and self._norm_limits is None and self._is_far_from_overflow(raw):  # A GPU would be waited for.
            return torch.full((len(raw),), FIT, dtype=torch.int32)
        norms = site_norms(self._layout, raw).T.contiguous()
        # A norm is finite only if all its terms are, and no term is larger, so this also catches overflow by scaling.
        is_finite = norms * self._factors < _ROUNDS_TO_INFINITY
        if_finite = FIT if self._norm_limits is None else norms > self._norm_limits
        ranks = torch.where(is_finite, if_finite, self._non_finite_ranks)
        return self._ranked.index_select(0, ranks.amax(dim=0))

    def scale(self, raw: torch.Tensor) -> torch.Tensor:
        return torch.mul(raw, self._column_factors, out=torch.empty_like(raw, dtype=ELEMENT))

    def _is_far_from_overflow(self, raw: torch.Tensor) -> bool:
        """False if any value is NaN."""
        return not len(raw) or all(abs(float(end)) < self._harmless for end in raw.aminmax())
