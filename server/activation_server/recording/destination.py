"""A recording's folder as the server uses it: outages, who may write there, and how a file survives a crash."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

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

LOCK = "lock.partial"
"""A file and not the folder, because NFS locks a folder only against its own host. It is removed afterwards."""

_FILE = re.compile(r"(train|validation)-\d{6,}\.safetensors")
_NOT_THE_USERS = {DRAFT, LOCK, "lost+found", ".DS_Store"}
_OBJECT_STORES = {"s3", "gs", "abfs"}  # An object appears whole or not at all, and renaming one would copy it.


class Destination(RemoteFolder):
    """The folder that a recording is written to. It holds a local folder's lock until it is closed."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        super().__init__(url)
        self._lock_file: BinaryIO | None = None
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
        except Exception as error:
            raise self.failure("cannot be made", error) from error
        if self.is_local:
            self._lock()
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
        if self._lock_file:
            with self._lock_file, contextlib.suppress(OSError):
                os.remove(self.path(LOCK))
            self._lock_file = None

    def _lock(self) -> None:
        with contextlib.ExitStack() as resources:
            try:
                file = resources.enter_context(open(self.path(LOCK), "ab"))
            except OSError as error:
                raise self.failure("cannot be written", error) from error
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), os.stat(self.path(LOCK))):
                    raise BlockingIOError  # Its holder removed it meanwhile, and a third has made it again.
            except (BlockingIOError, FileNotFoundError):
                raise InputError(f"Another process is recording to {self.url!r}.") from None
            except OSError as error:
                raise InputError(
                    f"{self.failure('cannot be locked', error)} Two recorders there would spoil each other's files. "
                    "Record to a file system that has locks, and copy the folder afterwards."
                ) from error
            resources.pop_all()
        self._lock_file = file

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
        folder = os.open(self.root, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(folder)
        os.close(folder)
