"""Finds the arrays of token ids in NumPy, PyTorch, safetensors and headerless files."""

import logging
import math
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources.documents import ATTENTION_COLUMN, find_column
from activation_server.sources.formats import is_compressed
from activation_server.storage.local_file import LocalFile
from activation_server.storage.torch_file import TorchFile, record_start

logger = logging.getLogger(__name__)

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
"""llm.c's header is 256 int32s: one of these numbers, a version, the number of ids, and zeros."""
_LLMC_HEADER_BYTES = 1024
_UNNEEDED = {"labels", "token_type_ids", "position_ids", "special_tokens_mask"}
_PT_ADVICE = "Use torch.save on an integer tensor, a list of them or a plain dict, such as dict(encoding)."


@dataclass(frozen=True, slots=True)
class StoredArray:
    """Where an array's elements are in its file."""

    file: LocalFile
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""

    @property
    def is_scattered(self) -> bool:
        """A row's ids do not lie together, as in a transposed array, so each takes a read of its own."""
        return self.strides[-1] != self.dtype.itemsize

    def __getitem__(self, index: int | slice) -> np.ndarray:
        """A row of a matrix, or a slice of a flat array."""
        if isinstance(index, slice):
            first, stop, _ = index.indices(self.shape[0])
            start, width = self.offset + first * self.strides[0], stop - first
        else:
            start, width = self.offset + index * self.strides[0], self.shape[1]
        if self.is_scattered:
            offsets = [start + column * self.strides[-1] for column in range(width)]
            return np.frombuffer(self.file.gather(offsets, self.dtype.itemsize), self.dtype)
        return np.frombuffer(self.file.read(start, width * self.dtype.itemsize), self.dtype)

    @property
    def span(self) -> int:
        """The bytes from its first element to its last."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return last + self.dtype.itemsize if all(self.shape) else 0

    def whole(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self.file.read(self.offset, self.span), 0, self.strides)


Array = StoredArray | np.ndarray


class Ids(NamedTuple):
    """A matrix of rows, or a flat array."""

    array: Array
    mask: Array | None = None
    is_row: bool = False
    """A flat array is one document, and not a corpus laid end to end."""


class TensorReader:
    """Reads the files of one source."""

    unpacked_bytes = 1 << 30
    """How much more may be unpacked from compressed archives, which have to be held in memory."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._warned = False

    def find(self, file: LocalFile) -> list[Ids]:
        try:
            found = self._find(file)
        finally:
            file.check()  # Some libraries read it by its path. A change would also pass for damage.
        for array, mask, _ in found:
            if len(array.shape) not in (1, 2):
                raise InputError(f"{file.label} has shape {list(array.shape)}. Reshape it to [sequences, tokens].")
            if array.dtype.kind not in "iu":
                raise InputError(f"{file.label} holds {array.dtype}. Save token ids as integers.")
            if mask is not None and mask.shape != array.shape:
                raise InputError(
                    f"{file.label} has ids of shape {list(array.shape)}, but an {ATTENTION_COLUMN} of shape "
                    f"{list(mask.shape)}. Save one 0 or 1 for each id."
                )
        return found

    def _find(self, file: LocalFile) -> list[Ids]:
        suffix, head = file.path.suffix.lower(), file.read(0, 6)
        if is_compressed(file.path.name):
            raise InputError(f"{file.label} is compressed, so its rows cannot be read singly. Decompress it.")
        has_header = head.startswith((_NPY_MAGIC, _ZIP_MAGIC)) or suffix == ".safetensors"
        if has_header and self._source.dtype:
            raise InputError(f"{file.label} names its own type, so dtype would have no effect. Leave it out.")
        if head == _NPY_MAGIC or (suffix == ".npy" and not has_header and not self._source.dtype):
            return self._unnamed(file, [Ids(_npy(file))])
        if self._source.dtype or (suffix == ".bin" and not has_header):
            return self._unnamed(file, [Ids(_headerless(file, self._source.dtype))])
        if suffix == ".npz":
            return self._npz(file)
        return self._safetensors(file) if suffix == ".safetensors" else self._pt(file)

    def _unnamed(self, file: LocalFile, found: list[Ids]) -> list[Ids]:
        if self._source.column:
            raise InputError(f"{file.label} has no named arrays, so column would have no effect. Leave it out.")
        return found

    def _choose(self, file: LocalFile, names: list[str]) -> str:
        others = [name for name in names if name != ATTENTION_COLUMN]
        if len(others) == 1 and self._source.column is None:
            return others[0]
        column = find_column(names, self._source.column, file.label)
        if not self._warned and (unread := sorted(set(others) - _UNNEEDED - {column})):
            self._warned = True
            logger.warning(
                "%s: %r is read, and %s is not. Only an array named %r marks padding, and only rows divide documents.",
                *(file.label, column, unread[:10], ATTENTION_COLUMN),
            )
        return column

    def _named(self, file: LocalFile, names: list[str], find: Callable[[str], Array]) -> list[Ids]:
        mask = find(ATTENTION_COLUMN) if ATTENTION_COLUMN in names else None
        return [Ids(find(self._choose(file, names)), mask, is_row=mask is not None)]

    def _npz(self, file: LocalFile) -> list[Ids]:
        def find(name: str) -> Array:
            record = records[name]
            with archive.open(record) as member:
                if record.compress_type != zipfile.ZIP_STORED:
                    self.unpacked_bytes -= record.file_size
                    if self.unpacked_bytes < 0:
                        raise ValueError("compressed arrays are held in memory, and this source has over 1 GiB of them")
                    return np.lib.format.read_array(member)
                first = np.lib.format.read_magic(member) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, is_transposed, dtype = read_header(member)
                return _packed(file, record_start(file, record) + member.tell(), dtype, shape, is_transposed)

        try:
            with file.open() as stream, zipfile.ZipFile(stream) as archive:
                records = {record.filename.removesuffix(".npy"): record for record in archive.infolist()}
                return self._named(file, list(records), find)
        except InputError:
            raise
        except Exception as error:  # The errors of zipfile, zlib and NumPy share no base class.
            raise InputError(
                f"{file.label} cannot be read ({one_line(error)}). Save integer arrays with numpy.savez."
            ) from error

    def _safetensors(self, file: LocalFile) -> list[Ids]:
        import safetensors

        try:
            with safetensors.safe_open(file.path, "numpy", backend="pread") as saved:
                slices = {name: saved.get_slice(name) for name in saved.offset_keys()}
                kinds = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
        except safetensors.SafetensorError as error:
            raise InputError(f"{file.label} cannot be read ({one_line(error)}). Copy or save it again.") from error
        # The library has checked that the tensors fill the rest of the file, in this order and with no gaps.
        offsets, offset = {}, file.size
        for name, (kind, shape) in reversed(kinds.items()):
            bits = re.search(r"\d+", kind)
            offsets[name] = offset = offset - math.prod(shape) * (int(bits[0]) if bits else 8) // 8

        def find(name: str) -> Array:
            kind, shape = kinds[name]
            if not re.fullmatch(r"[IUF](16|32|64)|[IU]8|BOOL", kind):
                raise InputError(f"{file.label} holds {kind} in {name!r}. Save token ids and masks as integers.")
            dtype = np.dtype("?" if kind == "BOOL" else f"<{kind[0].lower()}{int(kind[1:]) // 8}")
            return _packed(file, offsets[name], dtype, shape)

        return self._named(file, sorted(kinds), find)

    def _pt(self, file: LocalFile) -> list[Ids]:
        try:
            saved = TorchFile(file)
        except Exception as error:  # Its text is not quoted, because it suggests turning weights_only off.
            raise InputError(
                f"{file.label} is damaged, in torch's old format, or holds more than tensors "
                f"({type(error).__name__}). {_PT_ADVICE}"
            ) from error
        content = saved.content
        is_list = isinstance(content, list | tuple)
        records = content if is_list else [content]
        if not all(isinstance(record, dict) for record in records):
            return self._unnamed(file, _pt_ids(file, saved, content, None, is_row=False))
        found = []
        for record in records:
            named = {str(name): value for name, value in record.items()}
            ids = named[self._choose(file, list(named))]
            found += _pt_ids(file, saved, ids, named.get(ATTENTION_COLUMN), is_list)
        return found


def _pt_ids(file: LocalFile, saved: TorchFile, ids: Any, mask: Any, is_row: bool) -> list[Ids]:
    """`ids` is a tensor, a list of integers, or a list of either."""
    if not isinstance(ids, list | tuple) or all(isinstance(item, int) for item in ids):
        marks = None if mask is None else _pt_array(file, saved, mask)
        return [Ids(_pt_array(file, saved, ids), marks, is_row or mask is not None)]
    masks = [None] * len(ids) if mask is None else mask
    if not isinstance(masks, list | tuple) or len(masks) != len(ids):
        raise InputError(f"{file.label} has a list of {len(ids)} rows, but no such {ATTENTION_COLUMN}. Save one each.")
    found = [part for pair in zip(ids, masks, strict=True) for part in _pt_ids(file, saved, *pair, is_row=True)]
    if mask is None and len(found) in (2, 3) and any(_seems_a_mask(part.array, found[0].array) for part in found[1:]):
        raise InputError(
            f"{file.label} seems to hold ids and their mask, with no names. "
            f"Save a dict of 'input_ids' and {ATTENTION_COLUMN!r}."
        )
    return found


def _seems_a_mask(array: Array, ids: Array) -> bool:
    if array.shape != ids.shape or len(array.shape) > 2 or not all(array.shape):
        return False
    return bool(np.isin(array[0] if len(array.shape) == 2 else array[:], (0, 1)).all())


def _pt_array(file: LocalFile, saved: TorchFile, tensor: Any) -> Array:
    import torch

    if isinstance(tensor, list | tuple) and all(isinstance(item, int) for item in tensor):
        return np.array(tensor, dtype=np.int64)
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{file.label} holds a {type(tensor).__name__}. {_PT_ADVICE}")
    if (tensor.is_floating_point() and tensor.dtype != torch.float32) or tensor.layout != torch.strided:
        raise InputError(f"{file.label} holds {tensor.dtype} in layout {tensor.layout}. {_PT_ADVICE}")
    if (offset := saved.offset(tensor)) is None:
        raise InputError(f"{file.label} was repacked after it was saved. {_PT_ADVICE}")
    dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
    strides = tuple(dtype.itemsize * step for step in tensor.stride())
    return StoredArray(file, offset, dtype, tuple(tensor.shape), strides)


def _npy(file: LocalFile) -> StoredArray:
    try:  # NumPy reads the header and checks the file's length. The map is dropped untouched.
        array = np.lib.format.open_memmap(file.path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file.label} cannot be read ({one_line(error)}). Save one whole integer array with numpy.save, or rows "
            "of unequal length as JSON Lines. If it is bare ids, as numpy.memmap writes them, set dtype."
        ) from error
    return StoredArray(file, array.offset, array.dtype, array.shape, array.strides)


def _headerless(file: LocalFile, given: str | None) -> StoredArray:
    """Bare little-endian ids, as nanoGPT writes them, or those behind llm.c's header."""
    magic, _, count = np.frombuffer(file.read(0, 12).ljust(12, b"\0"), "<i4").tolist()
    if magic in _LLMC_TYPES:
        array = _packed(file, _LLMC_HEADER_BYTES, np.dtype(_LLMC_TYPES[magic]), (count,))
        if given not in (None, array.dtype.name):
            raise InputError(f"{file.label} has llm.c's header, which says {array.dtype.name}. Leave dtype out.")
        if array.offset + array.span != file.size:
            raise InputError(f"{file.label} does not have the {count:,} ids that its header says. Copy it again.")
        return array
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
    array = _packed(file, 0, dtype, (file.size // dtype.itemsize,))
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


def _packed(
    file: LocalFile, offset: int, dtype: np.dtype, shape: tuple[int, ...], is_transposed: bool = False
) -> StoredArray:
    """An array whose elements lie one after another."""
    faster = [shape[:axis] if is_transposed else shape[axis + 1 :] for axis in range(len(shape))]
    return StoredArray(file, offset, dtype, shape, tuple(dtype.itemsize * math.prod(axes) for axes in faster))
