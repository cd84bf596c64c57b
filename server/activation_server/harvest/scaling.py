"""Turns raw activations into what is served: scaled, in bfloat16, and marked if unfit."""

import math

import torch

from activation_client.core.layout import ELEMENT, RowLayout

# A row's mark: `FIT`, or one of the others plus the first site at which the row is so.
FIT, OUTLIER, NON_FINITE = 0, 1, 1 << 20

_ROUNDS_TO_INFINITY = 2.0**128 - 2.0**119  # Halfway from the largest bfloat16 to the next power of two.
_HARMLESS_NORM = 2.0**60  # Even its square is finite.
_CPU_ELEMENTS_AT_ONCE = 1 << 20


def site_norms(layout: RowLayout, raw: torch.Tensor) -> torch.Tensor:
    """[rows, sites], for [rows, width]."""
    if layout.d_model:
        return torch.linalg.vector_norm(layout.stack(raw), dim=-1)
    return torch.stack([torch.linalg.vector_norm(site, dim=-1) for site in layout.split(raw)], dim=1)


class Scaler:
    """The factors and the norm limits of a stream, ready to be applied on a device."""

    def __init__(
        self, layout: RowLayout, factors: list[float], limits: list[float] | None, device: torch.device
    ) -> None:
        self._layout = layout
        self._factors = torch.tensor(factors, dtype=torch.float32, device=device)[:, None]
        self._column_factors = layout.spread(factors).to(device)
        self._norm_limits = torch.tensor(limits, dtype=torch.float32, device=device)[:, None] if limits else None
        self._harmless = _HARMLESS_NORM / math.sqrt(layout.width) / max(1.0, *factors)
        # Marks from the mildest to the worst. A row gets the worst of its sites' marks.
        ranked = [FIT, *(kind + site for kind in (OUTLIER, NON_FINITE) for site in reversed(range(len(factors))))]
        self._ranked = torch.tensor(ranked, dtype=torch.int32, device=device)
        ranks = torch.arange(2 * len(factors), 0, -1, dtype=torch.int32, device=device)
        self._non_finite_ranks, self._outlier_ranks = ranks.view(2, -1, 1)

    def marks(self, raw: torch.Tensor) -> torch.Tensor:
        """int32 [rows], for float32 [rows, width]. It takes few operations, as each is a launch on a GPU."""
        if raw.is_cpu and self._norm_limits is None and self._is_far_from_overflow(raw):  # A GPU would be waited for.
            return torch.full((len(raw),), FIT, dtype=torch.int32)
        norms = site_norms(self._layout, raw).T.contiguous()
        # A norm is finite only if all its terms are, and no term is larger, so this also catches overflow by scaling.
        is_finite = norms * self._factors < _ROUNDS_TO_INFINITY
        if_finite = FIT if self._norm_limits is None else (norms > self._norm_limits) * self._outlier_ranks
        ranks = torch.where(is_finite, if_finite, self._non_finite_ranks)
        return self._ranked.index_select(0, ranks.amax(dim=0))

    def scale(self, raw: torch.Tensor) -> torch.Tensor:
        """On a CPU the product is made in float32 first, so a large batch goes in parts."""
        scaled = torch.empty_like(raw, dtype=ELEMENT)
        if not raw.is_cpu:
            return torch.mul(raw, self._column_factors, out=scaled)
        rows = max(1, _CPU_ELEMENTS_AT_ONCE // self._layout.width)
        for part, target in zip(raw.split(rows), scaled.split(rows), strict=True):
            torch.mul(part, self._column_factors, out=target)
        return scaled

    def _is_far_from_overflow(self, raw: torch.Tensor) -> bool:
        """False if any value is NaN."""
        return not len(raw) or all(abs(float(end)) < self._harmless for end in raw.aminmax())
