"""Recent rates: of rows and waits for the status, and of the harvester's work for the schedule."""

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


_MEMORY_STEPS = 32


class HarvesterLoad:
    """A measure of how long the harvester works and rests, and of what a row costs.

    A GPU goes on working after a step has returned, so a step that follows a rest looks cheaper than it is. The cost
    of a row is therefore taken only from steps that follow others, and every step is charged at least that.
    """

    def __init__(self) -> None:
        self.seconds_per_row = 0.0
        self._seconds = self._rows = 0.0
        self._steps_in_a_row = 0
        self._lap_began_at: float | None = None
        self._charge: float | None = None

    def add_step(self, seconds: float, rows: int) -> None:
        self._steps_in_a_row += 1
        if rows and self._steps_in_a_row > 2:
            self._add_cost(seconds, rows)
        self._charge = max(seconds, rows * self.seconds_per_row)

    def add_link_step(self, seconds: float, rows: int) -> None:
        """A link's time is measured as the rows cross it, so it needs no estimate."""
        if rows:
            self._add_cost(seconds, rows)
        self._charge = seconds

    def _add_cost(self, seconds: float, rows: int) -> None:
        self._seconds += seconds - self._seconds / _MEMORY_STEPS
        self._rows += rows - self._rows / _MEMORY_STEPS
        self.seconds_per_row = self._seconds / self._rows

    def lap(self, now: float) -> tuple[float, float]:
        """The seconds idle and at work since the last call, with at most one step between. Idle may be negative."""
        elapsed = 0.0 if self._lap_began_at is None else now - self._lap_began_at
        if self._charge is None:
            self._steps_in_a_row = 0
        busy, self._charge, self._lap_began_at = self._charge or 0.0, None, now
        return elapsed - busy, busy
