"""The prompt cache's files: their lock, their total size, and eviction."""

import contextlib
import os
import time
from pathlib import Path

from filelock import FileLock

from activation_client.core.prompt_cache import (
    ARCHIVE_FILE,
    FORMAT,
    PROMPT_FILE,
    STAMP,
    ActivationsMissingError,
    GetActivationsError,
    read_prompt,
)
from activation_server.storage.atomic_write import write_atomically
from activation_server.storage.private_folder import close_old_folders, private_folder

_OWN_FOLDER = ".activation-server"
_LOCK_SECONDS = 10
_FILL_AFTER_EVICTING = 0.9  # Evicting reads every entry, so it makes room for many more than one.


class CacheFiles:
    """The prompt cache's folder and the files in it.

    Hold `lock` around every call. Other processes may share the root, and other tools may write there.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes
        own = root / _OWN_FOLDER
        self.lock = FileLock(own / "lock", timeout=_LOCK_SECONDS)
        self._draft = own / "draft"
        self._tally = own / "bytes"
        """No less than the entries' size: it is raised before each write, and corrected when entries are counted."""

    def close_folders(self) -> None:
        """Closes to other users every folder that has entries of ours, and the one of the lock. It needs no lock."""
        private_folder(self._root, _OWN_FOLDER)
        models = [path for path in self._root.iterdir() if any(map(_is_ours, _prompts_in(path)))]
        close_old_folders(self._root, [path.name for path in models if not path.is_symlink()])

    def may_replace(self, folder: Path) -> bool:
        """Not another tool's entry, nor a later release's."""
        try:
            return read_prompt(folder).get(STAMP, {}).get("format") == FORMAT
        except ActivationsMissingError:
            return not (folder / ARCHIVE_FILE).exists()
        except GetActivationsError:  # Damaged, and so of no use to any tool.
            return os.access(folder / PROMPT_FILE, os.R_OK)

    def put(self, folder: Path, prompt: bytes, archive: bytes) -> bool:
        """False if it is larger than the whole cache.

        The old archive goes first and the new one comes last. So a crash never leaves an archive beside a
        `prompt.json` that it does not belong to, nor a file that is not known to be ours.
        """
        _remove(folder)
        size = len(prompt) + len(archive)
        if size > self._max_bytes:
            return False
        self.make_room(size)
        for names in ((_OWN_FOLDER,), folder.relative_to(self._root).parts):  # The cache may have been cleared.
            private_folder(self._root, *names)
        write_atomically(folder / PROMPT_FILE, prompt, self._draft)
        write_atomically(folder / ARCHIVE_FILE, archive, self._draft)
        self.touch(folder)
        return True

    def touch(self, folder: Path) -> None:
        now = time.time_ns()  # The file system's own clock ticks too slowly to order two uses.
        with contextlib.suppress(PermissionError):  # Only a file's owner may set its time.
            os.utime(folder / PROMPT_FILE, ns=(now, now))

    def make_room(self, size: int) -> None:
        try:
            used = int(self._tally.read_bytes())
        except (FileNotFoundError, ValueError):
            used = None
        if used is None or used + size > self._max_bytes:
            entries = self._entries()
            used = sum(entry_size for _, entry_size, _ in entries)
            for _, entry_size, folder in sorted(entries):
                fits = used + size <= self._max_bytes
                if fits and (not size or used + size - entry_size < _FILL_AFTER_EVICTING * self._max_bytes):
                    break
                _remove(folder)
                used -= entry_size
        write_atomically(self._tally, str(used + size).encode(), self._draft)

    def _entries(self) -> list[tuple[int, int, Path]]:
        """When each of ours was last used, and its size."""
        entries, inside = [], self._root.resolve()
        for folder in inside.glob("*/prompts/*"):
            with contextlib.suppress(OSError):
                if _is_ours(folder) and folder.resolve() == folder:
                    prompt, archive = (folder / PROMPT_FILE).stat(), folder / ARCHIVE_FILE
                    size = prompt.st_size + (archive.stat().st_size if archive.exists() else 0)
                    entries.append((prompt.st_mtime_ns, size, folder))
        return entries


def _prompts_in(model: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # It is no model's folder, or it is another user's.
        return list((model / "prompts").iterdir())
    return []


def _is_ours(folder: Path) -> bool:
    with contextlib.suppress(GetActivationsError, OSError):
        return read_prompt(folder).get(STAMP, {}).get("format") == FORMAT
    return False


def _remove(folder: Path) -> None:
    """Only our two files: pattern-lens keeps its figures beside them."""
    (folder / ARCHIVE_FILE).unlink(missing_ok=True)
    (folder / PROMPT_FILE).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
