"""Waits out failures of the hub or an object store: which errors can pass, the retry loop, and what to say of it."""

import contextlib
import email.utils
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from activation_client.core.reminder import Reminder
from activation_server.errors import InputError, one_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

LIMIT_SECONDS = 12 * 3600

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5
_LONGEST_RETRY_AFTER_SECONDS = 3600
_LOG_SECONDS = 60

# Classes go by name, because the stores' libraries are optional and the hub's has changed its HTTP package.
_TRANSPORT_ERRORS = {
    *("ConnectionError", "TimeoutError", "gaierror", "IncompleteRead"),  # The standard library
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),  # httpx
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
}
_FINAL_ERRORS = {"GaveUp", "OfflineModeIsEnabled"}


class GaveUp(InputError):
    """The wait is over, so no loop further out tries again. It is no `OSError`, which libraries take for "absent"."""


@dataclass(frozen=True)
class _Fault:
    """One failed attempt that may succeed later."""

    summary: str
    retry_after: float = 0.0
    is_rate_limit: bool = False


@dataclass(eq=False)
class _Outage:
    """A run of failed attempts."""

    place: str
    fault: _Fault
    began: float
    reminder: Reminder = field(default_factory=lambda: Reminder(0, _LOG_SECONDS))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def __str__(self) -> str:
        state = "rate-limiting this machine" if self.fault.is_rate_limit else "unreachable"
        return f"{self.place} has been {state} for {_duration(self.seconds)} (last error: {self.fault.summary})"


_lock = threading.Lock()
_outages: list[_Outage] = []
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


def current() -> str | None:
    """A sentence about the longest wait in this process, or None if nothing waits. Any thread may ask."""
    with _lock:
        return f"{_outages[0]}, and the server keeps trying" if _outages else None


@contextlib.contextmanager
def until(stop: threading.Event) -> Iterator[None]:
    """Within this, the thread's retry loops give up as soon as `stop` is set."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


def retry(place: str, attempt: Callable[[], T], limit: float | None = None) -> T:
    """Calls `attempt` until it returns, or raises an error that cannot pass. `place` names what it depends on.

    `limit` shortens the wait to that many seconds, except for a rate limit, which shows that `place` is there.
    """
    outage, pause = None, _FIRST_PAUSE_SECONDS
    try:
        while True:
            try:
                result = attempt()
            except Exception as error:
                if (fault := _fault_of(error)) is None:
                    raise
                outage = outage or _begin(place, fault)
                outage.fault = fault
                seconds = LIMIT_SECONDS if limit is None or fault.is_rate_limit else limit
                _wait(outage, max(pause, fault.retry_after), seconds, error)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                if outage:
                    logger.info("After %s, %s answers again.", _duration(outage.seconds), place)
                return result
    finally:
        if outage:
            with _lock:
                _outages.remove(outage)


def _begin(place: str, fault: _Fault) -> _Outage:
    with _lock:
        _outages.append(_Outage(place, fault, time.monotonic()))
        return _outages[-1]


def _wait(outage: _Outage, pause: float, limit: float, error: Exception) -> None:
    if outage.seconds + pause >= limit:
        raise GaveUp(f"{outage}. Check this machine's network, and start again once it is back.") from error
    if outage.reminder.is_due(outage.seconds):
        logger.warning("Trying again for up to %s: %s.", _duration(limit), outage)
    if (_stop.get() or threading.Event()).wait(pause):
        raise GaveUp(f"{outage}, and the server has stopped trying.") from error


def _fault_of(error: BaseException) -> _Fault | None:
    """The outermost error that is about the network decides. Codecs, pyarrow and our own readers wrap that one."""
    if any(type(link).__name__ in _FINAL_ERRORS or "CERTIFICATE_VERIFY_FAILED" in str(link) for link in _chain(error)):
        return None  # At any depth, because libraries wrap these in connection errors.
    for link in _chain(error):
        names = {kind.__name__ for kind in type(link).__mro__}
        if names & _TRANSPORT_ERRORS or ("ProxyError" in names and str(link).startswith("5")):
            return _Fault(f"{type(link).__name__}: {one_line(link):.200}")
        status, headers = _answer(link)
        if isinstance(status, int) and status >= 400:
            if status not in (408, 429) and status < 500:
                return None
            pause = _retry_after(headers, status)
            asked = f", which asks for a pause of {_duration(pause)}" if pause > 0 else ""
            return _Fault(f"HTTP {status}{asked}", pause, is_rate_limit=status == 429)
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _answer(error: BaseException) -> tuple[object, Mapping[str, str]]:
    """The HTTP status and headers, wherever the error's library keeps them."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        metadata = response.get("ResponseMetadata", {})
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    holder = error if response is None else response
    statuses = (getattr(holder, name, None) for name in ("status_code", "status", "code"))
    return next(filter(None, statuses), None), getattr(holder, "headers", None) or {}


def _retry_after(headers: Mapping[str, str], status: int) -> float:
    """`Retry-After` is a number of seconds, or a date. The hub sends `RateLimit: "api";r=0;t=SECONDS` instead."""
    reset = re.search(r";\s*t=(\d+)", headers.get("ratelimit", "")) if status == 429 else None
    value = headers.get("retry-after") or (reset[1] if reset else "")
    try:
        seconds = int(value) if value.isdigit() else email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0.0
    return min(seconds, _LONGEST_RETRY_AFTER_SECONDS)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
