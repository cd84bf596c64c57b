"""Finds the arrays of token ids in NumPy, PyTorch, safetensors and headerless files. The arrays are memory maps."""

import logging
import re
import struct
import zipfile
from typing import Any, NamedTuple

import numpy as np

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources.documents import ATTENTION_COLUMN, find_column
from activation_server.sources.formats import is_compressed
from activation_server.storage.local_file import LocalFile

logger = logging.getLogger(__name__)

UNPACKED_BYTES = 1 << 30
"""The most that one source may unpack from compressed archives, which have to be held in memory."""

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<26xHH")  # A zip record's header ends with the lengths of its name and its padding.
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
"""llm.c's header is 256 int32s: one of these numbers, a version, the number of ids, and zeros."""
_LLMC_HEADER_BYTES = 1024
_MAY_MARK_PADDING = re.compile(r"(?!special_tokens_mask).*(mask|len|size|pad|offset)", re.IGNORECASE)
_PT_ADVICE = "Use torch.save on an integer tensor, a list of them or a plain dict, such as dict(encoding)."


class Ids(NamedTuple):
    """A matrix of rows, or a flat array."""

    array: np.ndarray
    mask: np.ndarray | None = None
    is_row: bool = False
    """A flat array is one document, and not a corpus laid end to end."""


def find_ids(file: LocalFile, source: Source) -> list[Ids]:
    """Whatever is read from the arrays must be copied within `file.unchanged`."""
    found = file.unchanged(lambda: _find(file, source))
    for array, mask, _ in found:
        if array.ndim not in (1, 2):
            raise InputError(f"{file.label} has shape {list(array.shape)}. Reshape it to [sequences, tokens].")
        if array.dtype.kind not in "iu":
            raise InputError(f"{file.label} holds {array.dtype}. Save token ids as integers.")
        if mask is not None and mask.shape != array.shape:
            raise InputError(
                f"{file.label} has ids of shape {list(array.shape)}, but an {ATTENTION_COLUMN} of shape "
                f"{list(mask.shape)}. Save one 0 or 1 for each id."
            )
    return found


def _find(file: LocalFile, source: Source) -> list[Ids]:
    suffix, head = file.path.suffix.lower(), file.read(0, 6)
    if is_compressed(file.path.name):
        raise InputError(f"{file.label} is compressed, so its rows cannot be read singly. Decompress it.")
    has_header = head.startswith((_NPY_MAGIC, _ZIP_MAGIC)) or suffix == ".safetensors"
    if has_header and source.dtype:
        raise InputError(f"{file.label} names its own type, so dtype would have no effect. Leave it out.")
    if head == _NPY_MAGIC or (suffix == ".npy" and not has_header and not source.dtype):
        return _unnamed(file, source, [Ids(_npy(file))])
    if source.dtype or (suffix == ".bin" and not has_header):
        return _unnamed(file, source, [Ids(_headerless(file, source.dtype))])
    if suffix == ".npz":
        return _npz(file, source)
    content = _safetensors(file) if suffix == ".safetensors" else _pt(file)
    is_list = isinstance(content, list | tuple)
    records: Any = content if is_list else [content]
    if not all(isinstance(record, dict) for record in records):
        return _unnamed(file, source, _tensor_ids(file, content, None, is_row=False))
    found = []
    for record in records:
        named = {str(name): value for name, value in record.items()}
        found += _tensor_ids(file, named[_choose(file, source, list(named))], named.get(ATTENTION_COLUMN), is_list)
    return found


def _unnamed(file: LocalFile, source: Source, found: list[Ids]) -> list[Ids]:
    if source.column:
        raise InputError(f"{file.label} has no named arrays, so column would have no effect. Leave it out.")
    return found


def _choose(file: LocalFile, source: Source, names: list[str]) -> str:
    others = [name for name in names if name != ATTENTION_COLUMN]
    if len(others) == 1 and source.column is None:
        return others[0]
    column = find_column(names, source.column, file.label)
    unread = list(filter(_MAY_MARK_PADDING.match, names))
    if unread and source.column is None and ATTENTION_COLUMN not in names:
        raise InputError(
            f"{file.label} has {unread[:10]} beside {column!r}. Only an array named {ATTENTION_COLUMN!r} marks "
            f'padding, and only rows divide documents. If {column!r} is right by itself, set column = "{column}".'
        )
    return column


def _npy(file: LocalFile) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file.path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file.label} cannot be read ({one_line(error)}). Save one whole integer array with numpy.save, or rows "
            "of unequal length as JSON Lines. If it is bare ids, as numpy.memmap writes them, set dtype."
        ) from error


def _npz(file: LocalFile, source: Source) -> list[Ids]:
    def load(name: str) -> np.ndarray:
        """`numpy.load` maps no member of an archive, and would hold the whole array in memory."""
        record = records[name]
        with archive.open(record) as member:
            if record.compress_type != zipfile.ZIP_STORED:
                if record.file_size > UNPACKED_BYTES:
                    raise too_much_unpacked(file)
                return np.lib.format.read_array(member)
            np.lib.format.read_magic(member)
            shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(member)
            lengths = _ZIP_HEADER.unpack(file.read(record.header_offset, _ZIP_HEADER.size))
            offset = record.header_offset + _ZIP_HEADER.size + sum(lengths) + member.tell()
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        return np.memmap(file.path, dtype, "r", offset, shape, "F" if is_transposed else "C")

    try:
        with zipfile.ZipFile(file.path) as archive:
            records = {record.filename.removesuffix(".npy"): record for record in archive.infolist()}
            mask = load(ATTENTION_COLUMN) if ATTENTION_COLUMN in records else None
            return [Ids(load(_choose(file, source, list(records))), mask, is_row=mask is not None)]
    except InputError:
        raise
    except Exception as error:  # The errors of zipfile, zlib and NumPy share no base class.
        raise InputError(
            f"{file.label} cannot be read ({one_line(error)}). Save integer arrays with numpy.savez."
        ) from error


def too_much_unpacked(file: LocalFile) -> InputError:
    return InputError(
        f"{file.label} has compressed arrays, which are held in memory, and its source has over 1 GiB of them. "
        "Save them with numpy.savez."
    )


def _safetensors(file: LocalFile) -> dict[str, Any]:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(file.path)  # NumPy's loader would copy the tensors.
    except safetensors.SafetensorError as error:
        raise InputError(f"{file.label} cannot be read ({one_line(error)}). Copy or save it again.") from error


def _pt(file: LocalFile) -> Any:
    import torch

    try:
        with zipfile.ZipFile(file.path) as archive:  # torch would map a record that a zip tool has compressed.
            is_plain = all(record.compress_type == zipfile.ZIP_STORED for record in archive.infolist())
        return torch.load(file.path, map_location="cpu", weights_only=True, mmap=is_plain)
    except Exception as error:  # Its text is not quoted, because it suggests turning weights_only off.
        raise InputError(
            f"{file.label} is damaged, in torch's old format, or holds more than tensors "
            f"({type(error).__name__}). {_PT_ADVICE}"
        ) from error


def _tensor_ids(file: LocalFile, ids: Any, mask: Any, is_row: bool) -> list[Ids]:
    """`ids` is a tensor, a list of integers, or a list of either."""
    if not isinstance(ids, list | tuple) or all(isinstance(item, int) for item in ids):
        return [Ids(_as_array(file, ids), None if mask is None else _as_array(file, mask), is_row or mask is not None)]
    masks = [None] * len(ids) if mask is None else mask
    if not isinstance(masks, list | tuple) or len(masks) != len(ids):
        raise InputError(f"{file.label} has a list of {len(ids)} rows, but no such {ATTENTION_COLUMN}. Save one each.")
    found = [part for pair in zip(ids, masks, strict=True) for part in _tensor_ids(file, *pair, is_row=True)]
    if mask is None and len(found) in (2, 3) and any(_seems_a_mask(part.array, found[0].array) for part in found[1:]):
        raise InputError(
            f"{file.label} seems to hold ids and their mask, with no names. "
            f"Save a dict of 'input_ids' and {ATTENTION_COLUMN!r}."
        )
    return found


def _seems_a_mask(array: np.ndarray, ids: np.ndarray) -> bool:
    if array.shape != ids.shape or array.ndim not in (1, 2) or not array.size:
        return False
    return bool(np.isin(array[0] if array.ndim == 2 else array, (0, 1)).all())


def _as_array(file: LocalFile, tensor: Any) -> np.ndarray:
    import torch

    if isinstance(tensor, list | tuple) and all(isinstance(item, int) for item in tensor):
        return np.array(tensor, dtype=np.int64)
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{file.label} holds a {type(tensor).__name__}. {_PT_ADVICE}")
    try:
        return tensor.detach().numpy()
    except TypeError as error:
        raise InputError(f"{file.label} holds {tensor.dtype} in layout {tensor.layout}. {_PT_ADVICE}") from error


def _headerless(file: LocalFile, given: str | None) -> np.ndarray:
    """Bare little-endian ids, as nanoGPT writes them, or those behind llm.c's header."""
    magic, _, count = np.frombuffer(file.read(0, 12).ljust(12, b"\0"), "<i4").tolist()
    if magic in _LLMC_TYPES:
        dtype = np.dtype(_LLMC_TYPES[magic])
        if given not in (None, dtype.name):
            raise InputError(f"{file.label} has llm.c's header, which says {dtype.name}. Leave dtype out.")
        if _LLMC_HEADER_BYTES + count * dtype.itemsize != file.size:
            raise InputError(f"{file.label} does not have the {count:,} ids that its header says. Copy it again.")
        return np.memmap(file.path, dtype, "r", _LLMC_HEADER_BYTES)
    if given is None:
        raise InputError(
            f"{file.label} has no header that tells the type of its token ids. Set dtype to the type that it was "
            'written with, such as dtype = "uint16" for nanoGPT\'s files.'
        )
    dtype = np.dtype(given).newbyteorder("<")
    if file.size % dtype.itemsize:
        raise InputError(
            f"{file.label} has {file.size:,} bytes, which is no whole number of {given} ids. Correct dtype, or if the "
            "file was cut short, copy it again."
        )
    array = np.memmap(file.path, dtype, "r") if file.size else np.zeros(0, dtype)
    # Too wide a type gives ids out of range. Too narrow a one gives valid ids, of which every second is an upper half.
    sample = array[:4096]
    if len(sample) >= 8 and 0 <= sample[1::2].min() <= sample[1::2].max() < 4 <= np.abs(sample[::2]).max():
        raise InputError(
            f"{file.label}, read as {given}, begins {sample[:8].tolist()}: every second id is next to 0, so it was "
            'written with a wider type. Correct dtype, such as to "uint32" or "int64".'
        )
    if file.path.with_suffix(".idx").exists():
        logger.warning("%s: its .idx file is not read, so only its own EOS ids divide its documents.", file.label)
    return array
