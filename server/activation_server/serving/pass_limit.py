"""How many passes there may be. With `max_passes = "auto"` that follows the host's free memory."""

import logging
from dataclasses import dataclass

from activation_server import host_memory
from activation_server.config import Config
from activation_server.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassLimit:
    planned: int
    """These are in the memory plan, and can always be had."""
    most: int
    pass_bytes: int = 1
    """The host memory that each further one takes."""

    def now(self, open_passes: int) -> int:
        """Other programs may have taken the memory that was free at the start."""
        if self.most == self.planned:
            return self.most
        return min(self.most, max(self.planned, open_passes + host_memory.free_bytes() // (2 * self.pass_bytes)))


def pass_limit(config: Config, pass_bytes: int, ceiling: int, servers_on_host: int = 1) -> PassLimit:
    """Further passes may take half of the host memory that the planned ones leave."""
    planned = config.planned_passes
    if config.max_passes != "auto":
        return PassLimit(planned, planned)
    further = max(0, host_memory.free_bytes() // servers_on_host // pass_bytes - planned) // 2
    most = min(ceiling, planned + further)
    size = format_bytes(pass_bytes)
    log.info(
        "Up to %d passes. Each after the first %d takes %s of host memory while it is needed.", most, planned, size
    )
    return PassLimit(planned, most, pass_bytes)
