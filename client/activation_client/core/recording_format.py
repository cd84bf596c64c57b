"""The recording format: what the bytes of a recording mean. Every later release reads formats 1 and 2.

A recording is a folder of `manifest.json` and the files that it lists. An interrupted run may leave others.

The manifest is one JSON object, in UTF-8. Readers ignore keys that they do not know, at any level.

    `kind`, `format`       "activation-server recording", and 2. Readers refuse a format that they do not know.
    `complete`             False until the recording is finished. The listed files are whole either way.
    `rows`                 The sum of the training files' rows.
    `sites`                Each one's `model`, `hook`, `width` and `layer`, which is null outside the blocks.
    `d_model`              The width of every site, or null if they differ.
    `roles`                The names that a file's `role` indexes.
    `factors`              For each site, what its activations have been multiplied by.
    `mean`, `std`          A list for each site: estimates for the stored values.
    `batch_size`           What a replay gives a trainer that does not ask for another.
    `max_shard_bytes`      The most bytes of `activations` in one file.
    `fingerprint`          The named values that decide the rows. It is compared whole, and its keys are not specified.
    `config`               The config of the run that began the recording, as a note for people.
    `checksum`             Of all the other keys. Releases before 0.3.0 left it out.
    `train`, `validation`  An entry for each file, in the stream's order. `validation` may be empty.

An entry has the file's `rows`, `bytes` and `checksum`, and:

    `file`                 The split, "-", the entry's index from 0 in at least six digits, and ".safetensors".
    `end`                  [epoch, page, offset + 1] of its last row. All rows of a file are of that one epoch.
    `sequence_end`         One more than the highest sequence id in this file or an earlier one of the split.

A file holds consecutive rows of the shuffled stream. Its tensors have an element for each row, except the last:

    `activations`   bfloat16  [rows, sites, d_model], scaled. With no `d_model`, [rows, the sites side by side].
    `token_id`      int32     The row's token.
    `sequence`      int64     Its sequence, which has one id in every epoch. Validation ids start at 2**48.
    `position`      int32     The token's index in that sequence.
    `page`          int64     With the file's epoch and `offset`, the row's place in the stream.
    `offset`        int32     (epoch, page, offset) rises strictly through a split, and may have gaps.
    `source_index`  int32     The index of its [[data]] table.
    `role`          uint8     An index into `roles`.
    `sequences`     uint8     JSON: the sequences from the previous file's `sequence_end` up to this one's, each with
                              its `id`, `token_ids`, `tokens`, `text` and `source`. Where the models' tokenizers
                              differ, `others` lists the proto's GetSequenceResponse.Other.

Format 1 has no `width`, `roles`, `sequence_end`, `source_index`, `role` or `sequences`. Its rows are served with the
role "unknown" and the source index -1, and it cannot be continued.

Any change to one, two or three words of a file changes its checksum. A larger one goes unseen only if it cancels in
every line and column that it touches. That guards against damage, and not against forgery. The tests run this code,
which reads a recording and defines both checksums:

```python
import hashlib
import json

import numpy as np
from safetensors.torch import load_file


def read_files(folder, split="train"):
    with open(f"{folder}/manifest.json", encoding="utf-8") as file:
        manifest = json.load(file)
    assert manifest["format"] in (1, 2) and manifest["complete"]
    for entry in manifest[split]:
        yield load_file(f"{folder}/{entry['file']}")


def checksum(data):
    words = np.frombuffer(data + bytes(-len(data) % 4096), "<u8").reshape(-1, 512)
    return hashlib.sha256(words.sum(axis=1).tobytes() + words.sum(axis=0).tobytes()).hexdigest()[:16]


def manifest_checksum(manifest):
    values = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]
```
"""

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
