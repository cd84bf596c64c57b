"""Gets a prompt's raw activations from disk, or else computes and keeps them."""

import contextlib
import errno
import io
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from activation_client.prompts import (
    FORMAT,
    STAMP,
    GetActivationsError,
    entry_folder,
    model_folder,
    read_archive,
    read_prompt,
    text_hash,
)
from activation_server.checkpoints import Checkpoint
from activation_server.errors import InputError, one_line
from activation_server.prompts.store import Store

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
        self, root: Path, max_bytes: int, checkpoints: list[Checkpoint], hooks: list[str], dtype: str, center: bool
    ) -> None:
        self._root = root.expanduser()
        self._checkpoints = checkpoints
        self._hooks = hooks
        self._settings = {"hooks": sorted(hooks), "dtype": dtype, "center": center}
        try:
            _check_folders_differ(checkpoints)
            self._store = Store(self._root, max_bytes)
            with self._store.lock:
                self._store.make_room(0)  # The limit may have been lowered.
        except (GetActivationsError, OSError) as error:
            fault = f"The prompt cache {str(root)!r} cannot be used"
            if not _may_pass(error):
                raise InputError(f"{fault}: {one_line(error)}") from error
            log.warning("%s just now: %s. Until that is mended, prompts run but are not kept.", fault, one_line(error))

    def get(self, prompt: Prompt, compute: Callable[[np.ndarray], torch.Tensor]) -> torch.Tensor:
        """float32 [positions, sites, d_model] on the CPU, not scaled.

        `compute` gives the same from the token ids. It is called only if some model has no entry, and without the lock.
        """
        try:
            hash = text_hash(prompt.text)
        except GetActivationsError as error:
            raise InputError(str(error)) from error
        records = [self._record(checkpoint, prompt, hash) for checkpoint in self._checkpoints]
        found = [self._load(record) for record in records]  # [positions, hooks, d_model] for each model.
        if any(acts is None for acts in found):
            computed = compute(prompt.token_ids).to("cpu", torch.float32).split(len(self._hooks), dim=1)
            for index, (record, acts) in enumerate(zip(records, computed, strict=True)):
                if found[index] is None:
                    found[index] = acts
                    self._save(record, acts)
        return torch.cat([acts for acts in found if acts is not None], dim=1)

    def _record(self, checkpoint: Checkpoint, prompt: Prompt, hash: str) -> dict[str, Any]:
        """The whole of `prompt.json`."""
        stamp = {"format": FORMAT, "model": checkpoint.label, "weights": checkpoint.identity, **self._settings}
        return {
            "text": prompt.text,
            "hash": hash,
            "tokens": prompt.tokens,
            "n_tokens": len(prompt.token_ids),
            STAMP: stamp | {"token_ids": prompt.token_ids.tolist()},
        }

    def _load(self, record: dict[str, Any]) -> torch.Tensor | None:
        with contextlib.suppress(GetActivationsError, OSError), self._store.lock:
            folder = entry_folder(self._root, record[STAMP]["model"], record["hash"])
            stored = read_prompt(folder)
            if all(stored.get(key) == value for key, value in record.items()):
                arrays = read_archive(folder, stored)
                self._store.touch(folder)
                return torch.from_numpy(np.stack([arrays[hook][0] for hook in self._hooks], axis=1))
        return None

    def _save(self, record: dict[str, Any], acts: torch.Tensor) -> None:
        archive = io.BytesIO()
        arrays: dict[str, Any] = {hook: acts[None, :, index].numpy() for index, hook in enumerate(self._hooks)}
        np.savez(archive, **arrays)
        prompt = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")
        try:
            with self._store.lock:
                folder = entry_folder(self._root, record[STAMP]["model"], record["hash"])
                if not self._store.may_replace(folder):
                    log.warning("A prompt was not cached, because %r was written by something else.", str(folder))
                elif not self._store.put(folder, prompt, archive.getvalue()):
                    log.warning("A prompt of %d tokens was not cached: it is larger than the cache.", len(acts))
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
