"""Reads a recording's files, from a local folder or any fsspec URL. It returns nothing that it has not checked."""

import io
import os
import posixpath
from functools import partial
from typing import Any

import numpy as np

from activation_client.core.recording_format import (
    MANIFEST,
    Content,
    FileEntry,
    Manifest,
    RecordingError,
    checksum,
    parse_file,
    parse_manifest,
)


class Folder:
    """A recording's folder, for reading from any thread. Stores' errors share no base class, hence broad `except`s."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        if not self.url:
            raise RecordingError("The recording's path is empty.")
        self._source = self.url if "://" in self.url else os.path.abspath(os.path.expanduser(self.url))
        try:
            filesystem, self.root = self._connect()
        except Exception as error:
            raise self.failure("cannot be opened", error) from error
        self.is_local = filesystem.protocol == ("file", "local")

    @property
    def filesystem(self) -> Any:
        """Asked for each time, because a connection does not survive a fork. fsspec keeps one for each process."""
        return self._connect()[0]

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def failure(self, what: str, error: Exception) -> RecordingError:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
        return RecordingError(f"{self.url!r} {what}: {cause.rstrip('.')}.")

    def sizes(self) -> dict[str, int]:
        """Of everything in the folder, by name. Empty if there is no such folder."""
        try:
            self.filesystem.invalidate_cache()
            entries = self.filesystem.ls(self.root, detail=True)
        except FileNotFoundError:
            return {}
        except Exception as error:
            raise self.failure("cannot be listed", error) from error
        if any(entry["name"] == self.root and entry["type"] == "file" for entry in entries):
            raise RecordingError(f"{self.url!r} is a file, and a recording is a folder.")
        # Some tools mark a folder in an object store with an empty object of its name.
        inside = [entry for entry in entries if entry["name"].rstrip("/") != self.root.rstrip("/")]
        return {posixpath.basename(entry["name"].rstrip("/")): entry["size"] for entry in inside}

    def manifest(self) -> Manifest:
        try:
            data = self.filesystem.cat_file(self.path(MANIFEST))
        except (FileNotFoundError, NotADirectoryError) as error:
            raise RecordingError(f"{self.url!r} is not a recording: it has no {MANIFEST}.") from error
        except Exception as error:
            raise self.failure("cannot be read", error) from error
        return parse_manifest(data, repr(posixpath.join(self.url, MANIFEST)))

    def finished_manifest(self) -> Manifest:
        manifest = self.manifest()
        if not manifest.complete:
            raise self.unfinished(manifest)
        return manifest

    def unfinished(self, manifest: Manifest) -> RecordingError:
        shorter = f", or add --rows {manifest.rows} to end it there" if manifest.rows else ""
        return RecordingError(
            f"The recording {self.url!r} is unfinished, with {manifest.rows:,} rows so far. "
            f"Run the same `activation-server record` again to continue it{shorter}."
        )

    def check_size(self, file: FileEntry, size: int | None) -> None:
        if size is None:
            raise self._damage(file, "is missing")
        if size != file.bytes:
            fault = "is cut short" if size < file.bytes else "is altered"
            raise self._damage(file, f"{fault}: it has {size:,} bytes, and should have {file.bytes:,}")

    def check_sizes(self, manifest: Manifest) -> None:
        sizes = self.sizes()
        for file in manifest.validation + manifest.train:
            self.check_size(file, sizes.get(file.name))

    def load(self, file: FileEntry, manifest: Manifest, memory: np.ndarray | None = None) -> Content:
        """The file's content, read into `memory` or new memory. The checksum is of that copy, which nothing changes."""
        try:
            with self._open(file.name) as source:
                self.check_size(file, source.seek(0, os.SEEK_END))
                source.seek(0)
                data = np.empty(file.bytes, np.uint8) if memory is None else memory[: file.bytes]
                found = checksum(data, partial(self._read_into, file, source))
        except RecordingError:
            raise
        except FileNotFoundError as error:
            raise self._damage(file, "is missing") from error
        except Exception as error:
            raise self.failure(f"has a file, {file.name}, that cannot be read", error) from error
        if found != file.checksum:
            raise self._damage(file, f"is altered: its checksum is {found}, and should be {file.checksum}")
        try:
            return parse_file(data, file, manifest)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._damage(file, f"does not fit the manifest: {error}") from error

    def _connect(self) -> tuple[Any, str]:
        import fsspec  # Here, so that trainers that only stream do not pay for it.

        if "://" not in self._source:  # fsspec would take a "::" in a folder's name for a chain of URLs.
            return fsspec.filesystem("file"), self._source
        return fsspec.core.url_to_fs(self._source)

    def _open(self, name: str) -> io.FileIO | io.BytesIO:
        return io.FileIO(self.path(name)) if self.is_local else io.BytesIO(self.filesystem.cat_file(self.path(name)))

    def _read_into(self, file: FileEntry, source: io.FileIO | io.BytesIO, part: np.ndarray) -> None:
        while len(part):
            if not (count := source.readinto(part.data)):
                raise self._damage(file, "is cut short: it shrank while it was being read")
            part = part[count:]

    def _damage(self, file: FileEntry, fault: str) -> RecordingError:
        return RecordingError(f"File {file.name} of {self.url!r} {fault}.")
