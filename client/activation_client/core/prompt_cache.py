"""Reads the prompt cache with no server. It has pattern-lens's layout:

    <root>/<model>/prompts/<hash>/prompt.json
    <root>/<model>/prompts/<hash>/activations.npz
    <root>/.activation-server/                       a lock, and a running total of the size

`text_hash` gives <hash>, and `model_folder` gives <model> from the model's name in `info.sites`. The archive maps each
hook's name to a float32 `[1, positions, width]`, which is not scaled, and is centred if the config is. `prompt.json`
has `text`, `hash`, `tokens` and `n_tokens`, and under `activation_server` the `format` and what the entry was made
from: `model`, `weights` (the commit, or a digest of the files), `hooks`, `dtype`, `center` and `token_ids`.

An entry is reused only if all of those are the same. Each file appears whole or not at all. Other tools' entries and
figures, and entries of a later format, are never reused, replaced, evicted or counted towards the size.
"""

import base64
import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from activation_client.errors import ActivationError

FORMAT = 1
PROMPT_FILE = "prompt.json"
ARCHIVE_FILE = "activations.npz"
STAMP = "activation_server"
"""The key of `prompt.json` that marks an entry as ours, and says what it was made from."""

_HASH = re.compile(r"[A-Za-z0-9_-]{1,128}")
_MAX_NAME_BYTES = 255


class GetActivationsError(ActivationError, ValueError):
    """A cached prompt cannot be loaded: the request is wrong, or the entry is damaged."""


class ActivationsMissingError(GetActivationsError, FileNotFoundError):
    """The cache has no entry for this model and prompt."""


class ActivationsMismatchError(GetActivationsError):
    """The entry is of another text or hash."""


def load_activations(
    model_name: str,
    prompt: Mapping[str, Any],
    save_path: str | os.PathLike[str],
    return_fmt: Literal["torch", "numpy"] = "torch",
) -> tuple[Path, dict[str, Any]]:
    """The archive's path, and for each hook name a raw float32 `[1, positions, width]`.

    Args:
        model_name: As in `info.sites`, with its revision or adapter if it has one. Or its folder's name.
        prompt: Has `text`, and perhaps `hash`.
        save_path: The cache's root.
        return_fmt: Tensors, or NumPy arrays.
    """
    if return_fmt not in ("torch", "numpy"):
        raise GetActivationsError(f"return_fmt must be 'torch' or 'numpy', not {return_fmt!r}.")
    if not isinstance(prompt, Mapping) or not isinstance(prompt.get("text"), str):
        raise GetActivationsError(f"prompt must be a dict whose 'text' is a string, not {prompt!r:.80}.")
    wanted = {"text": prompt["text"], "hash": prompt["hash"] if "hash" in prompt else text_hash(prompt["text"])}
    folder = entry_folder(Path(save_path).expanduser(), model_name, wanted["hash"])
    stored = read_prompt(folder)
    for key, value in wanted.items():
        if stored[key] != value:
            raise ActivationsMismatchError(
                f"{str(folder / PROMPT_FILE)!r} has the {key} {stored[key]!r:.200}, and the prompt has {value!r:.200}."
            )
    arrays = read_archive(folder, stored)
    if return_fmt == "numpy":
        return folder / ARCHIVE_FILE, arrays
    try:
        return folder / ARCHIVE_FILE, {hook: torch.from_numpy(array) for hook, array in arrays.items()}
    except (TypeError, ValueError) as error:
        raise _damaged(folder / ARCHIVE_FILE, error) from error


def text_hash(text: str) -> str:
    try:
        digest = hashlib.md5(text.encode(), usedforsecurity=False).digest()
    except UnicodeEncodeError as error:
        raise GetActivationsError(f"The text is not valid Unicode: {error}.") from error
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def model_folder(model_name: str) -> str:
    if not isinstance(model_name, str) or not model_name.strip(".") or not model_name.isprintable():
        raise GetActivationsError(f"The model name {model_name!r:.200} cannot name a folder of the cache.")
    name = re.sub(r"[/\\]", "-", model_name)
    if len(name.encode()) > _MAX_NAME_BYTES:  # A local model and its adapter can have long paths.
        return name.encode()[:200].decode(errors="ignore") + "-" + text_hash(name)
    return name


def entry_folder(root: Path, model_name: str, hash: str) -> Path:
    if not isinstance(hash, str) or not _HASH.fullmatch(hash):
        raise GetActivationsError(f"The hash {hash!r:.200} is not URL-safe base64 without padding.")
    folder = root / model_folder(model_name) / "prompts" / hash
    inside = Path(os.path.realpath(root))
    for path in (folder, folder / PROMPT_FILE, folder / ARCHIVE_FILE):
        if not Path(os.path.realpath(path)).is_relative_to(inside):
            raise GetActivationsError(f"{str(path)!r} is behind a link that leads out of {str(root)!r}.")
    return folder


def read_prompt(folder: Path) -> dict[str, Any]:
    path = folder / PROMPT_FILE
    data = _read(path)
    try:
        stored = json.loads(data)
        if not (isinstance(stored, dict) and {"text", "hash"} <= stored.keys()):
            raise ValueError("it has no text or no hash")
        if not isinstance(stored.get(STAMP, {}), dict):
            raise ValueError(f"{STAMP} is not an object")
    except (RecursionError, ValueError) as error:
        raise _damaged(path, error) from error
    return stored


def read_archive(folder: Path, stored: dict[str, Any]) -> dict[str, np.ndarray]:
    """`stored` is the entry's `read_prompt`."""
    path, stamp = folder / ARCHIVE_FILE, stored.get(STAMP)
    if stamp and stamp.get("format") != FORMAT:
        raise GetActivationsError(
            f"{str(folder)!r} has format {stamp.get('format')!r}, and this version reads {FORMAT}. Upgrade."
        )
    data = _read(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Each member is read whole before it is parsed, because only then is its CRC checked.
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False)
                for name in archive.namelist()
            }
        if not arrays or (stamp and sorted(arrays) != stamp["hooks"]):
            raise ValueError(f"its hooks are {sorted(arrays)}")
        for hook, array in arrays.items():
            if stamp and (array.dtype != np.float32 or array.shape[:-1] != (1, stored["n_tokens"])):
                raise ValueError(f"{hook} is {array.dtype} {list(array.shape)}, for {stored['n_tokens']} tokens")
    except Exception as error:  # zipfile, zlib and NumPy raise a dozen kinds between them.
        raise _damaged(path, error) from error
    return arrays


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ActivationsMissingError(f"The prompt is not in the cache: there is no {str(path)!r}.") from error
    except OSError as error:
        raise GetActivationsError(f"{str(path)!r} cannot be read: {error.strerror}.") from error


def _damaged(path: Path, error: Exception) -> GetActivationsError:
    return GetActivationsError(f"{str(path)!r} is damaged: {str(error).rstrip('.')}.")
