"""Turns raw activations into what is served: scaled, in bfloat16, and marked if unfit."""

import torch

# A row's mark. `NON_FINITE + site` names the first site at which it is not finite.
FIT, OUTLIER, NON_FINITE = 0, 1, 2


class Scaler:
    def __init__(self, factors: list[float], norm_limits: list[float] | None, device: torch.device) -> None:
        self._factors = torch.tensor(factors, dtype=torch.float32, device=device)[:, None]
        self._norm_limits = torch.tensor(norm_limits or [torch.inf], dtype=torch.float32, device=device)

    def marks(self, raw: torch.Tensor) -> torch.Tensor:
        """int32 [rows], for float32 [rows, sites, d_model]."""
        norms = torch.linalg.vector_norm(raw, dim=-1)
        # A norm is finite only if all its terms are, and no term is larger, so this also catches overflow by scaling.
        non_finite, site = (~(norms * self._factors[:, 0]).bfloat16().isfinite()).max(dim=1)
        outlier = (norms > self._norm_limits).any(dim=1)
        return torch.where(non_finite, NON_FINITE + site, outlier * OUTLIER).int()

    def scale(self, raw: torch.Tensor) -> torch.Tensor:
        return torch.mul(raw, self._factors, out=torch.empty_like(raw, dtype=torch.bfloat16))
