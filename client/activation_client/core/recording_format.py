"""What the bytes of a recording mean. docs/recording-format.md is the specification."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from activation_client.core.layout import BITS, LABELS, UNKNOWN_LABELS, RowLayout
from activation_client.errors import ActivationError

KIND = "activation-server recording"
FORMAT = 2
MANIFEST = "manifest.json"
SPLITS = ("train", "validation")

VALUES = "activations"
SEQUENCES = "sequences"
"""A tensor of UTF-8: a JSON list of the sequences that no earlier file of the split has."""

_LINE_BYTES = 4096
_BYTES_AT_ONCE = 128 * _LINE_BYTES  # So that the sums find them in the CPU's cache.


class RecordingError(ActivationError):
    """A recording is missing, unreadable, unfinished or damaged."""


@dataclass(frozen=True)
class FileEntry:
    """The manifest's entry for one file, which holds consecutive rows of one epoch."""

    name: str
    rows: int
    bytes: int
    checksum: str
    end: tuple[int, int, int]
    """The epoch, page and offset after its last row."""
    sequence_end: int | None = None
    """Past the highest sequence id in it or an earlier file. None in format 1."""


@dataclass(frozen=True)
class Manifest:
    """The content of a recording's manifest.json: what the rows are, and which files hold them."""

    format: int
    complete: bool
    sites: list[dict[str, Any]]
    d_model: int | None
    batch_size: int
    factors: list[float]
    max_file_bytes: int
    """Stored as `max_shard_bytes`."""
    fingerprint: dict[str, Any]
    config: dict[str, Any]
    """A note of how it was made. Never validated, because the config's keys change between releases."""
    mean: list[list[float]]
    std: list[list[float]]
    validation: list[FileEntry]
    train: list[FileEntry]
    has_checksum: bool = field(default=True, compare=False)
    """Releases before 0.3.0 wrote none."""

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.train)

    @property
    def layout(self) -> RowLayout:
        return RowLayout(tuple(self.d_model or site["width"] for site in self.sites))

    def tensors(self, rows: int) -> dict[str, tuple[str, np.dtype, list[int]]]:
        """A file's, but for `SEQUENCES`: each one's type in safetensors and in NumPy, and its shape. Widest first."""
        names = [name for name in LABELS.names or () if self.format > 1 or name not in UNKNOWN_LABELS]
        found = {
            name: (f"{LABELS[name].kind.upper()}{8 * LABELS[name].itemsize}", LABELS[name], [rows]) for name in names
        }
        found[VALUES] = (
            "BF16",
            BITS,
            [rows, len(self.sites), self.d_model] if self.d_model else [rows, self.layout.width],
        )
        return dict(sorted(found.items(), key=lambda item: -item[1][1].itemsize))


def file_name(split: str, number: int) -> str:
    return f"{split}-{number:06}.safetensors"


def checksum(data: np.ndarray, fill: Callable[[np.ndarray], None] = lambda part: None) -> str:
    """Of a uint8 array: a hash of its sums by line and by column. `fill` may read each part just before it is summed.

    Hashing every byte, even with zlib's CRC, would cost a large share of replay's rate.
    """
    digest, columns = hashlib.sha256(), np.zeros(_LINE_BYTES // 8, "<u8")
    for start in range(0, len(data), _BYTES_AT_ONCE):
        fill(part := data[start : start + _BYTES_AT_ONCE])
        if missing := -len(part) % _LINE_BYTES:
            part = np.pad(part, (0, missing))
        words = part.view("<u8").reshape(-1, len(columns))
        digest.update(np.einsum("ij->i", words).tobytes())  # Faster than `sum`.
        columns += words.sum(axis=0)
    digest.update(columns.tobytes())
    return digest.hexdigest()[:16]


def manifest_checksum(saved: dict[str, Any]) -> str:
    """Of a manifest's values and not its bytes, so that other line ends or indentation do not matter."""
    values = {key: value for key, value in saved.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def parse_manifest(data: bytes, where: str) -> Manifest:
    try:
        saved = json.loads(data)
    except (RecursionError, ValueError) as error:
        raise RecordingError(f"{where} is damaged, or is not a recording's manifest: {error}.") from error
    if not isinstance(saved, dict) or saved.get("kind") != KIND:
        raise RecordingError(f"{where} is not a recording's manifest.")
    if (version := saved.get("format")) not in (1, FORMAT):
        raise RecordingError(f"{where} has format {version!r}, and this version reads 1 to {FORMAT}. Upgrade.")
    try:
        manifest = Manifest(
            format=version,
            complete=_typed(saved, "complete", bool),
            sites=[_site(site, version) for site in saved["sites"]],
            d_model=_count(saved, "d_model") if version == 1 or saved["d_model"] is not None else None,
            batch_size=_count(saved, "batch_size"),
            factors=[float(factor) for factor in saved["factors"]],
            max_file_bytes=_count(saved, "max_shard_bytes"),
            fingerprint=_typed(saved, "fingerprint", dict),
            config=_typed(saved, "config", dict),
            mean=saved["mean"],
            std=saved["std"],
            validation=_files(saved, "validation"),
            train=_files(saved, "train"),
            has_checksum="checksum" in saved,
        )
        _check_agreement(manifest, saved["rows"])
        if manifest.has_checksum and saved["checksum"] != manifest_checksum(saved):
            raise ValueError("its checksum does not match, so one of its values has changed. Restore it from a copy")
    except KeyError as error:
        raise RecordingError(f"{where} is damaged: {error} is missing.") from error
    except (TypeError, ValueError) as error:
        raise RecordingError(f"{where} is damaged: {error}.") from error
    return manifest


class Content(NamedTuple):
    """What one file holds."""

    labels: np.ndarray
    values: np.ndarray
    sequences: np.ndarray


def parse_file(data: np.ndarray, file: FileEntry, manifest: Manifest) -> Content:
    """All but the labels are views of `data`. Raises `ValueError` unless they are what the manifest says."""
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header, tensors = json.loads(data[8:body].tobytes()), dict[str, Any](UNKNOWN_LABELS)

    def bytes_of(name: str) -> np.ndarray:
        start, stop = header[name]["data_offsets"]
        return data[body + start : body + stop]

    for name, (dtype, element, shape) in manifest.tensors(file.rows).items():
        entry = header.get(name, {})
        if (found := (entry.get("dtype"), entry.get("shape"))) != (dtype, shape):
            raise ValueError(f"its {name} is {found[0]} {found[1]}, and the manifest says {dtype} {shape}")
        tensors[name] = bytes_of(name).view(element).reshape(shape)
    if (int(tensors["page"][-1]), int(tensors["offset"][-1]) + 1) != file.end[1:]:
        raise ValueError("it does not end where the manifest says")
    labels = np.empty(file.rows, LABELS)
    for name in tensors.keys() - {VALUES}:
        labels[name] = tensors[name]
    return Content(
        labels, tensors[VALUES].reshape(file.rows, -1), bytes_of(SEQUENCES) if manifest.format > 1 else data[:0]
    )


def _typed(table: dict[str, Any], key: str, kind: type) -> Any:
    if type(table[key]) is not kind:
        raise ValueError(f"{key} is {table[key]!r:.40}")
    return table[key]


def _count(table: dict[str, Any], key: str) -> int:
    if _typed(table, key, int) < 1:
        raise ValueError(f"{key} is {table[key]}")
    return table[key]


def _site(site: dict[str, Any], version: int) -> dict[str, Any]:
    width = {"width": _count(site, "width")} if version > 1 else {}
    return {"model": _typed(site, "model", str), "hook": _typed(site, "hook", str), "layer": site["layer"], **width}


def _files(saved: dict[str, Any], split: str) -> list[FileEntry]:
    files: list[FileEntry] = []
    for number, entry in enumerate(_typed(saved, split, list)):
        name = file_name(split, number)
        epoch, page, offset = map(int, entry["end"])
        # Names are fixed, so that no entry can be lost or doubled unnoticed, or lead out of the folder.
        if entry["file"] != name or (files and (epoch, page, offset) <= files[-1].end):
            raise ValueError(f"{entry['file']!r:.80} is out of order, where {name} should be")
        sizes = _count(entry, "rows"), _count(entry, "bytes")
        sequence_end = _count(entry, "sequence_end") if saved["format"] > 1 else None
        files.append(FileEntry(name, *sizes, _typed(entry, "checksum", str), (epoch, page, offset), sequence_end))
    return files


def _check_agreement(manifest: Manifest, rows: object) -> None:
    widths = list(manifest.layout.widths)
    if len(manifest.factors) != len(widths) or not all(0 < factor < math.inf for factor in manifest.factors):
        raise ValueError(f"it has {len(widths)} sites, and the factors {manifest.factors}")
    if [site.get("width", manifest.d_model) for site in manifest.sites] != widths:
        raise ValueError(f"d_model is {manifest.d_model}, which is not every site's width")
    for values in (manifest.mean, manifest.std):
        if [np.array(site, np.float32).shape for site in values] != [(width,) for width in widths]:
            raise ValueError(f"mean and std do not have the sites' widths, {widths}")
    if rows != manifest.rows or (manifest.complete and not rows):
        raise ValueError(f"rows is {rows!r:.40}, and its files hold {manifest.rows}")
