"""Has transformers and PEFT read weight files into memory, a tensor at a time, where they would map them.

A mapped weight changes with its file, and kills the process if the file shrinks, even while it is only being copied.
transformers' own `disable_mmap` holds every file whole, twice over, and still maps `.bin` files. So for the length of a
load, the libraries' readers are replaced.
"""

import functools
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from activation_server.errors import InputError
from activation_server.models.checkpoints import Checkpoint
from activation_server.storage.local_file import LocalFile
from activation_server.storage.torch_file import TorchFile

_KIND = "model file"
_replacing = threading.RLock()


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
        # transformers prefers such a file to the `.bin` that was digested.
        if new := {path for folder in self._folders for path in folder.glob("*.safetensors")} - self._paths:
            raise InputError(f"{_KIND} {str(min(new))!r} appeared while the server was starting. Start again.")


@contextmanager
def unmapped_models() -> Iterator[None]:
    from transformers import modeling_utils

    files: list[LocalFile] = []  # The hub's cached files are known only once they are opened.

    def safe_open(original: Any, path: str, **options: Any) -> Any:
        files.append(LocalFile(Path(path), _KIND))
        return original(path, **options | {"backend": "pread"})

    def load_state_dict(original: Any, path: str, **options: Any) -> Any:
        files.append(LocalFile(Path(path), _KIND))
        return _stored_weights(files[-1]) if zipfile.is_zipfile(path) else original(path, **options)

    try:
        with replaced(modeling_utils, safe_open), replaced(modeling_utils, load_state_dict):
            yield
    finally:
        for file in files:
            file.check()


@contextmanager
def unmapped_adapters() -> Iterator[None]:
    from peft.utils import save_and_load

    def safe_load_file(original: Any, path: str, **options: Any) -> Any:
        file = LocalFile(Path(path), _KIND)
        try:
            return original(path, **options | {"backend": "pread"})
        finally:
            file.check()

    with replaced(save_and_load, safe_load_file):
        yield


@contextmanager
def replaced(module: Any, wrapper: Any) -> Iterator[None]:
    """Puts `wrapper` around the module's function of the same name."""
    with _replacing:
        original = getattr(module, wrapper.__name__)
        setattr(module, wrapper.__name__, functools.partial(wrapper, original))
        try:
            yield
        finally:
            setattr(module, wrapper.__name__, original)


@dataclass(frozen=True)
class _StoredWeight:
    """Like a slice of a safetensors file, it is read when it is indexed. Blocks past the cut never are."""

    file: LocalFile
    offset: int
    meta: torch.Tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        shape, strides = self.meta.shape, self.meta.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        elements = torch.empty(span if self.meta.numel() else 0, dtype=self.meta.dtype, device="cpu")
        with self.file.open() as stream:
            stream.seek(self.offset)
            stream.readinto(elements.view(torch.uint8).numpy().data)
        return elements.as_strided(shape, strides)[index]


def _stored_weights(file: LocalFile) -> dict[str, Any]:
    saved = TorchFile(file)
    weights = {}
    for name, tensor in saved.content.items():
        offset = saved.offset(tensor) if isinstance(tensor, torch.Tensor) else None
        if offset is None:
            return torch.load(file.path, map_location="cpu", weights_only=True, mmap=False)
        weights[name] = _StoredWeight(file, offset, tensor)
    return weights
