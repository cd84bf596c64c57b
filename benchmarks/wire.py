"""Ready batches through the real server and client, against a plain socket and plain gRPC."""

import collections
import contextlib
import functools
import operator
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from activation_client import BufferClient
from benchmarks.measure import Samples, line, take_turns, verdict
from benchmarks.processes import Server, running
from benchmarks.ready_server import BATCH_BYTES, write_recording
from benchmarks.receivers import from_messages, from_product, from_socket, trainer

CARRIERS = {"gRPC": False, "shared memory": True}
_STEP_SECONDS = 0.5
_PACED_STEPS = 21
_COSTED_BATCHES = 24
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def run(rounds: int) -> list[str]:
    with running("benchmarks.ready_server", "product") as server:
        from_product(server.address, shared_memory=True)  # Until the window holds every batch.
        return [*_rates(server, rounds), "", *_server_cost(server, rounds), "", *_paced(server)]


def _rates(server: Server, rounds: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_recording(folder)
        replay = stack.enter_context(running("activation_server", "serve", "--replay", folder, "--port", 0))
        plain, messages = (stack.enter_context(running("benchmarks.ready_server", k)) for k in ("socket", "message"))
        rates = take_turns(
            {
                "plain TCP socket": lambda: from_socket(plain.address),
                "one protobuf message a batch": lambda: from_messages(messages.address),
                "gRPC": lambda: from_product(server.address, False),
                "gRPC, with the trainer's malloc thresholds raised": lambda: _in_a_tuned_trainer(server),
                "shared memory": lambda: from_product(server.address, True),
                "replay over gRPC": lambda: from_product(replay.address, False),
                "replay over shared memory": lambda: from_product(replay.address, True),
                "gRPC beside a busy Python loop": lambda: _beside_a_busy_loop(server, False),
                "shared memory beside a busy Python loop": lambda: _beside_a_busy_loop(server, True),
            },
            rounds,
        )
    socket, message, chunks, tuned, ring, replay_chunks, replay_ring, *_ = rates.values()
    return [
        *(line(name, rate, ".2f", "GB/s") for name, rate in rates.items()),
        verdict("gRPC against the socket", chunks / socket, at_least=0.65),
        verdict("  with the trainer's malloc thresholds raised", tuned / socket, at_least=0.65),
        verdict("gRPC against one message a batch", chunks / message, at_least=4),
        verdict("shared memory against the socket", ring / socket, at_least=1.5),
        verdict("replay against ready batches, over gRPC", replay_chunks / chunks, at_least=0.8),
        verdict("replay against ready batches, over shared memory", replay_ring / ring, at_least=0.8),
    ]


def _in_a_tuned_trainer(server: Server) -> float:
    program = f"from benchmarks.receivers import from_product; print(from_product({server.address!r}, False))"
    return float(subprocess.check_output([sys.executable, "-c", program], env=os.environ | _KEEP_FREED_MEMORY))


def _beside_a_busy_loop(server: Server, shared_memory: bool) -> float:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            _python_work(10_000)

    threading.Thread(target=spin).start()
    try:
        return from_product(server.address, shared_memory, n_batches=16)
    finally:
        done.set()


def _python_work(iterations: int) -> None:
    for _ in range(iterations):
        pass


def _server_cost(server: Server, rounds: int) -> list[str]:
    """Only the event loop's thread runs Python, so its CPU time bounds the time for which the GIL is held."""
    process = psutil.Process(server.process.pid)
    on_the_loop: dict[str, list[float]] = collections.defaultdict(list)

    def cpu_seconds() -> np.ndarray:
        time.sleep(0.3)  # Until every trainer's prefetch is full.
        (loop,) = [thread for thread in process.threads() if thread.id == process.pid]
        return np.array([sum(process.cpu_times()[:2]), loop.user_time + loop.system_time])

    def seconds_per_gb(name: str, trainers: int, shared_memory: bool) -> float:
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(trainers) as pool:
            clients = [
                stack.enter_context(trainer(server.address, shared_memory=shared_memory)) for _ in range(trainers)
            ]
            list(pool.map(_read, clients, [4] * trainers))
            before = cpu_seconds()
            list(pool.map(_read, clients, [_COSTED_BATCHES] * trainers))
            total, loop = (cpu_seconds() - before) / (trainers * _COSTED_BATCHES * BATCH_BYTES / 1e9)
        on_the_loop[name].append(loop)
        return total

    cases = {f"{carrier}, {n} reading": (n, ring) for carrier, ring in CARRIERS.items() for n in (1, 4, 8)}
    costs = take_turns({name: functools.partial(seconds_per_gb, name, *case) for name, case in cases.items()}, rounds)
    lines = []
    for name, cost in costs.items():
        lines.append(line(f"server CPU, {name}", cost, ".2f", "s/GB"))
        lines.append(line("  of it on the thread that holds the GIL", Samples(on_the_loop[name][1:]), ".2f", "s/GB"))
    for n in (1, 4, 8):
        chunks, ring = (costs[f"{carrier}, {n} reading"] for carrier in CARRIERS)
        lines.append(verdict(f"shared memory's CPU against gRPC's, {n} reading", ring / chunks, at_most=1 / 3))
    return lines


def _read(client: BufferClient, n_batches: int) -> None:
    for _ in range(n_batches):
        client.next()


def _paced(server: Server) -> list[str]:
    """A training loop that never lets go of the GIL by itself, and takes a batch at each step."""
    began = time.perf_counter()
    _python_work(10**8)
    iterations = int(10**8 * _STEP_SECONDS / (time.perf_counter() - began))

    def step(client: BufferClient | None) -> tuple[float, float]:
        """Seconds in `next()`, and in all."""
        began = time.perf_counter()
        if client:
            client.next()
        waited = time.perf_counter() - began
        _python_work(iterations)
        return waited, time.perf_counter() - began

    lines = []
    for carrier, shared_memory in CARRIERS.items():
        with _warm_trainer(server, shared_memory) as client:
            waits = Samples([100 * operator.truediv(*step(client)) for _ in range(_PACED_STEPS)])
        # A turn is one step, because a shared host's speed can halve within seconds.
        with _warm_trainer(server, shared_memory) as client:
            turns = {"alone": lambda: step(None)[1], carrier: lambda client=client: step(client)[1]}
            alone, fed = take_turns(turns, _PACED_STEPS).values()
        lines.append(verdict(f"% of a 500 ms step spent in next(), {carrier}", waits, at_most=2))
        lines.append(verdict(f"that step's time against the loop alone, {carrier}", fed / alone, at_most=1.1))
    return lines


def _warm_trainer(server: Server, shared_memory: bool) -> BufferClient:
    client = trainer(server.address, shared_memory=shared_memory)
    _read(client, 6)
    time.sleep(_STEP_SECONDS)
    return client
