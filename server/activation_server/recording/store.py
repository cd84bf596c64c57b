"""A recording's folder as the server reads it: an outage of its object store is waited out."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from activation_client.recording_folder import Folder
from activation_client.recording_format import Manifest, Shard
from activation_server import outages

T = TypeVar("T")


class Store(Folder):
    def sizes(self) -> dict[str, int]:
        return self.retry(super().sizes)

    def manifest(self) -> Manifest:
        return self.retry(super().manifest)

    def load(self, shard: Shard, manifest: Manifest, mapped: bool = False) -> dict[str, np.ndarray]:
        return self.retry(partial(super().load, shard, manifest, mapped))

    def retry(self, attempt: Callable[[], T]) -> T:
        """`attempt` must be safe to repeat after it has half or wholly succeeded."""
        return attempt() if self.is_local else outages.retry(f"the store of {self.url!r}", attempt)
