"""When to log a wait that goes on."""

FIRST_SECONDS = 5.0
EVERY_SECONDS = 30.0


class Reminder:
    """Says when one wait is due to be logged: after `first` seconds, and then once in `every`. It reads no clock."""

    def __init__(self, first: float | None = None, every: float | None = None) -> None:
        self._next = FIRST_SECONDS if first is None else first
        self._every = EVERY_SECONDS if every is None else every

    def is_due(self, waited: float) -> bool:
        """`waited` is the seconds since the wait began."""
        if waited < self._next:
            return False
        self._next = waited + self._every
        return True
