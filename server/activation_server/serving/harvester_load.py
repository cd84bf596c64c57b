"""How much time the harvester has to spare, and what a row costs it. Time is an argument."""

_MEMORY_STEPS = 32


class HarvesterLoad:
    """A GPU goes on working after a step has returned, so a step that follows a rest looks cheaper than it is.

    The cost of a row is therefore taken only from steps that follow others, and every step is charged at least that.
    """

    def __init__(self) -> None:
        self.seconds_per_row = 0.0
        self._seconds = self._rows = 0.0
        self._steps_in_a_row = 0
        self._lap_began_at: float | None = None
        self._charge: float | None = None

    def note_step(self, seconds: float, rows: int) -> None:
        self._steps_in_a_row += 1
        if rows and self._steps_in_a_row > 2:
            self._seconds += seconds - self._seconds / _MEMORY_STEPS
            self._rows += rows - self._rows / _MEMORY_STEPS
            self.seconds_per_row = self._seconds / self._rows
        self._charge = max(seconds, rows * self.seconds_per_row)

    def lap(self, now: float) -> tuple[float, float]:
        """The seconds idle and at work since the last call, with at most one step between. Idle may be negative."""
        elapsed = 0.0 if self._lap_began_at is None else now - self._lap_began_at
        if self._charge is None:
            self._steps_in_a_row = 0
        busy, self._charge, self._lap_began_at = self._charge or 0.0, None, now
        return elapsed - busy, busy
