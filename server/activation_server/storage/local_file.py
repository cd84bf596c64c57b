"""Reads a local file as it was when it was first seen, or not at all.

The kernel moves a file's ctime before a write lands, and no program can set it back. So bytes that were read before a
`stat` that finds the old ctime are the old bytes. Nothing is mapped: a mapped file that shrinks kills the process.
"""

import hashlib
import io
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from activation_server.errors import InputError, one_line

_BLOCK_BYTES = 1 << 20
_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


class _Stamp(NamedTuple):
    """What changes when a file does."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class LocalFile:
    """Keeps no descriptor between reads, so there may be any number of these, and threads may share one."""

    def __init__(self, path: Path, kind: str, digested: bool = False) -> None:
        """A `digested` file is read whole now, so that it outlives a `touch`, a `chmod` or an identical copy."""
        self.path = path.absolute()
        self.label = f"{kind} {str(path)!r}"
        with self.path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            self._stamp = _settled_stamp(descriptor)
            self._digest = _digest(descriptor) if digested else None
            if _stamp(descriptor) != self._stamp:
                raise self._changed("it is being written")
        self.size = self._stamp.size

    def read(self, offset: int, length: int) -> bytes:
        """Fewer bytes only at the file's end."""
        return self.gather([offset], length)

    def gather(self, offsets: Sequence[int], length: int) -> bytes:
        """`length` bytes from each offset, joined."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                while True:
                    trusted = self._stamp
                    parts = [_read(descriptor, offset, min(length, self.size - offset)) for offset in offsets]
                    if _stamp(descriptor) == trusted:
                        return b"".join(parts)
                    self._prove_unchanged(descriptor)
            finally:
                os.close(descriptor)
        except FileNotFoundError as error:
            raise self._changed("it is gone") from error
        except OSError as error:
            raise InputError(f"{self.label} cannot be read: {one_line(error)}") from error

    def check(self) -> None:
        """Call it after a library has read the file by its path."""
        self.gather([], 0)

    def open(self, block_bytes: int = _BLOCK_BYTES) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), min(block_bytes, self.size + 1))

    def _prove_unchanged(self, descriptor: int) -> None:
        stamp = _settled_stamp(descriptor)
        if stamp.size != self.size:
            raise self._changed(f"it had {self.size:,} bytes, and has {stamp.size:,}")
        if self._digest is None:
            raise self._changed("it was written, replaced, touched or given new permissions or links")
        if _digest(descriptor) != self._digest:
            raise self._changed("its content differs")
        self._stamp = stamp  # From before the digest, so that a write meanwhile shows at the next `stat`.

    def _changed(self, how: str) -> InputError:
        return InputError(
            f"{self.label} has changed since the server started: {how}. Nothing from the changed file was used. "
            "Start again once it is complete. To go on with the same stream, put the old content back first."
        )


class _Reader(io.RawIOBase):
    def __init__(self, file: LocalFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self._offset, self._file.size)[whence]
        if target < 0:
            raise OSError("the file is too short")
        self._offset = target
        return target

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(self._offset, len(buffer))
        memoryview(buffer).cast("B")[: len(block)] = block
        self._offset += len(block)
        return len(block)


def _stamp(descriptor: int) -> _Stamp:
    status = os.fstat(descriptor)
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _settled_stamp(descriptor: int) -> _Stamp:
    """Two writes in one tick of the file system's clock leave the same times, so this waits out the last one's tick."""
    stamp = _stamp(descriptor)
    tick = _TICK_SECONDS if stamp.ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    if abs(age := time.time() - stamp.ctime_ns / 1e9) < tick:
        time.sleep(tick - age)
    return stamp


def _digest(descriptor: int) -> bytes:
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(0)
        return hashlib.file_digest(file, "sha256").digest()


def _read(descriptor: int, offset: int, length: int) -> bytes:
    parts = []
    while length > 0 and (part := os.pread(descriptor, length, offset)):  # One call gives at most 2 GiB.
        parts.append(part)
        offset, length = offset + len(part), length - len(part)
    return b"".join(parts)
