"""Makes the mixer's sequences seekable: a thread appends them to the token log, a little ahead of the readers."""

import atexit
import logging
import threading
from collections import Counter
from concurrent.futures import Future

import numpy as np

from activation_server.errors import InputError
from activation_server.storage import outages
from activation_server.tokens.mixing import Mixer
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.tally import Tally
from activation_server.tokens.token_log import TokenLog

logger = logging.getLogger(__name__)

AHEAD_TOKENS = 2 << 20  # Seconds of a fast GPU's work, to cover a refill of a source's shuffle buffer.
AHEAD_SEQUENCES = 8192
_STEPS_AHEAD = 16
_WAIT_REPORT_SECONDS = 10
_CLOSE_SECONDS = 5


class LoggedSequences:
    """One epoch of sequences, from the token log. Asking for one that is not logged yet waits until it is."""

    def __init__(self, mixer: Mixer, log: TokenLog, seq_len: int) -> None:
        self._mixer, self._log = mixer, log
        if log.state is not None:
            try:
                mixer.restore(log.state)
            except InputError:
                log.close()
                raise
        self._ahead = max(_STEPS_AHEAD, min(AHEAD_SEQUENCES, AHEAD_TOKENS // seq_len))
        self._changed = threading.Condition()
        self._wanted = 0
        self._closed = threading.Event()
        self._arrivals: dict[int, Future[None]] = {}
        self._failure: BaseException | None = None
        self._publish(None)
        self._thread = threading.Thread(target=self._fill, name="tokenizer", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # A daemon thread that is inside native code at exit can abort the process.

    @property
    def known(self) -> int:
        return self._length

    @property
    def is_counted(self) -> bool:
        """Whether the tallies cover the whole epoch."""
        return self._ended

    def pending(self, limit: int) -> Future[None] | None:
        """None if `count(limit)` would not block. Otherwise a future that is done once it would not."""
        if self._length >= limit:
            return None
        with self._changed:
            if self._settled(limit):
                return None
            self._want(limit)
            if limit not in self._arrivals:
                self._arrivals[limit] = Future()
                self._arrivals[limit].set_running_or_notify_cancel()  # Passes share it, so none may cancel it.
            return self._arrivals[limit]

    def count(self, limit: int) -> int:
        with self._changed:
            self._want(limit)
            while not self._changed.wait_for(lambda: self._settled(limit), _WAIT_REPORT_SECONDS):
                if not outages.current():  # An outage has a log of its own.
                    logger.info("Waiting for the data: %d of %d sequences are read.", self._length, limit)
            if self._closed.is_set():
                raise RuntimeError("the corpus is closed")
            if self._length < limit and not self._ended and self._failure is not None:
                if isinstance(self._failure, InputError):
                    raise InputError(str(self._failure)) from self._failure
                raise RuntimeError(f"reading the data failed: {self._failure!r}") from self._failure
            return min(limit, self._length)

    def get(self, index: int) -> TokenSequence:
        if index < 0 or self.count(index + 1) <= index:
            raise IndexError(f"there is no sequence {index}: an epoch has {self._length}")
        return self._log.get(index)

    def lengths(self, start: int, stop: int) -> np.ndarray:
        """Of sequences that are known."""
        return self._log.lengths(start, stop)

    def counts(self) -> dict[str, int]:
        return dict(sum((tally.counts for tally in self._tallies), Counter()))

    def tallies(self) -> list[Tally]:
        return self._tallies

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._closed.set()
            self._wake()
        self._thread.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():  # Else it is stuck in a download, and may still write.
            self._log.close()

    def _want(self, limit: int) -> None:
        if limit > self._wanted:
            self._wanted = limit
            if self._length < limit + self._ahead:
                self._changed.notify_all()

    def _settled(self, limit: int) -> bool:
        return self._length >= limit or self._ended or self._closed.is_set() or self._failure is not None

    def _wake(self) -> None:
        self._changed.notify_all()
        for future in [self._arrivals.pop(limit) for limit in list(self._arrivals) if self._settled(limit)]:
            future.set_result(None)

    def _fill(self) -> None:
        while not self._ended and self._failure is None:
            with self._changed:
                self._changed.wait_for(lambda: self._closed.is_set() or self._length < self._wanted + self._ahead)
                if self._closed.is_set():
                    return
            try:
                with outages.until(self._closed):
                    self._step()
            except BaseException as error:  # A Rust panic is no Exception.
                self._publish(error)
            else:
                self._publish(None)

    def _step(self) -> None:
        sequences: list[TokenSequence] = []
        try:
            while len(sequences) < self._ahead // _STEPS_AHEAD and (sequence := self._mixer.next()):
                sequences.append(sequence)
        finally:  # What came before a fault in the data is still served.
            self._log.append(sequences)
        self._log.commit(self._mixer.state())

    def _publish(self, failure: BaseException | None) -> None:
        with self._changed:
            self._length, self._failure = self._log.length, failure
            self._tallies = self._mixer.tallies()
            self._ended = failure is None and self._mixer.has_ended
            self._wake()
        if self._ended:
            logger.info("An epoch has %d sequences: it ends with %s.", self._length, self._mixer.ending)
