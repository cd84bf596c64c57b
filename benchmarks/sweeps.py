"""The schedule against two plain policies, on simulated sweeps of eight trainers at the Gemma config's sizes."""

import itertools
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from benchmarks.simulation import Break, Outcome, Plain, Scheduled, Simulation, Trainer

N_ROWS = 400_000_000
N_TRAINERS = 8
TARGET = 1.1
ROWS_BETWEEN_PAUSES = 20_000_000
ROWS_BETWEEN_PREEMPTIONS = 100_000_000
ROWS_BETWEEN_CHECKPOINTS = 10_000_000
SECONDS_BETWEEN_STARTS = 600
SPEEDS = {"room": 10_000, "some room": 40_000, "no room": 150_000}
"""A typical trainer's rows a second, by what that leaves of the harvester's 100,000 when there are eight."""


def _seconds(rng: random.Random) -> float:
    """From 10 s to 5 min, as often under a minute as over."""
    return 10 * 30 ** rng.random()


def _pauses(rng: random.Random, n_rows: int) -> tuple[Break, ...]:
    return tuple(Break(rng.randrange(n_rows), _seconds(rng)) for _ in range(n_rows // ROWS_BETWEEN_PAUSES))


def _equal(rng: random.Random, speed: float, n_rows: int, number: int) -> Trainer:
    return Trainer(speed, breaks=_pauses(rng, n_rows))


def _evaluating(rng: random.Random, speed: float, n_rows: int, number: int) -> Trainer:
    rows = range(ROWS_BETWEEN_PAUSES, n_rows, ROWS_BETWEEN_PAUSES)
    return Trainer(speed, breaks=tuple(Break(row, _seconds(rng)) for row in rows))


def _spread(rng: random.Random, speed: float, n_rows: int, number: int) -> Trainer:
    return Trainer(2 * speed / 10 ** (number / (N_TRAINERS - 1)))


def _one_slow(rng: random.Random, speed: float, n_rows: int, number: int) -> Trainer:
    return Trainer(speed if number else speed / 10, breaks=_pauses(rng, n_rows))


def _queued(rng: random.Random, speed: float, n_rows: int, number: int) -> Trainer:
    return Trainer(speed, starts_at=(number + rng.random()) * SECONDS_BETWEEN_STARTS * n_rows / N_ROWS)


def _preempted(rng: random.Random, speed: float, n_rows: int, number: int) -> Trainer:
    rows = [rng.randrange(n_rows) for _ in range(max(1, n_rows // ROWS_BETWEEN_PREEMPTIONS))]
    return Trainer(speed, breaks=tuple(Break(row, _seconds(rng), row % ROWS_BETWEEN_CHECKPOINTS) for row in rows))


def _ranked(rng: random.Random, speed: float, n_rows: int, number: int) -> Trainer:
    ranks = 4 if number < 2 else 1
    return Trainer(speed * ranks**0.5, ranks=ranks, breaks=_pauses(rng, n_rows))


SWEEPS: dict[str, Callable[[random.Random, float, int, int], Trainer]] = {
    "equal, pausing at random": _equal,
    "equal, pausing at the same rows": _evaluating,
    "speeds spread over ten times": _spread,
    "one ten times slower, pausing": _one_slow,
    "started from a job queue": _queued,
    "pre-empted": _preempted,
    "two jobs of four ranks, pausing": _ranked,
}


@dataclass(frozen=True)
class Comparison:
    lockstep: Outcome
    own_passes: Outcome
    enough_passes: Outcome
    two_passes: Outcome

    def ratio(self, outcome: Outcome) -> float:
        """Its mean finishing time over that of the better plain policy."""
        return outcome.mean_time / min(self.lockstep.mean_time, self.own_passes.mean_time)


def compare(sweep: str, load: str, n_rows: int = N_ROWS, seed: int = 0) -> Comparison:
    rng = random.Random(f"{sweep} {seed}")
    trainers = [SWEEPS[sweep](rng, SPEEDS[load], n_rows, number) for number in range(N_TRAINERS)]
    servers = [Plain([trainers]), Plain([[each] for each in trainers]), Scheduled(N_TRAINERS), Scheduled(2)]
    return Comparison(*(Simulation(server, n_rows).run(trainers) for server in servers))


def run(rounds: int, n_rows: int = N_ROWS) -> list[str]:
    """There is no clock to disturb it, so one round is enough."""
    cases = list(itertools.product(SWEEPS, SPEEDS))
    with ProcessPoolExecutor() as pool:
        comparisons = list(pool.map(compare, *zip(*cases, strict=True), itertools.repeat(n_rows)))
    worst = max(each.ratio(each.enough_passes) for each in comparisons)
    lines = [
        "Mean finishing times of the plain policies. Then, for the schedule with a pass for each trainer and with two:",
        "its time over the better of those, rows harvested over rows in the stream, and the longest wait.",
        f"{'':44}{'lockstep':>9}{'own pass':>10}{'a pass each':>21}{'two passes':>21}",
    ]
    for (sweep, load), each in zip(cases, comparisons, strict=True):
        plain = "".join(f"{outcome.mean_time / 3600:8.2f} h" for outcome in (each.lockstep, each.own_passes))
        ours = "".join(
            f"{each.ratio(outcome):9.2f}{outcome.harvested_rows / n_rows:6.2f}{outcome.longest_wait:4.0f} s"
            for outcome in (each.enough_passes, each.two_passes)
        )
        lines.append(f"{sweep:33}{load:10}{plain}{ours}")
    return [*lines, f"worst with a pass each: {worst:.2f}  at most {TARGET}: {'met' if worst <= TARGET else 'MISSED'}"]
