"""Gets a prompt's raw activations from disk, or else computes and keeps them."""

import contextlib
import errno
import io
import itertools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from activation_client.core.layout import RowLayout
from activation_client.core.prompt_cache import (
    FORMAT,
    STAMP,
    GetActivationsError,
    entry_folder,
    model_folder,
    read_archive,
    read_prompt,
    text_hash,
)
from activation_server.errors import InputError, one_line
from activation_server.harvest.plan import sites_of
from activation_server.models.checkpoints import Checkpoint
from activation_server.queries.cache_files import CacheFiles
from activation_server.queries.prompt_reader import EncodedPrompt

log = logging.getLogger(__name__)


class PromptCache:
    """Prompts' activations on disk, for use from any thread.

    A full disk, or any fault once the cache is open, costs a warning and never an answer.
    """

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
            self._files.close_folders()
            with self._files.lock:
                self._files.make_room(0)  # The limit may have been lowered.
        except (GetActivationsError, OSError) as error:
            fault = f"The prompt cache {str(root)!r} cannot be used"
            if not _may_pass(error):
                raise InputError(f"{fault}: {one_line(error)}") from error
            log.warning("%s just now: %s. Until that is mended, prompts run but are not kept.", fault, one_line(error))

    def get(self, prompt: EncodedPrompt, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """float32 [positions, width] on the CPU, not scaled. Each model's values are at its own positions.

        `compute` gives the same. It is called only if some model has no entry, and without the lock.
        """
        own_prompts = itertools.cycle([prompt, *prompt.others])
        # A model that is listed twice, with other hooks, has one entry for them all.
        sites = [(checkpoint.label, hook) for checkpoint, hook in sites_of(self._checkpoints)]
        records = {
            each.label: self._record(each, {hook for label, hook in sites if label == each.label}, own)
            for each, own in zip(self._checkpoints, own_prompts, strict=False)
        }
        found = {label: self._load(record) for label, record in records.items()}
        if missing := [label for label, arrays in found.items() if not arrays]:
            computed = self._layout.split(compute().to("cpu", torch.float32).numpy())
            for (label, hook), values in zip(sites, computed, strict=True):
                if label in missing:
                    found[label][hook] = values[None, : records[label]["n_tokens"]]
            for label in missing:
                self._save(records[label], found[label])
        acts = np.zeros((prompt.sequence.length, self._layout.width), np.float32)
        for (label, hook), site in zip(sites, self._layout.split(acts), strict=True):
            site[: records[label]["n_tokens"]] = found[label][hook][0]
        return torch.from_numpy(acts)

    def _record(self, checkpoint: Checkpoint, hooks: set[str], prompt: EncodedPrompt) -> dict[str, Any]:
        """The whole of `prompt.json`."""
        try:
            hash = text_hash(prompt.text)
        except GetActivationsError as error:
            raise InputError(str(error)) from error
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
            # Releases differ in how they spell the tokens, and the stamp has their ids.
            if all(stored.get(key) == value for key, value in record.items() if key != "tokens"):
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
