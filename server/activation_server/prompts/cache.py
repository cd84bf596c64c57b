"""Gets a prompt's raw activations from disk, or else computes and keeps them."""

import contextlib
import errno
import io
import json
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from activation_client.disk.prompt_cache import (
    ARCHIVE_FILE,
    FORMAT,
    PROMPT_FILE,
    STAMP,
    ActivationsMissingError,
    GetActivationsError,
    entry_folder,
    model_folder,
    read_archive,
    read_prompt,
    text_hash,
)
from activation_client.layout import RowLayout
from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.storage.atomic_write import write_atomically

_LOCK_SECONDS = 10
_FILL_AFTER_EVICTING = 0.9  # Evicting reads every entry, so it makes room for many more than one.


class CacheFiles:
    """Hold `lock` around every call. Other processes may share the root, and other tools may write there."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes
        own = root / ".activation-server"
        self.lock = FileLock(own / "lock", timeout=_LOCK_SECONDS)  # Taking it makes the folder.
        self._draft = own / "draft"
        self._tally = own / "bytes"
        """No less than the entries' size: it is raised before each write, and corrected when entries are counted."""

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
        folder.mkdir(parents=True, exist_ok=True)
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
            with contextlib.suppress(GetActivationsError, OSError):
                if read_prompt(folder).get(STAMP, {}).get("format") == FORMAT and folder.resolve() == folder:
                    prompt, archive = (folder / PROMPT_FILE).stat(), folder / ARCHIVE_FILE
                    size = prompt.st_size + (archive.stat().st_size if archive.exists() else 0)
                    entries.append((prompt.st_mtime_ns, size, folder))
        return entries


def _remove(folder: Path) -> None:
    """Only our two files: pattern-lens keeps its figures beside them."""
    (folder / ARCHIVE_FILE).unlink(missing_ok=True)
    (folder / PROMPT_FILE).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    text: str
    """What the entry is filed under: the text, the conversation as its template writes it, or the ids decoded."""
    token_ids: np.ndarray
    tokens: list[str]


class PromptCache:
    """May be used from any thread. A full disk, or any fault once it is open, costs a warning and never an answer."""

    def __init__(
        self, root: Path, max_bytes: int, checkpoints: list[Checkpoint], layout: RowLayout, dtype: str, center: bool
    ) -> None:
        self._root = root.expanduser()
        self._checkpoints = checkpoints
        self._layout = layout
        self._settings = {"dtype": dtype, "center": center}
        try:
            _check_folders_differ(checkpoints)
            self._files = CacheFiles(self._root, max_bytes)
            with self._files.lock:
                self._files.make_room(0)  # The limit may have been lowered.
        except (GetActivationsError, OSError) as error:
            fault = f"The prompt cache {str(root)!r} cannot be used"
            if not _may_pass(error):
                raise InputError(f"{fault}: {one_line(error)}") from error
            log.warning("%s just now: %s. Until that is mended, prompts run but are not kept.", fault, one_line(error))

    def get(self, prompt: Prompt, compute: Callable[[np.ndarray], torch.Tensor]) -> torch.Tensor:
        """float32 [positions, width] on the CPU, not scaled.

        `compute` gives the same from the token ids. It is called only if some model has no entry, and without the lock.
        """
        try:
            hash = text_hash(prompt.text)
        except GetActivationsError as error:
            raise InputError(str(error)) from error
        # A model that is listed twice, with other hooks, has one entry for them all.
        sites = [(checkpoint.label, hook.name) for checkpoint in self._checkpoints for hook in checkpoint.hooks]
        records = {
            each.label: self._record(each, {hook for label, hook in sites if label == each.label}, prompt, hash)
            for each in self._checkpoints
        }
        found = {label: self._load(record) for label, record in records.items()}
        if missing := [label for label, arrays in found.items() if not arrays]:
            computed = self._layout.split(compute(prompt.token_ids).to("cpu", torch.float32).numpy())
            for (label, hook), values in zip(sites, computed, strict=True):
                if label in missing:
                    found[label][hook] = values[None]
            for label in missing:
                self._save(records[label], found[label])
        return torch.from_numpy(np.concatenate([found[label][hook][0] for label, hook in sites], axis=1))

    def _record(self, checkpoint: Checkpoint, hooks: set[str], prompt: Prompt, hash: str) -> dict[str, Any]:
        """The whole of `prompt.json`."""
        stamp = {"format": FORMAT, "model": checkpoint.label, "weights": checkpoint.identity, "hooks": sorted(hooks)}
        return {
            "text": prompt.text,
            "hash": hash,
            "tokens": prompt.tokens,
            "n_tokens": len(prompt.token_ids),
            STAMP: stamp | self._settings | {"token_ids": prompt.token_ids.tolist()},
        }

    def _load(self, record: dict[str, Any]) -> dict[str, np.ndarray]:
        """[1, positions, width] for each hook. Empty if there is no such entry."""
        with contextlib.suppress(GetActivationsError, OSError), self._files.lock:
            folder = entry_folder(self._root, record[STAMP]["model"], record["hash"])
            stored = read_prompt(folder)
            if all(stored.get(key) == value for key, value in record.items()):
                arrays = read_archive(folder, stored)
                self._files.touch(folder)
                return arrays
        return {}

    def _save(self, record: dict[str, Any], arrays: dict[str, Any]) -> None:
        archive = io.BytesIO()
        np.savez(archive, **arrays)
        prompt = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")
        try:
            with self._files.lock:
                folder = entry_folder(self._root, record[STAMP]["model"], record["hash"])
                if not self._files.may_replace(folder):
                    log.warning("A prompt was not cached, because %r was written by something else.", str(folder))
                elif not self._files.put(folder, prompt, archive.getvalue()):
                    log.warning(
                        "A prompt of %d tokens was not cached: it is larger than the cache.", record["n_tokens"]
                    )
        except (GetActivationsError, OSError) as error:  # The lock's timeout is an OSError.
            log.warning("A prompt was not cached: %s", one_line(error))


def _may_pass(error: Exception) -> bool:
    """A full disk or quota, or a lock that another process holds."""
    return isinstance(error, TimeoutError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def _check_folders_differ(checkpoints: list[Checkpoint]) -> None:
    owners: dict[str, Checkpoint] = {}
    for checkpoint in checkpoints:
        name = model_folder(checkpoint.label)
        if (owner := owners.setdefault(name, checkpoint)).label != checkpoint.label:
            raise GetActivationsError(f"{owner.label!r} and {checkpoint.label!r} would share the folder {name!r}.")
