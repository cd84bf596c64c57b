"""Reads a recording in Python, with no server."""

import os
from collections.abc import Iterator
from typing import Any, Literal

from activation_client.batch import Batch
from activation_client.core.layout import ROLES, batch_labels, from_bits, unequal_widths
from activation_client.core.recording_folder import Folder
from activation_client.core.recording_format import SPLITS
from activation_client.errors import RequestError
from activation_client.info import Site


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
        self._files = getattr(manifest, split)
        if not self._files:
            raise RequestError(f"{self._folder.url!r} has no validation split: it was made without validation_rows.")
        self.sites = tuple(Site(site["model"], site["hook"]) for site in manifest.sites)
        self.widths, self.roles = manifest.layout.widths, ROLES
        self.factors = tuple(manifest.factors)
        """What each site's activations have been multiplied by."""
        self.config: dict[str, Any] = manifest.config
        self.n_files = len(self._files)

    @property
    def d_model(self) -> int:
        if self._manifest.d_model is None:
            raise unequal_widths(self.widths)
        return self._manifest.d_model

    def __len__(self) -> int:
        return sum(file.rows for file in self._files)

    def file(self, index: int) -> Batch:
        """Fresh tensors on the CPU, with `acts` in bfloat16. Raises `RecordingError` if the file is damaged."""
        labels, values, _ = self._folder.load(self._files[index], self._manifest)
        return Batch(self._manifest.layout.arrange(from_bits(values)), *batch_labels(labels))

    def files(self) -> Iterator[Batch]:
        """Every row in the stream's order, a file at a time."""
        return map(self.file, range(self.n_files))
