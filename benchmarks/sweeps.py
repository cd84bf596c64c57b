"""The schedule against two plain policies, on simulated sweeps of eight trainers at the Gemma config's sizes."""

import itertools
import math
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

from benchmarks.simulation import (
    HARVEST_ROWS_PER_SECOND,
    REFILL_ROWS,
    Break,
    Outcome,
    Plain,
    Scheduled,
    Simulation,
    Trainer,
)

N_ROWS = 400_000_000
N_TRAINERS = 8
TARGET = 1.1
NOTEBOOK_TARGET = 1.25
"""In refills."""
NOTEBOOK_ROWS = (10 + 8) * 4096  # Ten batches, and eight more that its client prefetches.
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
    """One sweep's outcomes under the two plain policies and under the schedule."""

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


def _steady_sweep(load: str, n_rows: int) -> tuple[list[Trainer], float]:
    """Seven trainers that start together and never pause, and about how long they take."""
    seconds = n_rows / min(SPEEDS[load], HARVEST_ROWS_PER_SECOND)
    return [Trainer(SPEEDS[load]) for _ in range(N_TRAINERS - 1)], seconds


def _last_to_finish(these: list[Trainer], beside: list[Trainer], max_passes: int, n_rows: int) -> float:
    outcome = Simulation(Scheduled(max_passes), n_rows).run(these + beside)
    return max(outcome.finishing_times[trainer] for trainer in these)


def cost_of_a_late_trainer(load: str, max_passes: int, n_rows: int = N_ROWS) -> float:
    """When the others finish if one starts half a stream late, over when they would if all had waited for it."""
    others, seconds = _steady_sweep(load, n_rows)
    late = replace(others[0], starts_at=seconds / 2)
    waiting = [replace(trainer, starts_at=late.starts_at) for trainer in [*others, late]]
    together = Simulation(Plain([waiting]), n_rows).run(waiting)
    return _last_to_finish(others, [late], max_passes, n_rows) / together.mean_time


def cost_of_a_notebook(load: str, max_passes: int, n_rows: int = N_ROWS) -> float:
    """How many refills later the others finish if a notebook reads ten batches and sits idle.

    That is the worse of two cases: it comes with them, and so shares their pass, or it comes halfway.
    """
    n_rows //= 10  # The cost is paid once, so a longer stream shows no more.
    others, seconds = _steady_sweep(load, n_rows)
    notebooks = [Trainer(math.inf, starts_at, idle_from=NOTEBOOK_ROWS) for starts_at in (0, seconds / 2)]
    worst = max(_last_to_finish(others, [notebook], max_passes, n_rows) for notebook in notebooks)
    return (worst - _last_to_finish(others, [], max_passes, n_rows)) / (REFILL_ROWS / HARVEST_ROWS_PER_SECOND)


LATECOMERS = {
    "half a stream late, against waiting for it": (cost_of_a_late_trainer, TARGET),
    "an idle notebook, in refills": (cost_of_a_notebook, NOTEBOOK_TARGET),
}


def _verdict(label: str, worst: float, target: float) -> str:
    return f"{label}: {worst:.2f}  at most {target}: {'met' if worst <= target else 'MISSED'}"


def _latecomer_lines(pool: ProcessPoolExecutor, n_rows: int) -> list[str]:
    lines = [f"{'What a latecomer costs the others':54}{'a pass each':>12}{'two passes':>12}"]
    for name, (cost, target) in LATECOMERS.items():
        runs = {load: [pool.submit(cost, load, passes, n_rows) for passes in (N_TRAINERS, 2)] for load in SPEEDS}
        costs = {load: [each.result() for each in both] for load, both in runs.items()}
        lines += [f"{name:44}{load:10}{enough:12.2f}{two:12.2f}" for load, (enough, two) in costs.items()]
        lines.append(_verdict(f"worst of {name}", max(map(max, costs.values())), target))
    return lines


def run(rounds: int, n_rows: int = N_ROWS) -> list[str]:
    """There is no clock to disturb it, so one round is enough."""
    cases = list(itertools.product(SWEEPS, SPEEDS))
    with ProcessPoolExecutor() as pool:
        comparisons = list(pool.map(compare, *zip(*cases, strict=True), itertools.repeat(n_rows)))
        latecomers = _latecomer_lines(pool, n_rows)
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
    return [*lines, _verdict("worst with a pass each", worst, TARGET), *latecomers]
