"""A server that is suspended between turns, and the trainers that read from it in each."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from activation_client import BufferClient
from benchmarks.processes import Server, running

WINDOW_BATCHES = 24
_PREFETCHED_BATCHES = 8
_BARRIER_SECONDS = 100


def as_flags(keys: dict[str, Any]) -> list[str]:
    flags = []
    for key, value in keys.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return flags


@contextlib.contextmanager
def serving(keys: dict[str, Any], row_bytes: int, flags: list[str]) -> Iterator[Server]:
    """Its warnings are printed at the end, because one may say that the models could not be compiled."""
    keys = keys | {"port": 0, "window_bytes": WINDOW_BATCHES * keys["batch_size"] * row_bytes}
    with running("activation_server", "serve", *as_flags(keys), *flags) as server:
        yield server
        log = os.pread(server.log.fileno(), 1 << 24, 0).decode(errors="replace")
        for line in log.splitlines():
            if " WARNING " in line:
                print(f"the server warned: {line.partition(' WARNING ')[2]}")


@dataclass(frozen=True)
class Turn:
    address: str
    state: dict[str, Any]
    settle: int
    """More batches than the server can have harvested ahead. They are not timed."""
    seconds: float

    def take(
        self,
        options: dict[str, Any],
        step: Callable[[torch.Tensor], object] = lambda acts: None,
        wait_for_others: Callable[[float], object] = lambda seconds: None,
    ) -> tuple[float, int, dict[str, Any]]:
        """One trainer's rows a second, how many rows it timed, and its state after them."""
        wait_for_others(_BARRIER_SECONDS)
        with BufferClient(self.address, dtype=torch.bfloat16, **options) as client:
            client.load_state_dict(self.state)
            device = client.next().device
            wait_for_others(_BARRIER_SECONDS)
            for _ in range(self.settle):
                step(client.next())
            began, rows = _when_idle(device), 0
            while time.perf_counter() - began < self.seconds or not rows:
                step(acts := client.next())
                rows += len(acts)
            return rows / (_when_idle(device) - began), rows, client.state_dict()


def _when_idle(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Trainers:
    """Each turn's trainers go on from where the last turn's stopped, on the same pass."""

    def __init__(self, server: Server, client: BufferClient, seconds: float) -> None:
        """`client` has read from the server, and is closed here."""
        config = client.info.config
        forward_batches = -(-config["model_batch_size"] * config["seq_len"] // config["batch_size"])
        settle = WINDOW_BATCHES + _PREFETCHED_BATCHES + 2 * forward_batches
        self._server, self._turn = server, Turn(server.address, client.state_dict(), settle, seconds)
        client.close()
        server.send_signal(signal.SIGSTOP)

    def here(self, step: Callable[[torch.Tensor], object] = lambda acts: None, **options: Any) -> float:
        """The rows a second of one trainer, in this process."""
        with self._server.turn():
            return self._finish([self._turn.take(options, step)])

    @contextlib.contextmanager
    def processes(self, most: int) -> Iterator[Callable[..., float]]:
        """Gives a function from a number of trainers, each a process, and their options to their rows a second."""
        context = multiprocessing.get_context("spawn")  # CUDA and gRPC do not survive a fork.
        with context.Manager() as manager, ProcessPoolExecutor(most, context) as pool:

            def rows_per_second(count: int, **options: Any) -> float:
                barrier = manager.Barrier(count)
                with self._server.turn():
                    turns = [pool.submit(_take_together, self._turn, options, barrier) for _ in range(count)]
                    return self._finish([turn.result() for turn in turns])

            yield rows_per_second

    def _finish(self, results: list[tuple[float, int, dict[str, Any]]]) -> float:
        self._turn = replace(self._turn, state=max(results, key=lambda result: result[1])[2])
        return sum(rate for rate, _, _ in results)


def _take_together(turn: Turn, options: dict[str, Any], barrier: Any) -> tuple[float, int, dict[str, Any]]:
    return turn.take(options, wait_for_others=barrier.wait)
