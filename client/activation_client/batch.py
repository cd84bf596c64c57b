"""What `next_batch` returns."""

from dataclasses import dataclass, field
from typing import Any

import torch

from activation_client.core.layout import unequal_widths


@dataclass(frozen=True)
class Activations:
    """The activations of some tokens at a client's sites, which may differ in width."""

    _acts: torch.Tensor | list[torch.Tensor]
    """As `RowLayout.arrange` gives them, or with no axis of sites for a client of one site."""
    token_ids: Any

    @property
    def acts(self) -> torch.Tensor:
        """`[..., sites, d_model]`. For sites of unequal width there is only `site_acts`."""
        if isinstance(self._acts, list):
            raise unequal_widths([site.shape[-1] for site in self._acts])
        return self._acts

    @property
    def site_acts(self) -> list[torch.Tensor]:
        """A view for each site, whatever the widths: `acts` without its axis of sites."""
        if isinstance(acts := self._acts, list):
            return list(acts)
        has_site_axis = acts.ndim > getattr(self.token_ids, "ndim", 1) + 1
        return list(acts.unbind(-2)) if has_site_axis else [acts]


@dataclass(frozen=True)
class Batch(Activations):
    """Rows and where they came from, all on the client's device. `acts` is `[batch, sites, d_model]`."""

    token_ids: torch.Tensor
    """int64 [batch], as are the next four."""
    sequence: torch.Tensor
    """For `BufferClient.sequence`. A sequence has the same id in every epoch."""
    position: torch.Tensor
    """The token's index in its sequence."""
    source_index: torch.Tensor
    """Which `[[data]]` table it came from, or -1 if that is unknown."""
    role: torch.Tensor
    """An index into `Info.roles`."""
    state: dict[str, Any] | None = field(default=None, repr=False, kw_only=True)
    """The client's place just after this batch, for `load_state_dict`. A `Recording`'s batches have none."""
