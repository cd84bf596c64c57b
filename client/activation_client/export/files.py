"""The files of an export: JSON, safetensors of float32, and a folder that appears whole or not at all."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from activation_client.errors import RequestError

REPORT = "export.json"
"""What was exported and how well. Its `files` mark a folder as one that a later export may replace."""


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """Leaves out those that are None."""
    present, header, size = {name: each for name, each in tensors.items() if each is not None}, {}, 0
    for name, tensor in present.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [size, size := size + tensor.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in present.values():
            file.write(np.ascontiguousarray(tensor.numpy(), "<f4").data)


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    data = np.fromfile(path, np.uint8)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    return {
        name: torch.from_numpy(data[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"]))
        for name, entry in json.loads(data[8:start].tobytes()).items()
    }


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def check_replaceable(folder: Path) -> None:
    """It may be missing or empty, or hold an earlier export and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise RequestError(f"{str(folder)!r} is a file. An export is a folder, so give it another path.")
    exported = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        exported = {REPORT, *read_json(folder / REPORT)["files"]}
    if others := [name for name in files_in(folder) if name not in exported]:
        raise RequestError(
            f"{str(folder)!r} holds {others[0]!r}, which no export wrote, and an export replaces its whole folder. "
            f"Give it one of its own, such as {str(folder / 'export')!r}."
        )


@contextlib.contextmanager
def draft_of(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` if the block ends well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as beside:
        draft, earlier = Path(beside, "draft"), Path(beside, "earlier")
        draft.mkdir()
        yield draft
        check_replaceable(folder)
        try:
            if folder.exists():
                folder.rename(earlier)
            draft.rename(folder)
        finally:
            if earlier.exists() and not folder.exists():
                earlier.rename(folder)
