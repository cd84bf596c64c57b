"""One side of `ceiling.py`. It runs on today's source or the release's, whichever is on the path.

Each line of standard input names a config file. A trainer takes a turn on that config's server, and the result is
printed. The server is the real one, but for a stand-in for the GPU that takes no time.
"""

import importlib
import itertools
import json
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

import activation_server
from activation_client import BufferClient
from activation_server import __main__ as command
from activation_server import host_memory
from activation_server.buffer import slots
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.scaling import OUTLIER, Scaler
from activation_server.stream import live

_TURN_SECONDS = 0.4
_ROWS_FOR_AN_OUTLIER = 2000
_PROCESSES = multiprocessing.get_context("fork")  # This process never uses gRPC or torch's threads.


def stand_in_for_the_gpu(config: Any, width: int, counters: Any) -> None:
    """The models and the buffer launch nothing, and a step's rows arrive in one of a few blocks, as if pinned."""
    tokens = config.model_batch_size * config.seq_len
    raw = torch.empty(config.model_batch_size, config.seq_len, width, device="meta")
    scaled, marks = raw.flatten(0, 1).bfloat16(), torch.zeros(2 * tokens, dtype=torch.int32)
    blocks = itertools.cycle([torch.ones(2 * tokens, width, dtype=torch.bfloat16) for _ in range(3)])
    if config.outlier_ratio:
        marks[::_ROWS_FOR_AN_OUTLIER] = OUTLIER

    def exchange(self: Any, move: Any, fresh: Any) -> list[Any]:
        return [len(move.from_slots)]

    def download(rows: int) -> Any:
        counters[:] = counters[0] + 1, time.thread_time()
        arrived = [next(blocks)[:rows], marks[:rows]]
        return lambda: arrived

    Harvester.run = Harvester.run_packed = lambda self, groups: raw[: len(groups)]
    Scaler.scale = Scaler.marks = lambda self, raw: scaled
    slots.Slots._exchange_on_device, slots.download = exchange, download
    live.batches_ahead = lambda device: 2


def serve(config_file: str, announcement: int, counters: Any) -> None:
    make, read = slots.Slots.__init__, live.LiveStream.read

    def read_from_a_gpu(self: Any, start: Any) -> Any:
        stand_in_for_the_gpu(self.config, self.description.layout.width, counters)
        return read(self, start)

    live.LiveStream.read = read_from_a_gpu
    slots.Slots.__init__ = lambda self, n, width, _, **more: make(self, n, width, torch.device("meta"), **more)
    host_memory.usable_bytes = lambda: 1 << 50  # The plan would count the buffer as the host's.
    os.dup2(announcement, sys.stdout.fileno())
    command.main(["serve", config_file, "--port", "0"])


def train(address: str, counters: Any, orders: Connection) -> None:
    with BufferClient(address, device="cpu", dtype=torch.bfloat16, start="beginning") as client:
        while orders.recv():
            resting = counters[0]
            while counters[0] < resting + 12:  # Until what was harvested ahead has been taken.
                client.next()
            began, rows, (steps, seconds) = time.perf_counter(), 0, counters[:]
            while time.perf_counter() - began < _TURN_SECONDS or counters[0] < steps + 4:
                rows += len(client.next())
            rate, (last_step, last_seconds) = rows / (time.perf_counter() - began), counters[:]
            time.sleep(0.15)  # For the window to fill, which would slow the other side's turn.
            orders.send([rate, 1e3 * (last_seconds - seconds) / (last_step - steps)])


def main() -> None:
    assert activation_server.__file__.startswith(sys.argv[1]), activation_server.__file__
    torch.set_num_threads(1)
    for module in ("activation_server.commands.serve", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)  # Once, and not in each server.
    for config_file, turns in itertools.groupby(map(str.strip, sys.stdin)):
        counters, (heard, announcement) = _PROCESSES.Array("d", 2), os.pipe()
        (server := _PROCESSES.Process(target=serve, args=(config_file, announcement, counters), daemon=True)).start()
        os.close(announcement)
        with open(heard) as output:
            address = output.readline().split()[-1]
        orders, own = _PROCESSES.Pipe()
        (trainer := _PROCESSES.Process(target=train, args=(address, counters, own), daemon=True)).start()
        own.close()
        for _ in turns:
            orders.send(True)
            print(json.dumps(orders.recv()), flush=True)
        trainer.kill()
        server.kill()


if __name__ == "__main__":
    main()
