"""A recording's folder as the server uses it: outages, who may write there, and how a file survives a crash."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from activation_client.core.recording_folder import Folder
from activation_client.core.recording_format import MANIFEST, Content, FileEntry, Manifest
from activation_server.errors import InputError
from activation_server.storage import outages
from activation_server.storage.atomic_write import write_atomically

T = TypeVar("T")


class RemoteFolder(Folder):
    """A `Folder` whose reads wait out the outages of a remote store."""

    def sizes(self) -> dict[str, int]:
        return self.retry(super().sizes)

    def manifest(self) -> Manifest:
        return self.retry(super().manifest)

    def load(self, file: FileEntry, manifest: Manifest, memory: np.ndarray | None = None) -> Content:
        return self.retry(partial(super().load, file, manifest, memory))

    def retry(self, attempt: Callable[[], T]) -> T:
        """`attempt` must be safe to repeat after it has half or wholly succeeded."""
        return attempt() if self.is_local else outages.retry(f"the store of {self.url!r}", attempt)


DRAFT = "draft.partial"
"""Files are written one at a time, so one name is enough, and a crash leaves no more than one behind."""

_FILE = re.compile(r"(train|validation)-\d{6,}\.safetensors")
_NOT_THE_USERS = {DRAFT, "lost+found", ".DS_Store"}
_OBJECT_STORES = {"s3", "gs", "abfs"}  # An object appears whole or not at all, and renaming one would copy it.


class Destination(RemoteFolder):
    """The folder that a recording is written to. It holds a local folder's lock until it is closed."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        super().__init__(url)
        self._descriptor: int | None = None
        self._is_object_store = bool(_OBJECT_STORES & set(np.atleast_1d(self.filesystem.protocol)))

    def claim(self) -> Manifest | None:
        """The recording that is there, if any. Refuses a folder that holds something else, or cannot be written."""
        names = self.sizes().keys() - _NOT_THE_USERS
        if names and MANIFEST not in names:
            raise InputError(
                f"{self.url!r} holds something that is not a recording, such as {min(names)!r}. "
                "Give an empty or new folder."
            )
        try:
            if not self._is_object_store:  # There it would make a bucket out of a mistyped name.
                self.retry(lambda: self.filesystem.makedirs(self.root, exist_ok=True))
            if self.is_local:
                self._lock()
        except BlockingIOError:
            raise InputError(f"Another process is recording to {self.url!r}.") from None
        except Exception as error:
            raise self.failure("cannot be made", error) from error
        if MANIFEST not in self.sizes():  # Asked again, now that nobody else can be writing.
            self._try_writing()
            return None
        manifest = self.manifest()
        self.check_sizes(manifest)
        return manifest

    def write(self, name: str, data: bytes | np.ndarray) -> None:
        """Afterwards the file is whole and durable. A crash leaves the old one, or none."""
        try:
            if self.is_local:
                self._write_local(name, data)
            else:
                self.retry(partial(self._write_remote, name, bytes(data)))
        except Exception as error:
            with contextlib.suppress(Exception):
                if not self._is_object_store:
                    self._remove(DRAFT)
            raise InputError(
                f"{self.failure(f'cannot take {name}', error)} What is recorded is safe: "
                "put that right and run the same command again, and it continues."
            ) from error

    def remove_unlisted(self, manifest: Manifest) -> None:
        """What a crashed run wrote past the point where the recording now ends."""
        listed = {file.name for file in manifest.train + manifest.validation}
        for name in self.sizes().keys() - listed:
            if name == DRAFT or _FILE.fullmatch(name):
                try:
                    self.retry(partial(self._remove, name))
                except Exception as error:
                    raise self.failure(f"has a leftover {name} that cannot be removed", error) from error

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self.root).free if self.is_local else None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _lock(self) -> None:
        """On the folder itself, so that no lock file is left in the recording."""
        self._descriptor = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # Some network file systems cannot lock a folder.
            pass

    def _try_writing(self) -> None:
        """Before the models are loaded, which can take minutes."""
        try:
            self.retry(lambda: self.filesystem.pipe_file(self.path(DRAFT), b""))
            self.retry(partial(self._remove, DRAFT))
        except Exception as error:
            raise self.failure("cannot be written", error) from error

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # An attempt whose answer was lost may have removed it.
            self.filesystem.rm_file(self.path(name))

    def _write_remote(self, name: str, data: bytes) -> None:
        if self._is_object_store:
            self.filesystem.pipe_file(self.path(name), data)
        else:
            self.filesystem.pipe_file(self.path(DRAFT), data)
            self.filesystem.mv(self.path(DRAFT), self.path(name))

    def _write_local(self, name: str, data: bytes | np.ndarray) -> None:
        write_atomically(Path(self.path(name)), data if isinstance(data, bytes) else data.data, Path(self.path(DRAFT)))
        assert self._descriptor is not None, "claim() comes first"
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(self._descriptor)
