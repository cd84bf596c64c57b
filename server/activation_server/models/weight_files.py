"""Opens a model's weight files so that each tensor is copied when it is needed, and notices files that change.

Left to itself, transformers keeps weights mapped. A mapped weight changes with its file, and the mapped pages count
towards the process's memory beside every copy that is made of them.
"""

import json
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from activation_server.errors import InputError
from activation_server.models.checkpoints import WEIGHT_FILES, Checkpoint
from activation_server.storage.local_file import LocalFile

_KIND = "model file"
_MOST_MAPPED_BYTES = 16 << 20


class LocalWeights:
    """The files of the local models and adapters. Make it before their identities are first asked for."""

    def __init__(self, checkpoints: list[Checkpoint]) -> None:
        self._checkpoints = checkpoints
        snapshots = [snapshot for each in checkpoints for snapshot in (each.base, each.adapter) if snapshot]
        paths = {path for each in snapshots if not isinstance(each.content, str) for path in each.content}
        self._folders = {path.parent for path in paths}
        self._paths = paths | {path for folder in self._folders for path in folder.glob("*.index.json")}
        try:
            self._files = [LocalFile(path, _KIND) for path in sorted(self._paths)]
        except OSError as error:
            raise InputError(f"{_KIND} {error.filename!r} cannot be read: {error.strerror}.") from error

    def check(self) -> None:
        """Call it after loading: the weights in memory are then the ones that the identities name."""
        try:
            for checkpoint in self._checkpoints:
                _ = checkpoint.identity  # Digested at its first use, which must not come after this check.
        finally:
            for file in self._files:
                file.check()
        # Such a file is preferred to the `.bin` that was digested.
        if new := {path for folder in self._folders for path in folder.glob("*.safetensors")} - self._paths:
            raise InputError(f"{_KIND} {str(min(new))!r} appeared while the server was starting. Start again.")


@contextmanager
def stored_weights(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """A `state_dict` for `from_pretrained`. Each value is read when it is indexed, so blocks past the cut never are."""
    weights: dict[str, Any] = {}
    with ExitStack() as stack:
        for path in _weight_paths(checkpoint):
            stack.callback(LocalFile(path, _KIND).check)
            if path.suffix == ".safetensors":
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
                weights |= {name: file.get_slice(name) for name in file.offset_keys()}
            elif zipfile.is_zipfile(path):
                weights |= _TorchFile(path).weights()
            else:  # The format before torch 1.6 can only be read whole.
                weights |= torch.load(path, map_location="cpu", weights_only=True)
        yield weights


def _weight_paths(checkpoint: Checkpoint) -> list[Path]:
    folder = checkpoint.base.weights_folder()
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise FileNotFoundError(f"it has no file named {' or '.join(WEIGHT_FILES)}, and no index of shards")


class _TorchFile:
    """A `torch.save` file. It is mapped anew every few megabytes, which releases the pages that have been copied."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._mapped: dict[str, torch.Tensor] = {}
        self._mapped_bytes = 0

    def weights(self) -> dict[str, "_TorchWeight"]:
        return {name: _TorchWeight(self, name, tensor.dtype) for name, tensor in self._map().items()}

    def read(self, name: str) -> torch.Tensor:
        with self._lock:
            self._mapped = self._mapped or self._map()
            tensor = self._mapped[name].clone()
            self._mapped_bytes += tensor.nbytes
            if self._mapped_bytes > _MOST_MAPPED_BYTES:
                self._mapped, self._mapped_bytes = {}, 0
            return tensor

    def _map(self) -> dict[str, torch.Tensor]:
        return torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)


@dataclass(frozen=True)
class _TorchWeight:
    file: _TorchFile
    name: str
    dtype: torch.dtype

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.file.read(self.name)[index]
