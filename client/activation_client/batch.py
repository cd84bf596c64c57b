"""What `next_batch` returns."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from activation_client.core.layout import SiteActs, equal_widths_only


class _WithState:
    """The state is in a slot and is no field, so code that goes through a batch's fields meets only tensors."""

    __slots__ = ("_state",)

    @property
    def state(self) -> dict[str, Any] | None:
        """The client's place just after this batch, for `load_state_dict`. A `Recording`'s batches have none."""
        return getattr(self, "_state", None)

    def _with_state(self, state: dict[str, Any] | None) -> Self:
        object.__setattr__(self, "_state", state)
        return self

    def __setstate__(self, pickled: Any) -> None:
        fields, slots = pickled if isinstance(pickled, tuple) else (pickled, {})
        vars(self._with_state(slots.get("_state"))).update(fields)


@equal_widths_only("acts")
@dataclass(frozen=True, repr=False)
class Batch(SiteActs, _WithState):
    """Rows and where they came from, all on the client's device."""

    acts: torch.Tensor
    """[batch, sites, d_model]. For sites of unequal width there is only `site_acts`."""
    token_ids: torch.Tensor
    """int64 [batch], as are all that follow."""
    sequence: torch.Tensor
    """For `BufferClient.sequence`. A sequence has the same id in every epoch."""
    position: torch.Tensor
    """The token's index in its sequence."""
    source_index: torch.Tensor = None  # type: ignore[assignment]
    """Which `[[data]]` table it came from, or -1 if that is unknown."""
    role: torch.Tensor = None  # type: ignore[assignment]
    """An index into `Info.roles`."""
