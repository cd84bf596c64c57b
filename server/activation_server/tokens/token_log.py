"""The token log: an epoch's sequences on disk, so that a restart need not tokenize them again.

    ids.v1      little-endian int32, sequence after sequence; an id that is not served is stored as ~id
    index.v1    20 bytes a sequence: first token's offset (u64), length (u32), source (u32), CRC-32 (u32)
    roles.v2    for each sequence, a byte a token and then a CRC-32 (u32) that continues the index's
    commit.v1   checked JSON: the number of sequences and of tokens, and the mixer's state after them

Where the models' tokenizers differ, a sequence has one run of ids for each model, padded to the longest. Its length,
its offset and its roles count that longest run.

The content is a function of the log's name, so every writer puts the same bytes at the same offsets, and servers
share a log without locks. Only what a commit covers is trusted at the next start; a torn tail is written over.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from activation_server.errors import InputError, one_line
from activation_server.storage.atomic_write import write_atomically
from activation_server.storage.notes import from_checked_json, to_checked_json
from activation_server.storage.private_folder import private_folder
from activation_server.tokens.sequences import TokenSequence, from_matrix, to_matrix

_FILES = {"ids": "ids.v1", "index": "index.v1", "roles": "roles.v2", "commit": "commit.v1"}
_CHECKSUM = struct.Struct("<I")
_ENTRY = struct.Struct("<QIII")
_ENTRY_FIELDS = np.dtype([("offset", "<u8"), ("length", "<u4"), ("rest", "V8")])
_CHECKED = struct.Struct("<QQII")


class TokenLog:
    """A growing list of sequences in a folder. One thread appends and commits, while any may read below `length`."""

    def __init__(self, folder: Path, sources: list[str], tokenizations: int = 1) -> None:
        self.folder = folder
        self._token_bytes = 4 * tokenizations
        self.length = 0
        self.state: Any = None
        """What was committed with the sequences found on opening."""
        self._sources = sources
        self._tokens = 0
        self._commit_path = self._path("commit")
        with self._explained():
            private_folder(folder.parents[1], folder.parent.name, folder.name)
            self._ids, self._index, self._roles = (
                open(os.open(self._path(name), os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
                for name in ("ids", "index", "roles")
            )
            commit = self._read_commit()
            if commit and self._read(commit["sequences"] - 1) is not None:
                self.length, self._tokens, self.state = commit["sequences"], commit["tokens"], commit["state"]
            else:
                self._commit_path.unlink(missing_ok=True)

    def get(self, index: int) -> TokenSequence:
        with self._explained():
            sequence = self._read(index)
            if sequence is None:
                self._commit_path.unlink(missing_ok=True)
                raise InputError(
                    f"the token log {str(self.folder)!r} is damaged at sequence {index}. "
                    "Delete that folder and start again: it is rebuilt with the same sequences."
                )
        return sequence

    def lengths(self, start: int, stop: int) -> np.ndarray:
        """From the index alone, in which each offset confirms the length before it."""
        with self._explained():
            data = os.pread(self._index.fileno(), (stop - start) * _ENTRY.size, start * _ENTRY.size)
        entries = np.frombuffer(data.ljust((stop - start) * _ENTRY.size, b"\0"), _ENTRY_FIELDS)
        for doubtful in np.flatnonzero(np.diff(entries["offset"]) != entries["length"][:-1]).tolist():
            self.get(start + doubtful), self.get(start + doubtful + 1)  # One of them raises.
        self.get(stop - 1)
        return entries["length"].astype(np.int32)

    def append(self, sequences: list[TokenSequence]) -> None:
        blobs, entries, labels, offset = [], [], [], self._tokens
        for index, sequence in enumerate(sequences, self.length):
            assert sequence.roles is not None
            blob, length = to_matrix(sequence.tokenizations).tobytes(), sequence.length
            fields, roles = (offset, length, sequence.source_index), sequence.roles.tobytes().ljust(length, b"\0")
            checksum = zlib.crc32(blob, zlib.crc32(_CHECKED.pack(index, *fields)))
            blobs.append(blob)
            entries.append(_ENTRY.pack(*fields, checksum))
            labels.append(roles + _CHECKSUM.pack(zlib.crc32(roles, checksum)))
            offset += length
        with self._explained():
            _write(self._ids.fileno(), b"".join(blobs), self._token_bytes * self._tokens)
            _write(self._roles.fileno(), b"".join(labels), self._tokens + _CHECKSUM.size * self.length)
            _write(self._index.fileno(), b"".join(entries), _ENTRY.size * self.length)
        self._tokens = offset
        self.length += len(sequences)

    def commit(self, state: object) -> None:
        with self._explained():
            files = [file.fileno() for file in (self._ids, self._index, self._roles)]
            if not all(os.fstat(file).st_nlink for file in files):
                return  # The log was cleared under us. Our open files still serve, but the folder is another's.
            if (other := self._read_commit()) and other["sequences"] > self.length:
                return
            for file in files:
                os.fsync(file)
            commit = {"sequences": self.length, "tokens": self._tokens, "state": state}
            with suppress(FileNotFoundError):  # Cleared just now.
                write_atomically(self._commit_path, to_checked_json(commit))

    def close(self) -> None:
        self._ids.close()
        self._index.close()
        self._roles.close()

    def _path(self, name: str) -> Path:
        return self.folder / _FILES[name]

    def _read(self, index: int) -> TokenSequence | None:
        entry = os.pread(self._index.fileno(), _ENTRY.size, _ENTRY.size * index)
        if len(entry) < _ENTRY.size:
            return None
        offset, length, source, checksum = _ENTRY.unpack(entry)
        if self._token_bytes * (offset + length) > os.fstat(self._ids.fileno()).st_size:
            return None
        blob = os.pread(self._ids.fileno(), self._token_bytes * length, self._token_bytes * offset)
        if not length or zlib.crc32(blob, zlib.crc32(_CHECKED.pack(index, offset, length, source))) != checksum:
            return None
        labels = os.pread(self._roles.fileno(), length + _CHECKSUM.size, offset + _CHECKSUM.size * index)
        if labels[length:] != _CHECKSUM.pack(zlib.crc32(labels[:length], checksum)):
            return None
        (ids, keep), *others = from_matrix(np.frombuffer(blob, "<i4").reshape(-1, length))
        roles = np.frombuffer(labels, np.uint8, len(ids)).copy()
        return TokenSequence(ids, keep, self._sources[source], source, roles, tuple(others))

    def _read_commit(self) -> dict[str, Any] | None:
        try:
            return from_checked_json(self._commit_path.read_bytes())
        except FileNotFoundError:
            return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"the token log {str(self.folder)!r} cannot be kept ({one_line(error)}). "
                "Free some space there, or set state_dir to a writable folder."
            ) from error


def _write(descriptor: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):  # A filling disk takes part of a write before it refuses.
        done += os.pwrite(descriptor, data[done:], offset + done)
