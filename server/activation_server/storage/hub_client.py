"""The HTTP client under every library that calls the Hugging Face Hub. It waits out an outage a request at a time.

The libraries must not see the failures. `datasets` takes a folder that it could not list for an empty one, and
`transformers` takes a file that it could not fetch for one that the model lacks. Either would change the stream.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from activation_server.storage import outages

HUB = "the Hugging Face Hub"

_TIMEOUTS = {"connect": 10, "read": 60, "write": 60, "pool": 60}  # For requests that would otherwise wait for ever.
_MODEL_FILE = re.compile(
    r"/(?!api/|datasets/)(?P<name>[^/]+(/[^/]+)?)/resolve/(?P<revision>[^/]+)/(?P<file>[^?]+)(\?.*)?"
)
_MODEL_QUERY = re.compile(r"/api/models/(?P<name>[^/?]+(/[^/?]+)??)(/(tree|revision)/.*|\?.*)?")

_waits: ContextVar[bool] = ContextVar("waits", default=True)


@functools.cache
def install() -> None:
    hooks = huggingface_hub.get_session().event_hooks  # They are what enforces HF_HUB_OFFLINE.
    huggingface_hub.set_client_factory(lambda: _Client(event_hooks=hooks, follow_redirects=True, timeout=None))


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """For a caller that has a copy to fall back on: the thread's requests raise `GaveUp` at the first failure."""
    token = _waits.set(False)
    try:
        yield
    finally:
        _waits.reset(token)


class _Client(httpx.Client):
    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        url, endpoint = str(request.url), constants.ENDPOINT.rstrip("/")
        # Downloads go to other hosts too. What else goes there, such as a download counter, is optional.
        if not url.startswith(endpoint + "/") and not options.get("stream"):
            return super().send(request, **options)
        given = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {kind: given.get(kind) or seconds for kind, seconds in _TIMEOUTS.items()}
        fall_back = _fallback(url.removeprefix(endpoint), request)
        attempt = functools.partial(self._attempt, request, options)
        if fall_back is None:
            return outages.retry(HUB, attempt)
        try:
            return attempt()
        except Exception as error:
            if not outages.can_pass(error):
                raise
            return fall_back(error)

    def _attempt(self, request: httpx.Request, options: dict[str, Any]) -> httpx.Response:
        response = super().send(request, **options)
        if outages.status_can_pass(response.status_code):
            response.close()
            response.raise_for_status()
        return response


def _fallback(path: str, request: httpx.Request) -> Callable[[Exception], httpx.Response] | None:
    """What to do instead of waiting. A model that is in the cache must start while the hub is down."""

    def give_up(error: Exception) -> httpx.Response:
        raise outages.GaveUp(f"{HUB} is unreachable") from error

    def use_cache(error: Exception) -> httpx.Response:  # On this error the libraries turn to the cache at once.
        raise OfflineModeIsEnabled(f"{HUB} is unreachable") from error

    def report_absent(error: Exception) -> httpx.Response:
        return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"}, request=request)

    if not _waits.get():
        return give_up
    file = _MODEL_FILE.fullmatch(path)
    model = file or _MODEL_QUERY.fullmatch(path)
    if not model or not _was_cached(constants.HF_HUB_CACHE, model["name"]):
        return None
    if not file:
        return use_cache
    name, revision, filename = (unquote(file[part]) for part in ("name", "revision", "file"))
    cached = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
    if isinstance(cached, str):
        return use_cache
    return report_absent if cached is not None or _is_unlisted(name, revision, filename) else None


@functools.cache
def _was_cached(cache: str, name: str) -> bool:
    """As of the first request about it. A model that this process is still downloading has no copy to fall back on."""
    return Path(cache, "--".join(["models", *name.split("/")]), "snapshots").is_dir()


def _is_unlisted(name: str, revision: str, filename: str) -> bool:
    """`hf download` leaves a list of the repository's files, and no record of each optional file that it lacks."""
    try:
        return all(file.path != filename for file in huggingface_hub.get_cached_repo_tree(name, revision=revision))
    except Exception:  # There is no list.
        return False
