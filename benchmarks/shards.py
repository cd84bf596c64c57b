"""What a second shard adds, and what the front process costs."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import psutil
import torch

from activation_client import BufferClient
from benchmarks.harvest import MODELS, ROWS, random_tokens, server_arguments
from benchmarks.isolation import is_isolated, isolated
from benchmarks.measure import Samples, line, take_turns, verdict
from benchmarks.processes import Server, Turns, running

_TWO_SHARDS = ("--shards", 2, "--shard-cpus", 1)
_SECONDS = 5


def run(rounds: int) -> list[str]:
    if not is_isolated():
        for name in MODELS:
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
        program = f"from {__name__} import run; print(*run({rounds}), sep='\\n')"
        return subprocess.check_output(isolated([sys.executable, "-c", program]), text=True).splitlines()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "tokens.npy"), random_tokens())
        return [*scaling(folder, rounds), *front_cost(folder, rounds)]


def scaling(folder: str, rounds: int) -> list[str]:
    def turns(shards: int) -> Turns:
        arguments = [*server_arguments(folder), *(_TWO_SHARDS if shards > 1 else ())]
        server = servers.enter_context(running("activation_server", *arguments, prefix=("env", "OMP_NUM_THREADS=1")))
        with BufferClient(server.address, device="cpu") as client:
            client.next()
        return Turns(server, client.state_dict(), settle=2 * shards, timed=4 * shards)

    with contextlib.ExitStack() as servers:
        contestants = {"one one-thread shard": turns(1), "two one-thread shards": turns(2)}
        rates = take_turns(
            {name: functools.partial(each.rows_per_second, 1) for name, each in contestants.items()}, rounds
        )
    one, two = rates.values()
    return [
        *(line(name, rate, ",.0f", "rows/s") for name, rate in rates.items()),
        verdict("two shards against one", two / one, at_least=1.7),
    ]


def front_cost(folder: str, rounds: int) -> list[str]:
    """The hook is at the embeddings, so that rows flow hundreds of times faster, and carrying them would show."""
    delivered: dict[int, list[float]] = {0: [], 1: [], 8: []}

    def percent_of_a_core(server: Server, trainers: int) -> float:
        options = {"device": "cpu", "dtype": torch.bfloat16, "shared_memory": False, "batch_size": 4 * ROWS}
        front, began = psutil.Process(server.process.pid), time.monotonic()

        def train(number: int) -> int:
            with BufferClient(server.address, **options) as client:
                return sum(client.next().nbytes for _ in iter(lambda: time.monotonic() < began + _SECONDS, False))

        front.cpu_percent()
        with ThreadPoolExecutor(max(delivered)) as pool:
            sizes = pool.map(train, range(trainers))
            time.sleep(_SECONDS)
        delivered[trainers].append(sum(sizes) / (time.monotonic() - began) / 1e6)
        return front.cpu_percent()

    arguments = [*server_arguments(folder), "--hook-point", "blocks.0.hook_resid_pre", *_TWO_SHARDS]
    with running("activation_server", *arguments) as server:
        loads = {f"front's CPU, trainers: {n}": functools.partial(percent_of_a_core, server, n) for n in delivered}
        costs = take_turns(loads, rounds)
    idle, _, busiest = costs.values()
    return [
        *(
            line(name, cost, ".1f", f"% of a core, at {Samples(rates[1:]).median:,.0f} MB/s")
            for (name, cost), rates in zip(costs.items(), delivered.values(), strict=True)
        ),
        verdict("front's CPU with eight trainers against none", busiest / idle, at_most=1.5),
    ]
