"""Where a local source's blocks lie, so that they can be read in any order. It is a cache in `state_dir/blocks/`.

index    for each block: its file (u32), first line or row (u64), offset (u64), length (u32) and a CRC-32 (u32)
         of those and of its content
copy     the blocks of files that cannot be sought: decompressed lines, or small Arrow streams
summary  a note with the sizes of the other two, which is written last
"""

import logging
import os
import shutil
import struct
import weakref
import zlib
from pathlib import Path
from typing import IO

import filelock

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.progress import byte_bar
from activation_server.randomness import permuted_from
from activation_server.sources.documents import Document
from activation_server.sources.formats import DataFile
from activation_server.storage.local_file import LocalFile
from activation_server.storage.notes import Note
from activation_server.storage.private_folder import private_folder
from activation_server.units import format_bytes

logger = logging.getLogger(__name__)

BLOCK_BYTES = 16 << 10
"""Changing it changes the order."""
MAX_COPY_BYTES = 20 * 10**9

_PLACE = struct.Struct("<IQQI")
_CHECKSUM = struct.Struct("<I")
_ENTRY_BYTES = _PLACE.size + _CHECKSUM.size
_SAMPLED_BYTES = 4 << 20
_FORECAST_BYTES = 256 << 20


class BlockIndex:
    """The blocks of one source's files. The first server to need them finds them, and shards wait for it."""

    def __init__(self, files: list[DataFile], stored: list[LocalFile], state_dir: Path, name: str) -> None:
        """`stored` are the same files as they were digested, and `name` stands for their content and their reading."""
        self._files, self._stored, self._source = files, stored, files[0].source
        self._folder = state_dir / "blocks" / name
        summary = Note(state_dir, "summary", name, folder=f"blocks/{name}")
        try:
            with filelock.FileLock(private_folder(state_dir, "blocks", name) / "lock"):
                saved = summary.read()
                if is_new := not saved or saved["sizes"] != self._sizes():
                    self._build()
                # They stay open, so that clearing `state_dir` does not harm a running server.
                self._index, self._copy = map(self._open, ("index", "copy"))
                self.count = os.fstat(self._index).st_size // _ENTRY_BYTES
                if is_new:
                    saved = {"sizes": self._sizes(), "document_bytes": self._estimate_document_bytes()}
                    summary.write(saved)
        except OSError as error:
            raise InputError(
                f"the blocks of {self._source.label} cannot be kept in {str(self._folder)!r} ({one_line(error)}). "
                "Free some space there, or set state_dir to a writable folder."
            ) from error
        self.document_bytes: int = saved["document_bytes"]

    def read(self, number: int) -> list[Document]:
        file, first, content = self._block(number)
        return file.read_block(content, first)

    def _block(self, number: int) -> tuple[DataFile, int, bytes]:
        entry = os.pread(self._index, _ENTRY_BYTES, number * _ENTRY_BYTES).ljust(_ENTRY_BYTES, b"\xff")
        which, first, offset, length = _PLACE.unpack_from(entry)
        if which < len(self._files) and offset < 1 << 62:
            file = self._files[which]
            content = (
                self._stored[which].read(offset, length) if file.is_seekable else os.pread(self._copy, length, offset)
            )
            if entry == _entry(which, first, offset, content):
                return file, first, content
        (self._folder / "index").unlink(missing_ok=True)
        raise InputError(
            f"block {number} of {self._source.label} is not as it was noted in {str(self._folder)!r}. "
            "Start again: that folder is made anew."
        )

    def _build(self) -> None:
        logger.info("Finding the blocks of %s once, to mix it as a whole.", self._source.label)
        paths = [self._folder / "index", self._folder / "copy"]
        try:
            for path in paths:
                path.unlink(missing_ok=True)  # Another server may still read the old ones.
            with paths[0].open("wb") as index, paths[1].open("wb") as copy:
                self._write(index, copy)
                for file in (index, copy):
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            for path in paths:
                path.unlink(missing_ok=True)
            raise

    def _write(self, index: IO[bytes], copy: IO[bytes]) -> None:
        limit = min(MAX_COPY_BYTES, shutil.disk_usage(self._folder).free // 2)
        to_copy, copied, done = bytes_to_copy(self._files), 0, 0
        with byte_bar("Mixing", sum(file.size for file in self._files)) as bar:
            for which, file in enumerate(self._files):
                offset = 0 if file.is_seekable else copy.tell()
                for content, first, share in file.cut(BLOCK_BYTES):
                    index.write(_entry(which, first, offset, content))
                    offset += len(content)
                    bar.update(max(0, done + int(share * file.size) - bar.n))
                    if not file.is_seekable:
                        copy.write(content)
                        forecast = offset * to_copy / (copied + share * file.size + 1)
                        if offset > limit or (offset > _FORECAST_BYTES and forecast > 2 * limit):
                            raise too_large_to_copy(self._source, limit)
                done += file.size
                copied += 0 if file.is_seekable else file.size

    def _estimate_document_bytes(self) -> int:
        """From a sample of the blocks, whose own bytes include markup and other columns."""
        sampled = documents = 0
        for number in permuted_from(0, self.count, 0):
            file, first, content = self._block(number)
            sampled += len(content)
            documents += sum(document.size for document in file.read_block(content, first))
            if sampled >= _SAMPLED_BYTES:
                break
        total = os.fstat(self._copy).st_size + sum(file.size for file in self._files if file.is_seekable)
        return total * documents // max(1, sampled)

    def _sizes(self) -> list[int]:
        return [path.stat().st_size for name in ("index", "copy") if (path := self._folder / name).exists()]

    def _open(self, name: str) -> int:
        descriptor = os.open(self._folder / name, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def bytes_to_copy(files: list[DataFile]) -> int:
    """The stored bytes of the files whose blocks must be copied into `state_dir`."""
    return sum(file.size for file in files if not file.is_seekable)


def too_large_to_copy(source: Source, limit: int) -> InputError:
    room = "20 GB" if limit == MAX_COPY_BYTES else f"{format_bytes(limit)}, which is half of the free space there"
    return InputError(
        f"{source.label} is compressed, a JSON array, Parquet or Arrow, so to be mixed as a whole it must be rewritten "
        f"into state_dir, and that would take more than {room}. If it is shuffled already, set streaming = true, which "
        "reads it in the order of its files. Or save it as uncompressed JSON Lines, which is mixed where it lies."
    )


def _entry(which: int, first: int, offset: int, content: bytes) -> bytes:
    place = _PLACE.pack(which, first, offset, len(content))
    return place + _CHECKSUM.pack(zlib.crc32(content, zlib.crc32(place)))
