"""Eight trainers and a real server under random kills and pauses. Every row is compared with an unbroken run.

A timeout is a failure, and so is a long wait that no fault of the server or of the trainer itself explains. The data
comes from a stand-in for the hub. Some of the server's lives have only two passes, so that trainers take turns. The
trainers use all three carriers, and the direct sockets pass through a proxy that can stall or cut them.

The first half of the faults hit the server too. The second half hit the sockets instead, and spare one trainer, to see
that the memory of long-lived processes stays flat.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from activation_client import BufferClient
from activation_client.stream import carriers
from tests import tiny
from tests.hub import CUT, DROP, Hub, parquet, run_reading_little_ahead
from tests.proxy import Proxy
from tests.servers import Process, eventually, write_config

BATCH_SIZES = [256, 64, 100, 128, 333, 500, 777, 1024]
STALL_TIMEOUT = 1.0
GROWTH_LIMIT = 0.05
LONGEST_WAIT = 30.0
"""Seconds: the server's start, an outage, and then stall_timeout and a refill for each other trainer."""
TRAINER_FAULTS = ["kill a trainer", "pause a trainer", "pause a trainer for long", "start a trainer late"]
SOCKET_FAULTS = ["stall a direct socket", "cut a direct socket"]
CARRIERS = [{"shared_memory": False}, {}, {"shared_memory": False, "direct": False}]
"""Options for the direct socket, the ring and gRPC."""
SERVER_FAULTS = [
    *("kill the server", "stop the server", "pause the server"),
    *("kill the server and its state_dir", "fail the hub, and kill the server and its state_dir"),
]


def digests(batch):
    """uint64 [rows]: each row's values and labels, mixed."""
    columns = [
        batch.acts.view(torch.int16).flatten(1),
        torch.stack([batch.token_ids, batch.sequence, batch.position], 1),
    ]
    words = torch.cat([column.long() for column in columns], 1).numpy().view(np.uint64)
    return words @ (np.random.default_rng(0).integers(0, 2**63, words.shape[1], np.uint64) * 2 + 1)


@dataclass(frozen=True)
class Trainer:
    """Each life writes its rows' digests to a file named for the row that its checkpoint had reached."""

    folder: Path
    address: str
    batch_size: int
    rows_per_second: float
    carrier: int
    relay_port: int

    def run(self):
        self.reach_the_data_port_through_a_relay()
        checkpoint, goal = self.folder / "checkpoint.json", self.folder.parent / "goal"
        options = {"name": self.folder.name, "batch_size": self.batch_size, **CARRIERS[self.carrier]}
        client = BufferClient(
            self.address, start="beginning", dtype=torch.bfloat16, device="cpu", timeout=20, **options
        )
        row = 0
        if checkpoint.exists():
            row, state = json.loads(checkpoint.read_text())
            client.load_state_dict(state)
        with open(self.folder / f"{row}-{time.monotonic_ns()}.rows", "wb", buffering=0) as record:
            while not (goal.exists() and row >= int(goal.read_text())):
                record.write(digests(client.next_batch()).tobytes())
                row += self.batch_size
                if row // self.batch_size % 5 == 0:
                    write_at_once(checkpoint, json.dumps([row, client.state_dict()]))
                time.sleep(0 if goal.exists() else self.batch_size / self.rows_per_second)

    def reach_the_data_port_through_a_relay(self):
        attach = carriers.attach_direct

        def attach_through_the_relay(offer, host):
            offer.port = self.relay_port
            return attach(offer, host)

        carriers.attach_direct, carriers.STALL_SECONDS = attach_through_the_relay, 2 * STALL_TIMEOUT

    def rows_read(self):
        return sum(count for _, count, _ in self.lives())

    def lives(self):
        """The first row, the row count and the file of each."""
        return [(int(path.name.split("-")[0]), path.stat().st_size // 8, path) for path in self.folder.glob("*.rows")]


def write_at_once(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def write_inputs(folder, seed, hub):
    words, rng = [f"w{number}" for number in range(1000)], random.Random(seed)
    texts = [" ".join(rng.choices(words, k=rng.randrange(1, 60))) for _ in range(300)]
    hub.commit("lab/web", {f"train-{number}.parquet": parquet(texts[number::6], 50) for number in range(6)})
    models = [tiny.random_model(seed=number, hidden_size=256) for number in (0, 1)]
    return write_config(
        folder / "config.toml",
        {
            "models": [tiny.save_model(folder / f"model-{number}", model) for number, model in enumerate(models)],
            "hook_point": "blocks.1.hook_resid_pre",
            "data": ["lab/web"],
            "seq_len": 64,
            "batch_size": 256,
            "buffer_mult": 16,
            "norm_batches": 4,
            "epochs": "forever",
            "dtype": "float32",
            "device": "cpu",
            "stall_timeout": STALL_TIMEOUT,
            "state_dir": folder / "state",
        },
    )


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        self.hub = Hub()
        self.config = write_inputs(folder, seed, self.hub)
        self.progress = {}
        """For each trainer: its rows, and when they last grew or it last had an excuse."""
        self.longest_wait = 0.0
        self.processes, self.paused = [], {}
        self.faults = collections.Counter()
        self.memory = collections.defaultdict(list)

    def run(self, n_faults, pause):
        """Returns the number of rows compared. Raises `AssertionError` on a wrong row, a timeout or a long wait."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            self.server = self.start_server(port=0)
            self.port = self.server.port
            self.data_port = int(re.search(r"The data port is \S+:(\d+)", self.server.stderr)[1])
            self.proxy = stack.enter_context(Proxy(self.data_port))
            self.trainers = [self.make_trainer(number, size) for number, size in enumerate(BATCH_SIZES)]
            self.running = [self.start(trainer, target=Trainer.run) for trainer in self.trainers]
            rough = self.deck(TRAINER_FAULTS + SERVER_FAULTS, n_faults - n_faults // 2)
            for number, fault in enumerate(rough + self.deck(TRAINER_FAULTS + SOCKET_FAULTS, n_faults // 2)):
                self.carry_on(self.rng.uniform(0, 2 * pause))
                if is_calm := number >= len(rough):
                    for name, process in (("server", self.server), ("trainer", self.running[0])):
                        self.memory[name].append(psutil.Process(process.pid).memory_info().rss)
                self.inflict(fault, victim=self.rng.randrange(is_calm, len(self.trainers)))
            return self.compare(self.finish())

    def close(self):
        self.hub.close()
        for process in self.processes:
            process.kill()

    def deck(self, kinds, count):
        """Every kind comes up before any comes up again."""
        return [kind for _ in range(count) for kind in self.rng.sample(kinds, len(kinds))][:count]

    def start(self, arguments, **options):
        self.processes.append(Process(self.folder / f"process-{len(self.processes)}", arguments, **options))
        return self.processes[-1]

    def start_server(self, port, data_port=0):
        flags = ["--port", port, "--data-port", data_port, "--max-passes", self.rng.choice(["auto", 2])]
        arguments = [self.hub.endpoint, self.folder / "cache", "serve", self.config, *flags]
        return self.start(arguments, target=run_reading_little_ahead)

    def make_trainer(self, number, batch_size):
        (folder := self.folder / f"trainer-{number}").mkdir()
        speed = self.rng.uniform(3000, 12_000)
        return Trainer(folder, self.server.address, batch_size, speed, number % len(CARRIERS), self.proxy.port)

    def rows_read(self):
        return sum(trainer.rows_read() for trainer in self.trainers)

    def check_waits(self):
        """Returns the rows read."""
        for trainer, process in zip(self.trainers, self.running, strict=True):
            assert psutil.pid_exists(process.pid), f"{trainer.folder.name} ended by itself:\n{process.stderr}"
            rows, now = trainer.rows_read(), time.monotonic()
            if rows != self.progress.get(trainer, [None])[0] or {process, self.server} & self.paused.keys():
                self.progress[trainer] = rows, now
            self.longest_wait = max(self.longest_wait, now - self.progress[trainer][1])
            assert self.longest_wait < LONGEST_WAIT, f"{trainer.folder.name} is locked out:\n{process.stderr}"
        return sum(rows for rows, _ in self.progress.values())

    def carry_on(self, seconds):
        """Waits that long, and until some trainer has had a batch."""
        until, before = time.monotonic() + seconds, self.rows_read()

        def has_moved():
            for process in [process for process, wake_at in self.paused.items() if wake_at < time.monotonic()]:
                process.signal(signal.SIGCONT)
                del self.paused[process]
            return self.check_waits() > before and time.monotonic() > until

        eventually(has_moved, seconds + 120)

    def inflict(self, fault, victim):
        self.faults[fault] += 1
        if fault in SOCKET_FAULTS:
            limit = "stall_at" if fault.startswith("stall") else "cut_at"
            setattr(self.proxy, limit, self.proxy.bytes_down + self.rng.randrange(1 << 18))
            eventually(lambda: self.carry_on(0) or getattr(self.proxy, limit) is None)  # Until it has hit a socket.
            return
        process = self.running[victim] if fault in TRAINER_FAULTS else self.server
        assert psutil.pid_exists(process.pid), f"a process ended by itself:\n{process.stderr}"
        if fault.startswith("pause"):
            process.signal(signal.SIGSTOP)
            longest = STALL_TIMEOUT * (15 if fault.endswith("long") else 3)
            self.paused[process] = time.monotonic() + self.rng.uniform(0, longest)
            return
        self.paused.pop(process, None)
        if fault == "stop the server":
            process.signal(signal.SIGCONT)
            process.ready().signal(signal.SIGTERM)
            assert process.wait() == 0, process.stderr
        process.kill()
        if fault.endswith("state_dir"):
            shutil.rmtree(self.folder / "state", ignore_errors=True)  # The last life may not have made it yet.
        if fault.startswith("fail the hub"):
            self.hub.fail(self.rng.choice([429, 503, DROP, CUT]), self.rng.randint(1, 4), after=self.rng.randrange(20))
        if fault == "start a trainer late":
            (self.trainers[victim].folder / "checkpoint.json").unlink(missing_ok=True)
        if fault in TRAINER_FAULTS:
            self.running[victim] = self.start(self.trainers[victim], target=Trainer.run)
        else:
            self.server = self.start_server(self.port, self.data_port)
            self.progress.clear()

    def finish(self):
        """Every trainer must get past the furthest row that any has read."""
        for process in self.paused:
            process.signal(signal.SIGCONT)
        goal = 1 + max(first + count for trainer in self.trainers for first, count, _ in trainer.lives())
        write_at_once(self.folder / "goal", str(goal))
        for process in self.running:
            assert process.wait(120 + goal / 1000) == 0, process.stderr
        self.server.kill()
        for process in self.processes:
            assert "Traceback" not in process.stderr, process.stderr
        return goal

    def compare(self, goal):
        shutil.rmtree(self.folder / "state")
        self.hub.recover()
        furthest = max(first + count for trainer in self.trainers for first, count, _ in trainer.lives())
        with BufferClient(self.start_server(port=0).address, dtype=torch.bfloat16, device="cpu") as client:
            unbroken = np.concatenate([digests(client.next_batch()) for _ in range(0, furthest, 256)])
        for trainer in self.trainers:
            covered = 0
            for first, count, path in sorted(trainer.lives()):
                wrong = np.flatnonzero(np.fromfile(path, np.uint64, count) != unbroken[first : first + count])
                assert not len(wrong), f"{path} differs from the unbroken run at row {first + wrong[0]}"
                assert first <= covered, f"{trainer.folder} has no record of rows {covered} to {first}"
                covered = max(covered, first + count)
            assert covered >= goal, f"{trainer.folder} ended at row {covered}, before {goal}"
        return self.rows_read()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides the data, speeds and faults (%(default)s)")
    parser.add_argument("--faults", type=int, default=100, help="at least 18 (%(default)s)")
    parser.add_argument("--pause", type=float, default=1.5, help="mean seconds between faults (%(default)s)")
    arguments = parser.parse_args()
    if arguments.faults < 18:
        parser.error("--faults must be at least 18")
    os.environ["OMP_NUM_THREADS"] = "1"  # For the nine processes to come.
    folder, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    print(f"Logs are in {folder}, which is kept only if the soak fails.", flush=True)
    soak = Soak(folder, arguments.seed)
    rows = soak.run(arguments.faults, arguments.pause)

    print(*(f"{count:4} x {fault}" for fault, count in sorted(soak.faults.items())), sep="\n")
    print(
        f"{rows:,} rows equal the unbroken run's, with no gap, repeat or deadlock ({time.monotonic() - began:.0f} s)."
    )
    print(f"No trainer timed out. The longest wait was {soak.longest_wait:.1f} s.")
    print(f"{soak.hub.failed} requests to the hub failed.")
    for name, samples in soak.memory.items():
        quarter = len(samples) // 4  # The first is left out, as windows and allocators are still filling.
        early, late = statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])
        print(f"The {name}'s memory went from {early / 2**20:.0f} to {late / 2**20:.0f} MiB.")
        if late > early * (1 + GROWTH_LIMIT):
            sys.exit(f"That is more than {GROWTH_LIMIT:.0%} of growth.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
