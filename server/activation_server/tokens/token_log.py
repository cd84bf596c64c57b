"""The token log's files.

    ids.v1      little-endian int32, sequence after sequence; an id that is not served is stored as ~id
    index.v1    20 bytes a sequence: first token's offset (u64), length (u32), source (u32), CRC-32 (u32)
    roles.v2    for each sequence, a byte a token and then a CRC-32 (u32) that continues the index's
    commit.v1   a CRC-32 in hex, then JSON: the number of sequences, the mixer's state after them, and `roles_from`,
                the first sequence that has roles

Format 2 adds the roles and changes nothing else, so a log of format 1 is one whose roles have not begun.

The content is a function of the fingerprint, so every writer puts the same bytes at the same offsets, and servers
share a log without locks. Only what a commit covers is trusted at the next start; a torn tail is written over.
"""

import json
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
from activation_server.tokens.sequences import TokenSequence

_FILES = {"ids": "ids.v1", "index": "index.v1", "roles": "roles.v2", "commit": "commit.v1"}
_CHECKSUM = struct.Struct("<I")
_ENTRY = struct.Struct("<QIII")
_ENTRY_FIELDS = np.dtype([("offset", "<u8"), ("length", "<u4"), ("rest", "V8")])
_CHECKED = struct.Struct("<QQII")


class TokenLog:
    """One thread appends and commits, while any may read below `length`."""

    def __init__(self, folder: Path, sources: list[str], sole_roles: list[int | None]) -> None:
        """`sole_roles` has each source's only role. If one has several, sequences without roles are made again."""
        self.folder = folder
        self.length = 0
        self.state: Any = None
        """What was committed with the sequences found on opening."""
        self._sources, self._sole_roles = sources, sole_roles
        self._tokens = self._roles_from = 0
        self._commit_path = self._path("commit")
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
            self._ids, self._index, self._roles = (
                open(os.open(self._path(name), os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
                for name in ("ids", "index", "roles")
            )
            commit = self._read_commit()
            if commit and self._has_roles(commit):
                self._roles_from = _roles_from(commit)
            if commit and self._has_roles(commit) and self._read(commit["sequences"] - 1) is not None:
                self.length, self._tokens, self.state = commit["sequences"], commit["tokens"], commit["state"]
            else:
                self._roles_from = 0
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
            blob = np.where(sequence.keep, sequence.ids, ~sequence.ids).astype("<i4").tobytes()
            fields, roles = (offset, len(sequence.ids), sequence.source_index), sequence.roles.tobytes()
            checksum = zlib.crc32(blob, zlib.crc32(_CHECKED.pack(index, *fields)))
            blobs.append(blob)
            entries.append(_ENTRY.pack(*fields, checksum))
            labels.append(roles + _CHECKSUM.pack(zlib.crc32(roles, checksum)))
            offset += len(sequence.ids)
        with self._explained():
            _write(self._ids.fileno(), b"".join(blobs), 4 * self._tokens)
            _write(self._roles.fileno(), b"".join(labels), self._tokens + _CHECKSUM.size * self.length)
            _write(self._index.fileno(), b"".join(entries), _ENTRY.size * self.length)
        self._tokens = offset
        self.length += len(sequences)

    def commit(self, state: object) -> None:
        with self._explained():
            files = [file.fileno() for file in (self._ids, self._index, self._roles)]
            if not all(os.fstat(file).st_nlink for file in files):
                return  # The log was cleared under us. Our open files still serve, but the folder is another's.
            if (other := self._read_commit()) and other["sequences"] > self.length and self._has_roles(other):
                return
            for file in files:
                os.fsync(file)
            sizes = {"sequences": self.length, "tokens": self._tokens, "roles_from": self._roles_from}
            body = json.dumps({**sizes, "state": state}).encode()
            with suppress(FileNotFoundError):  # Cleared just now.
                write_atomically(self._commit_path, b"%08x" % zlib.crc32(body) + body)

    def close(self) -> None:
        self._ids.close()
        self._index.close()
        self._roles.close()

    def _path(self, name: str) -> Path:
        return self.folder / _FILES[name]

    def _has_roles(self, commit: dict[str, Any]) -> bool:
        return not _roles_from(commit) or None not in self._sole_roles

    def _read(self, index: int) -> TokenSequence | None:
        entry = os.pread(self._index.fileno(), _ENTRY.size, _ENTRY.size * index)
        if len(entry) < _ENTRY.size:
            return None
        offset, length, source, checksum = _ENTRY.unpack(entry)
        if 4 * (offset + length) > os.fstat(self._ids.fileno()).st_size:
            return None
        blob = os.pread(self._ids.fileno(), 4 * length, 4 * offset)
        if not length or zlib.crc32(blob, zlib.crc32(_CHECKED.pack(index, offset, length, source))) != checksum:
            return None
        if index < self._roles_from:
            roles = np.full(length, self._sole_roles[source], np.uint8)
        else:
            labels = os.pread(self._roles.fileno(), length + _CHECKSUM.size, offset + _CHECKSUM.size * index)
            if labels[length:] != _CHECKSUM.pack(zlib.crc32(labels[:length], checksum)):
                return None
            roles = np.frombuffer(labels, np.uint8, length).copy()
        stored = np.frombuffer(blob, dtype="<i4")
        return TokenSequence(stored ^ (stored >> 31), stored >= 0, self._sources[source], source, roles)

    def _read_commit(self) -> dict[str, Any] | None:
        try:
            content = self._commit_path.read_bytes()
        except FileNotFoundError:
            return None
        body = content[8:]
        commit = json.loads(body) if body and content[:8] == b"%08x" % zlib.crc32(body) else {}
        return commit if "sequences" in commit else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"the token log {str(self.folder)!r} cannot be kept ({one_line(error)}). "
                "Free some space there, or set state_dir to a writable folder."
            ) from error


def _roles_from(commit: dict[str, Any]) -> int:
    return commit.get("roles_from", commit["sequences"])


def _write(descriptor: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):  # A filling disk takes part of a write before it refuses.
        done += os.pwrite(descriptor, data[done:], offset + done)
