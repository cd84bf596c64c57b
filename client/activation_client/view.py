"""How one client wants its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from activation_client.core.host_memory import HostMemory
from activation_client.core.layout import RowLayout
from activation_client.stream.to_device import resolve_device, to_device


@dataclass
class View:
    """The sites, scale, dtype and device in which a client returns activations, from the stream and from queries."""

    sites: list[int | str]
    """Empty for all. Names become numbers once the server has been asked."""
    is_one_site: bool
    normalize: bool
    dtype: torch.dtype
    device: torch.device | str | int | None
    memory: HostMemory = field(default_factory=HostMemory)

    @property
    def site_numbers(self) -> list[int]:
        return [int(site) for site in self.sites]

    def convert(self, values: torch.Tensor, layout: RowLayout, factors: Sequence[float]) -> torch.Tensor:
        """Takes flat values at the stream's scale, and gives them in this view's scale, dtype and device."""
        values = values.to(resolve_device(self.device))
        if not self.normalize:
            values = self.memory.convert(values, torch.float32).div_(to_device(layout.spread(factors), values.device))
        return self.memory.convert(values, self.dtype)

    def arrange(self, values: torch.Tensor, layout: RowLayout) -> Any:
        return values if self.is_one_site else layout.arrange(values)
