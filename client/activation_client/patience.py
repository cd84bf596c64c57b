"""The client's clock for one wait."""

import logging
import time

from activation_client.errors import StreamTimeoutError

log = logging.getLogger("activation_client")

POLL_SECONDS = 0.1
_FIRST_LOG_SECONDS = 5.0
_LOG_EVERY_SECONDS = 30.0


class Patience:
    """Says what is being waited for, and raises once `timeout` has passed without progress."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._checked_at = time.monotonic()
        self._stalled = 0.0
        self._next_log = _FIRST_LOG_SECONDS
        self.waited = 0.0

    @property
    def seconds_left(self) -> float:
        return self._timeout - self._stalled

    def check(self, reason: str, progressed: bool, longest_step: float = 1.0) -> None:
        now = time.monotonic()
        # A longer gap means that this process was itself suspended, which is no fault of the server's.
        elapsed = min(now - self._checked_at, longest_step)
        self._checked_at = now
        self.waited += elapsed
        self._stalled = 0.0 if progressed else self._stalled + elapsed
        if self._stalled >= self._timeout:
            raise StreamTimeoutError(f"No progress from {self._address} for {self._timeout:g} s: {reason}")
        if self.waited >= self._next_log:
            self._next_log = self.waited + _LOG_EVERY_SECONDS
            log.warning("Waiting for %s (%.0f s so far): %s", self._address, self.waited, reason)
