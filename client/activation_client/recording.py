"""Reads a recording in Python, with no server."""

import os
from collections.abc import Iterator
from typing import Any, Literal

import torch

from activation_client.client import Batch
from activation_client.errors import RequestError
from activation_client.info import Site
from activation_client.recording_folder import Folder
from activation_client.recording_format import SPLITS


class Recording:
    """One split of a finished recording. `len()` counts its rows.

    Args:
        path: A folder, or any fsspec URL.
        split: "train" or "validation".
    """

    def __init__(self, path: str | os.PathLike[str], split: Literal["train", "validation"] = "train") -> None:
        if split not in SPLITS:
            raise RequestError(f"split must be 'train' or 'validation', not {split!r}.")
        self._folder = Folder(path)
        self._manifest = manifest = self._folder.finished_manifest()
        self._shards = getattr(manifest, split)
        if not self._shards:
            raise RequestError(f"{self._folder.url!r} has no validation split: it was made without validation_rows.")
        self.sites = tuple(Site(site["model"], site["hook"]) for site in manifest.sites)
        self.d_model = manifest.d_model
        self.factors = tuple(manifest.factors)
        """What each site's activations have been multiplied by."""
        self.config: dict[str, Any] = manifest.config
        self.n_shards = len(self._shards)

    def __len__(self) -> int:
        return sum(shard.rows for shard in self._shards)

    def shard(self, index: int) -> Batch:
        """Fresh tensors on the CPU, with `acts` in bfloat16. Raises `RecordingError` if the shard is damaged."""
        tensors = self._folder.load(self._shards[index], self._manifest)
        labels = (torch.from_numpy(tensors[name].astype("int64")) for name in ("token_id", "sequence", "position"))
        return Batch(torch.from_numpy(tensors["activations"]).view(torch.bfloat16), *labels)

    def shards(self) -> Iterator[Batch]:
        """Every row in the stream's order, a shard at a time."""
        return map(self.shard, range(self.n_shards))
