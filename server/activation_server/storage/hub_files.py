"""Fetches files from the Hugging Face Hub: resolve a commit, download a snapshot, and give libraries the folder.

Libraries never get a hub name, because they hide an outage. `datasets` takes a folder that it could not list for an
empty one, and `transformers` takes a file that it could not fetch for one that the model lacks.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import huggingface_hub
from fsspec.spec import AbstractBufferedFile
from huggingface_hub import constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from activation_server.errors import one_line
from activation_server.progress import ProgressBar
from activation_server.storage import outages, revisions
from activation_server.storage.atomic_write import write_atomically

logger = logging.getLogger(__name__)

T = TypeVar("T")
Kind = Literal["model", "dataset"]

HUB = "the Hugging Face Hub"
NEW_NAME_SECONDS = 30.0
"""How long an outage is waited out for a name that was never fetched, and so may be a mistyped path."""

_SETTINGS_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.py", "*.codes", "vocab.*")
_ANSWER_SECONDS = 10
_READ_SECONDS = 60


def resolve(name: str, revision: str | None, kind: Kind = "model") -> str:
    """The commit that `revision` names. While the hub does not answer, the one that it named last."""
    if revision and revisions.is_commit(revision):
        return revision
    ref = _cache_folder(name, kind) / "refs" / (revision or "main")
    last = ref.read_text().strip() if ref.is_file() else None

    def ask() -> str:
        api = huggingface_hub.HfApi()
        return str(api.repo_info(name, revision=revision, repo_type=kind, timeout=_ANSWER_SECONDS).sha)

    try:
        commit = ask() if last else _patiently(name, kind, ask)
    except Exception as error:  # The hub's errors share no base class.
        if last is None or isinstance(error, RevisionNotFoundError):
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("%r stays at its last commit, %s, because of %s: %s", name, last, HUB, one_line(error))
        return last
    if commit != last:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            ref.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(ref, commit.encode())
    return commit


def download(
    name: str, commit: str, patterns: Sequence[str], kind: Kind = "model", ignored: Sequence[str] = ()
) -> Path:
    """The commit's folder in the hub's cache, with every file that matches. A complete one needs no network."""
    options: dict[str, Any] = {
        "allow_patterns": list(patterns),
        "ignore_patterns": list(ignored),
        "tqdm_class": ProgressBar,
    }
    fetch = partial(huggingface_hub.snapshot_download, name, repo_type=kind, revision=commit, **options)
    return Path(_patiently(name, kind, fetch))


def download_settings(name: str, commit: str) -> Path:
    """A model's config, tokenizer, chat templates and code, without those of checkpoints and exports in subfolders."""
    return download(
        name, commit, _SETTINGS_FILES, ignored=[f"*/{each}" for each in _SETTINGS_FILES if each != "*.jinja"]
    )


def file_sizes(name: str, commit: str) -> dict[str, int]:
    """Every file of a data set, by path. After a `download`, this needs no network."""
    options: dict[str, Any] = {"repo_type": "dataset", "revision": commit}
    entries: Sequence[object]
    try:
        entries = huggingface_hub.get_cached_repo_tree(name, **options)
    except CachedRepoTreeNotFoundError:
        listing = partial(huggingface_hub.HfApi().list_repo_tree, name, recursive=True, **options)
        entries = _patiently(name, "dataset", lambda: list(listing()))
    return {entry.path: entry.size for entry in entries if isinstance(entry, huggingface_hub.RepoFile)}


class RemoteFile(AbstractBufferedFile):
    """A file of a hub data set, read by ranges. Each request waits out an outage, so no reader sees one.

    The hub library's own file system retries unseen and cannot be stopped, so trainers would time out meanwhile.
    """

    def __init__(self, name: str, commit: str, path: str, size: int, reads_ahead: bool) -> None:
        self._url = huggingface_hub.hf_hub_url(name, path, repo_type="dataset", revision=commit)
        super().__init__(None, path, size=size, cache_type="readahead" if reads_ahead else "none")

    def _fetch_range(self, start: int, end: int) -> bytes:
        def attempt() -> bytes:
            headers = {**build_hf_headers(), "Range": f"bytes={start}-{end - 1}"}
            response = huggingface_hub.get_session().get(self._url, headers=headers, timeout=_READ_SECONDS)
            hf_raise_for_status(response)
            return response.content if response.status_code == 206 else response.content[start:end]

        return outages.retry(HUB, attempt)


def _patiently(name: str, kind: Kind, attempt: Callable[[], T]) -> T:
    def with_timeout() -> T:
        huggingface_hub.get_session().timeout = _READ_SECONDS  # A listing would otherwise wait for ever.
        return attempt()

    return outages.retry(HUB, with_timeout, None if _cache_folder(name, kind).is_dir() else NEW_NAME_SECONDS)


def _cache_folder(name: str, kind: Kind) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join([f"{kind}s", *name.split("/")]))
