"""Ready batches through the real server and client, against a plain socket and plain gRPC."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.measure import Samples, line, take_turns, verdict
from benchmarks.processes import Server, running
from benchmarks.ready_server import BATCH_BYTES, N_BATCHES, write_recording
from benchmarks.receivers import from_messages, from_product, from_socket, trainer

CARRIERS = {"gRPC": False, "shared memory": True}
_STEP_SECONDS = 0.5
_PACED_STEPS = 6
_GIL_SAMPLES_PER_SECOND = 200


def run(rounds: int) -> list[str]:
    with running("benchmarks.ready_server", "product") as server:
        from_product(server.address, shared_memory=True)  # Until the window holds every batch.
        return [*_rates(server, rounds), "", *_server_cost(server, min(rounds, 3)), "", *_paced(server, min(rounds, 3))]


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
                "shared memory": lambda: from_product(server.address, True),
                "replay over gRPC": lambda: from_product(replay.address, False),
                "replay over shared memory": lambda: from_product(replay.address, True),
                "gRPC beside a busy Python loop": lambda: _beside_a_busy_loop(server, False),
                "shared memory beside a busy Python loop": lambda: _beside_a_busy_loop(server, True),
            },
            rounds,
        )
    socket, message, chunks, ring, replay_chunks, replay_ring, *_ = rates.values()
    return [
        *(line(name, rate, ".2f", "GB/s") for name, rate in rates.items()),
        verdict("gRPC against the socket", chunks / socket, at_least=0.65),
        verdict("gRPC against one message a batch", chunks / message, at_least=4),
        verdict("shared memory against the socket", ring / socket, at_least=1.5),
        verdict("replay against ready batches, over gRPC", replay_chunks / chunks, at_least=0.8),
        verdict("replay against ready batches, over shared memory", replay_ring / ring, at_least=0.8),
    ]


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
    process = psutil.Process(server.process.pid)

    def send(trainers: int, shared_memory: bool) -> float:
        """Returns the GB sent. Each trainer reads the whole stream."""
        with ThreadPoolExecutor(trainers) as pool:
            list(pool.map(from_product, [server.address] * trainers, [shared_memory] * trainers))
        return trainers * N_BATCHES * BATCH_BYTES / 1e9

    def cpu_seconds_per_gb(trainers: int, shared_memory: bool) -> float:
        before = sum(process.cpu_times()[:2])
        sent = send(trainers, shared_memory)
        return (sum(process.cpu_times()[:2]) - before) / sent

    costs = take_turns(
        {
            f"server CPU, {carrier}, {trainers} reading": lambda n=trainers, ring=ring: cpu_seconds_per_gb(n, ring)
            for carrier, ring in CARRIERS.items()
            for trainers in (1, 4, 8)
        },
        rounds,
    )
    lines = [line(name, cost, ".2f", "s/GB") for name, cost in costs.items()]
    for trainers in (1, 4, 8):
        chunks, ring = (costs[f"server CPU, {carrier}, {trainers} reading"] for carrier in CARRIERS)
        lines.append(verdict(f"shared memory's CPU against gRPC's, {trainers} reading", ring / chunks, at_most=1 / 3))
    for carrier, shared_memory in CARRIERS.items():
        for trainers in (1, 4, 8):
            with _GilSampler(server.process.pid) as sampler:
                sent = sum(send(trainers, shared_memory) for _ in range(8 // trainers))
            held = (
                "not measured: py-spy may not attach"
                if sampler.seconds is None
                else f"{sampler.seconds / sent:.3f} s/GB"
            )
            lines.append(f"{f'server holds the GIL, {carrier}, {trainers} reading':<58} {held}")
    return lines


class _GilSampler:
    """Wall-clock seconds for which a process held the GIL, including any for which it lost its core meanwhile."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.seconds: float | None = None

    def __enter__(self) -> "_GilSampler":
        self._folder = tempfile.TemporaryDirectory()
        self._out = Path(self._folder.name, "stacks")
        options = f"record --gil --idle --nonblocking --format raw --rate {_GIL_SAMPLES_PER_SECOND} --pid {self._pid}"
        command = [Path(sys.executable).with_name("py-spy"), *options.split(), "--output", self._out]
        self._spy = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        time.sleep(0.5)
        return self

    def __exit__(self, *exception: object) -> None:
        self._spy.send_signal(signal.SIGINT)
        if self._spy.wait() == 0 and self._out.exists():
            samples = sum(int(stack.rpartition(" ")[2]) for stack in self._out.read_text().splitlines())
            self.seconds = samples / _GIL_SAMPLES_PER_SECOND
        self._folder.cleanup()


def _paced(server: Server, rounds: int) -> list[str]:
    """A training loop that never lets go of the GIL by itself, and takes a batch at each step."""
    began = time.perf_counter()
    _python_work(10**7)
    iterations = int(10**7 * _STEP_SECONDS / (time.perf_counter() - began))
    waits: dict[str, list[float]] = {carrier: [] for carrier in CARRIERS}

    def step_seconds(carrier: str | None) -> float:
        with trainer(server.address, shared_memory=CARRIERS.get(carrier or "", False)) as client:
            if carrier:
                for _ in range(8):
                    client.next()
                time.sleep(_STEP_SECONDS)
            waited, began = 0.0, time.perf_counter()
            for _ in range(_PACED_STEPS):
                asked = time.perf_counter()
                if carrier:
                    client.next()
                waited += time.perf_counter() - asked
                _python_work(iterations)
            elapsed = time.perf_counter() - began
        if carrier:
            waits[carrier].append(100 * waited / elapsed)
        return elapsed / _PACED_STEPS

    steps = take_turns(
        {"alone": lambda: step_seconds(None)} | {c: lambda c=c: step_seconds(c) for c in CARRIERS}, rounds
    )
    lines = []
    for carrier in CARRIERS:
        lines.append(verdict(f"% of a 500 ms step spent in next(), {carrier}", Samples(waits[carrier][1:]), at_most=2))
        lines.append(
            verdict(f"that step's time against the loop alone, {carrier}", steps[carrier] / steps["alone"], at_most=1.1)
        )
    return lines
