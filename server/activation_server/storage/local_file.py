"""Reads a local file as it was when it was first seen, or not at all.

The kernel moves a file's ctime before a write lands, and no program can set it back. So bytes that were copied before a
`stat` that finds the old ctime are the old bytes.
"""

import hashlib
import io
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from activation_server.errors import InputError, one_line

T = TypeVar("T")

_BLOCK_BYTES = 1 << 20
_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0
_TOUCHED = "it was written, replaced, touched or given new permissions or links"


class Stamp(NamedTuple):
    """What changes when a file does."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class LocalFile:
    """A file that must not change. It holds no descriptor, so there may be any number, and threads may share one."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path.absolute()
        self.label = f"{kind} {str(path)!r}"
        self.stamp = _settled(_stamp(self.path))
        self.size = self.stamp.size
        self.digest: str | None = None
        """Of all of its bytes. A file that has one outlives a `touch`, a `chmod` or an identical copy."""

    def check(self) -> None:
        """Raises if the file has changed. Call it after a library has read the file by its path."""
        if (stamp := self._stamp_now()) == self.stamp:
            return
        if stamp.size != self.size:
            raise self._changed(f"it had {self.size:,} bytes, and has {stamp.size:,}")
        if self.digest is None:
            raise self._changed(_TOUCHED)
        _settled(stamp)
        if self._hash(lambda count: None) != self.digest:
            raise self._changed("its content differs")
        self.stamp = stamp  # From before the digest, so that a write meanwhile shows at the next check.

    def unchanged(self, copy: Callable[[], T]) -> T:
        """What `copy` gives or raises while the file is unchanged. It must copy whatever it takes from a map."""
        while True:
            self.check()  # Touching the map of a shortened file would kill the process.
            stamp = self.stamp
            try:
                value = copy()
            except Exception:
                if self._stamp_now() == stamp:
                    raise
            else:
                if self._stamp_now() == stamp:
                    return value

    def read(self, offset: int, length: int) -> bytes:
        """Fewer bytes only at the file's end."""

        def copy() -> bytes:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(length)

        return self.unchanged(copy)

    def open(self, block_bytes: int = _BLOCK_BYTES) -> io.BufferedReader:
        """The file as a stream, whose reads raise once it has been so much as touched."""
        self.check()
        stamp = self.stamp

        def check() -> None:
            if self._stamp_now() != stamp:
                self.check()
                raise self._changed(_TOUCHED)

        return io.BufferedReader(_CheckedFile(self.path, check), min(block_bytes, self.size + 1))

    def take_digest(self, advance: Callable[[int], object] = lambda count: None) -> None:
        """Reads the whole file, and tells `advance` of each number of bytes."""
        self.digest = self.unchanged(lambda: self._hash(advance))

    def _hash(self, advance: Callable[[int], object]) -> str:
        digest = hashlib.sha256()
        with self.path.open("rb", buffering=0) as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                advance(len(block))
        return digest.hexdigest()

    def _stamp_now(self) -> Stamp:
        try:
            return _stamp(self.path)
        except FileNotFoundError as error:
            raise self._changed("it is gone") from error
        except OSError as error:
            raise InputError(f"{self.label} cannot be read: {one_line(error)}") from error

    def _changed(self, how: str) -> InputError:
        return InputError(
            f"{self.label} has changed since the server started: {how}. Nothing from the changed file was used. "
            "Start again once it is complete. To go on with the same stream, put the old content back first."
        )


class _CheckedFile(io.FileIO):
    """A file that calls `check` after every read."""

    read, readall = io.RawIOBase.read, io.RawIOBase.readall  # type: ignore[assignment]  # These use `readinto`.

    def __init__(self, path: Path, check: Callable[[], None]) -> None:
        super().__init__(path)
        self._check = check

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._check()
        return count or 0


def _stamp(path: Path) -> Stamp:
    status = os.stat(path)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _settled(stamp: Stamp) -> Stamp:
    """Two writes in one tick of the file system's clock leave the same times, so this waits out the last one's tick."""
    tick = _TICK_SECONDS if stamp.ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    if abs(age := time.time() - stamp.ctime_ns / 1e9) < tick:
        time.sleep(tick - age)
    return stamp
