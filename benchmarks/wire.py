"""Ready batches through the real server and client, against a plain socket. Each trainer is a process of its own."""

import collections
import contextlib
import functools
import multiprocessing
import operator
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from activation_client import BufferClient
from benchmarks.measure import Samples, line, take_turns, verdict
from benchmarks.processes import Server, running
from benchmarks.ready_server import BATCH_BYTES, write_recording
from benchmarks.receivers import CARRIERS, from_product, from_socket, trainer

_STEP_SECONDS = 0.5
_PACED_STEPS = 9
_COSTED_BATCHES = 16

_PROCESSES = multiprocessing.get_context("forkserver")  # So that torch is imported once, and not for every turn.
_PROCESSES.set_forkserver_preload([__name__])


def run(rounds: int) -> list[str]:
    with running("benchmarks.ready_server", "product") as server:
        _in_a_process(from_product, server.address, "shared memory")  # Until the window holds every batch.
        return [*_rates(server, rounds), "", *_server_cost(server, rounds), "", *_paced(server)]


def _in_a_process(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with ProcessPoolExecutor(1, _PROCESSES) as pool:
        return pool.submit(function, *arguments, **options).result()


def _rates(server: Server, rounds: int) -> list[str]:
    def turn(*arguments: Any, **options: Any) -> Callable[[], float]:
        return lambda: _in_a_process(*arguments, **options)

    address = server.address
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_recording(folder)
        replay = stack.enter_context(running("activation_server", "serve", "--replay", folder, "--port", 0))
        for _ in range(3):  # Until it reads into memory that it has used before, as it does in a long run.
            _in_a_process(from_product, replay.address, "shared memory")
        plain = stack.enter_context(running("benchmarks.ready_server", "socket"))
        rates = take_turns(
            {
                "plain TCP socket": turn(from_socket, plain.address),
                "direct": turn(from_product, address, "direct"),
                "gRPC": turn(from_product, address, "gRPC"),
                "shared memory": turn(from_product, address, "shared memory"),
                "shared memory, into float32": turn(from_product, address, "shared memory", dtype=torch.float32),
                "replay over shared memory": turn(from_product, replay.address, "shared memory"),
                "gRPC beside a busy Python loop": turn(_beside_a_busy_loop, address, "gRPC", 9),
                "direct beside a busy Python loop": turn(_beside_a_busy_loop, address, "direct", 24),
                "shared memory beside a busy Python loop": turn(_beside_a_busy_loop, address, "shared memory", 24),
            },
            rounds,
        )
    socket, direct, chunks, ring, floats, replay_ring, busy_chunks, busy_direct, _ = rates.values()
    return [
        *(line(name, rate, ".2f", "GB/s") for name, rate in rates.items()),
        line("gRPC against the socket", chunks / socket, ".2f"),
        verdict("direct against the socket", direct / socket, at_least=0.85),
        verdict("direct against gRPC, beside a busy Python loop", busy_direct / busy_chunks, at_least=5),
        verdict("shared memory against the socket", ring / socket, at_least=1.5),
        verdict("replay against ready batches, over shared memory", replay_ring / ring, at_least=0.8),
        verdict("next() in the default float32 against bfloat16", floats / ring, at_least=0.5),
    ]


def _beside_a_busy_loop(address: str, carrier: str, n_batches: int) -> float:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            _python_work(10_000)

    threading.Thread(target=spin).start()
    try:
        return from_product(address, carrier, n_batches)
    finally:
        done.set()


def _python_work(iterations: int) -> None:
    for _ in range(iterations):
        pass


def _server_cost(server: Server, rounds: int) -> list[str]:
    """Other threads run next to no Python, so the event loop's CPU time bounds the time for which the GIL is held."""
    on_the_loop: dict[str, list[float]] = collections.defaultdict(list)

    def seconds_per_gb(name: str, carrier: str, trainers: int) -> float:
        with ProcessPoolExecutor(trainers, _PROCESSES, _join, (_PROCESSES.Barrier(trainers),)) as pool:
            costs = [pool.submit(_cost, server.address, server.process.pid, carrier) for _ in range(trainers)]
            total, loop = costs[0].result() / (trainers * _COSTED_BATCHES * BATCH_BYTES / 1e9)
        on_the_loop[name].append(loop)
        return total

    cases = {f"{carrier}, {n} reading": (carrier, n) for carrier in CARRIERS for n in (1, 4)}
    costs = take_turns({name: functools.partial(seconds_per_gb, name, *case) for name, case in cases.items()}, rounds)
    lines = []
    for name, (carrier, _) in cases.items():
        label, loop = "  of it on the event loop's thread", Samples(on_the_loop[name][1:])
        lines.append(line(f"server CPU, {name}", costs[name], ".2f", "s/GB"))
        lines.append(
            verdict(label, loop, at_most=0.05, spec=".3f") if carrier == "direct" else line(label, loop, ".3f")
        )
    return lines


_together: Any = None


def _join(barrier: Any) -> None:
    """A barrier can reach a process only as that starts."""
    global _together
    _together = barrier


def _cost(address: str, server_pid: int, carrier: str) -> np.ndarray:
    """The server's CPU seconds while all the trainers read: in all, and on the event loop's thread."""
    server = psutil.Process(server_pid)

    def cpu_seconds() -> np.ndarray:
        _together.wait(120)
        time.sleep(0.3)  # Until every trainer's prefetch is full.
        # In nanoseconds, where psutil counts hundredths of a second.
        loop = int(Path(f"/proc/{server_pid}/task/{server_pid}/schedstat").read_text().split()[0]) / 1e9
        seconds = np.array([sum(server.cpu_times()[:2]), loop])
        _together.wait(120)
        return seconds

    with trainer(address, carrier) as client:
        _read(client, 4)
        before = cpu_seconds()
        _read(client, _COSTED_BATCHES)
        return cpu_seconds() - before


def _read(client: BufferClient, n_batches: int) -> None:
    for _ in range(n_batches):
        client.next()


def _paced(server: Server) -> list[str]:
    lines = []
    for carrier in CARRIERS:
        waits, slowdown = _in_a_process(_train, server.address, carrier)
        lines.append(verdict(f"% of a 500 ms step spent in next(), {carrier}", waits, at_most=2))
        lines.append(verdict(f"that step's time against the loop alone, {carrier}", slowdown, at_most=1.1))
    return lines


def _train(address: str, carrier: str) -> tuple[Samples, Samples]:
    """A training loop that never lets go of the GIL by itself, and takes a batch at each step."""
    began = time.perf_counter()
    _python_work(3 * 10**7)
    iterations = int(3 * 10**7 * _STEP_SECONDS / (time.perf_counter() - began))

    def step(client: BufferClient | None) -> tuple[float, float]:
        """Seconds in `next()`, and in all."""
        began = time.perf_counter()
        if client:
            client.next()
        waited = time.perf_counter() - began
        _python_work(iterations)
        return waited, time.perf_counter() - began

    with trainer(address, carrier) as client:
        _read(client, 6)
        time.sleep(_STEP_SECONDS)
        waits = Samples([100 * operator.truediv(*step(client)) for _ in range(_PACED_STEPS)])
        # A turn is one step, because a shared host's speed can halve within seconds.
        turns = {"alone": lambda: step(None)[1], carrier: lambda: step(client)[1]}
        alone, fed = take_turns(turns, _PACED_STEPS).values()
    return waits, fed / alone
