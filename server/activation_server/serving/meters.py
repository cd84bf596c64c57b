"""Recent rates, for the status."""

import math
import time

_MEMORY_SECONDS = 10.0


class Meter:
    """A total, and its rate as an exponential average."""

    def __init__(self) -> None:
        self.total = 0.0
        self._recent = 0.0
        self._began_at = self._added_at = time.monotonic()

    def add(self, amount: float) -> None:
        now = time.monotonic()
        self._recent = self._recent * math.exp((self._added_at - now) / _MEMORY_SECONDS) + amount
        self._added_at = now
        self.total += amount

    @property
    def per_second(self) -> float:
        self.add(0)
        span = -_MEMORY_SECONDS * math.expm1((self._began_at - self._added_at) / _MEMORY_SECONDS)
        return self._recent / span if span else 0.0
