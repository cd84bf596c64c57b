"""Taking turns, and reporting medians with their spread."""

import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Samples:
    """One value from each round."""

    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __truediv__(self, other: "Samples | float") -> "Samples":
        """Round by round, so that the machine's drift cancels."""
        divisors = other.values if isinstance(other, Samples) else [other] * len(self.values)
        return Samples([a / b for a, b in zip(self.values, divisors, strict=True)])

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({min(self.values):{spec}} to {max(self.values):{spec}})"


def take_turns(contestants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Samples]:
    """After one round to warm up. Each round starts with another contestant."""
    results: dict[str, list[float]] = {name: [] for name in contestants}
    names = list(contestants)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contestants[name]())
            print(f"round {number} of {rounds}, {name}: {results[name][-1]:,.2f}", file=sys.stderr, flush=True)
    return {name: Samples(values[1:]) for name, values in results.items()}


def line(label: str, value: Samples, spec: str, unit: str = "") -> str:
    return f"{label:<58} {value:{spec}} {unit}".rstrip()


def verdict(
    label: str, ratio: Samples, at_least: float | None = None, at_most: float | None = None, spec: str = ".2f"
) -> str:
    if at_least is not None:
        target, met = f"at least {at_least:,g}", ratio.median >= at_least
    else:
        assert at_most is not None
        target, met = f"at most {at_most:{spec}}", ratio.median <= at_most
    return line(label, ratio, spec, f"  {target}: {'met' if met else 'MISSED'}")
