"""Eight trainers, a real server and a relay under random kills and pauses. Every row is compared with an unbroken run.

A timeout is a failure, and so is a long wait that no fault of the server, the relay or the trainer itself explains.
The data comes from a stand-in for the hub. Three trainers read through the relay. Some of the server's lives have only
two passes, so that trainers take turns. The trainers use all three carriers, and the server's direct sockets pass
through a proxy that can stall or cut them. Trainers also evaluate, break out of `sequences()`, and die in either.

The first half of the faults hit the server and the relay too. The second half hit the sockets instead, and spare one
trainer, to see that the memory of long-lived processes stays flat.
"""

import argparse
import collections
import contextlib
import os
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from activation_client import BufferClient
from tests import tiny
from tests.hub import CUT, DROP, Hub, parquet, run_reading_little_ahead
from tests.proxy import Proxy
from tests.servers import Process, eventually, write_config
from tests.soak_trainer import CARRIERS, DEATHS, QUERIES, STALL_TIMEOUT, Trainer, digests

BATCH_SIZES = [256, 64, 100, 128, 333, 500, 777, 1024]
BEHIND_THE_RELAY = {2, 4, 6}  # One for each carrier.
GROWTH_LIMIT = 0.05
LONGEST_WAIT = 30.0
"""Seconds: the server's start, an outage, and then stall_timeout and a refill for each other trainer."""
TRAINER_FAULTS = [
    *("kill a trainer", "pause a trainer", "pause a trainer for long", "start a trainer late"),
    *(*QUERIES, *DEATHS),
]
SOCKET_FAULTS = ["stall a direct socket", "cut a direct socket"]
SERVER_FAULTS = [
    *("kill the server", "stop the server", "pause the server"),
    *("kill the server and its state_dir", "fail the hub, and kill the server and its state_dir"),
    *("kill the relay", "stop the relay", "pause the relay"),
]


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
            "model_batch_size": 8,
            "norm_batches": 2,
            "validation_rows": 256,
            "evaluation": True,
            "epochs": "forever",
            "dtype": "float32",
            "device": "cpu",
            "stall_timeout": STALL_TIMEOUT,
            "state_dir": folder / "state",
        },
    )


def deck(rng, kinds, count):
    """Every kind comes up before any comes up again."""
    return [kind for _ in range(-(-count // len(kinds))) for kind in rng.sample(kinds, len(kinds))][:count]


class Soak:
    """Starts the processes, inflicts the faults, and checks what the trainers were given."""

    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        self.hub = Hub()
        self.config = write_inputs(folder, seed, self.hub)
        self.running = {}
        """The present process of "server", of "relay" and of each trainer."""
        self.ports = {"server": (0, 0), "relay": (0, 0)}
        self.progress = {}
        """For each trainer: its rows, and when they last grew or it last had an excuse."""
        self.longest_wait = 0.0
        self.n_started, self.paused = 0, {}
        self.faults = collections.Counter()
        self.memory = collections.defaultdict(list)

    def run(self, rough, calm, pause):
        """Inflicts two lists of faults, and measures memory during the second. Returns the number of rows compared.

        Raises `AssertionError` on a wrong row or answer, a timeout or a long wait.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            for name in self.ports:
                process = self.start(name)
                self.ports[name] = process.port, int(re.search(r"The data port is \S+:(\d+)", process.stderr)[1])
            self.proxy = stack.enter_context(Proxy(self.ports["server"][1]))
            self.trainers = [self.make_trainer(number, size) for number, size in enumerate(BATCH_SIZES)]
            for trainer in self.trainers:
                self.start(trainer)
            for number, fault in enumerate(rough + calm):
                self.carry_on(self.rng.uniform(0, 2 * pause))
                if is_calm := number >= len(rough):
                    for name, who in (("server", "server"), ("relay", "relay"), ("trainer", self.trainers[0])):
                        self.memory[name].append(psutil.Process(self.running[who].pid).memory_info().rss)
                self.inflict(fault, self.rng.choice(self.trainers[is_calm and fault not in QUERIES :]))
            self.finish()
            return self.compare()

    def close(self):
        self.hub.close()
        for process in self.running.values():
            process.kill()

    def end(self, who):
        """Lets go of its process too, or a long soak would run out of file descriptors."""
        if process := self.running.pop(who, None):
            self.paused.pop(process, None)
            process.kill()
            assert "Traceback" not in process.stderr, process.stderr

    def start(self, who):
        self.end(who)
        self.n_started += 1
        stem = self.folder / f"process-{self.n_started}"
        if isinstance(who, Trainer):
            process = Process(stem, who, target=Trainer.run)
        else:
            port, data_port = self.ports[who]
            flags = ["--port", port, "--data-port", data_port, "--max-passes", self.rng.choice(["auto", 2])]
            relay = ["relay", self.address("server"), "--window-bytes", "4MiB", "--stall-timeout", STALL_TIMEOUT]
            command = relay if who == "relay" else ["serve", self.config]
            arguments = [self.hub.endpoint, self.folder / "cache", *command, *flags]
            process = Process(stem, arguments, target=run_reading_little_ahead)
            self.progress.clear()
        self.running[who] = process
        return process

    def address(self, name):
        return f"127.0.0.1:{self.ports[name][0]}"

    def make_trainer(self, number, batch_size):
        name, proxy_port = ("relay", None) if number in BEHIND_THE_RELAY else ("server", self.proxy.port)
        folder, speed = self.folder / f"trainer-{number}", self.rng.uniform(2000, 8000)
        trainer = Trainer(folder, self.address(name), batch_size, speed, number % len(CARRIERS), proxy_port)
        trainer.create_files()
        return trainer

    def look_after_the_processes(self):
        """Wakes those whose pause is over, restarts trainers that were told to die, and checks every wait."""
        for process in [process for process, wake_at in self.paused.items() if wake_at < time.monotonic()]:
            with contextlib.suppress(ProcessLookupError):  # It was already dying when it was paused.
                process.signal(signal.SIGCONT)
            del self.paused[process]
        for trainer in self.trainers:
            if (process := self.running[trainer]).exit_code == -signal.SIGKILL:
                process = self.start(trainer)
            assert not process.exit_code, f"{trainer.folder.name} ended by itself:\n{process.stderr}"
            feeders = ["server", *["relay"] * (trainer.address == self.address("relay"))]
            is_excused = process.exit_code == 0 or any(self.running[who] in self.paused for who in [trainer, *feeders])
            rows, now = trainer.rows_read(), time.monotonic()
            if rows != self.progress.get(trainer, [None])[0] or is_excused:
                self.progress[trainer] = rows, now
            self.longest_wait = max(self.longest_wait, now - self.progress[trainer][1])
            assert self.longest_wait < LONGEST_WAIT, f"{trainer.folder.name} is locked out:\n{process.stderr}"
        for name in self.ports:
            assert self.running[name].exit_code is None, f"The {name} ended by itself:\n{self.running[name].stderr}"

    def wait_until(self, is_true):
        eventually(lambda: self.look_after_the_processes() or is_true(), 150)

    def rows_read(self):
        return sum(trainer.rows_read() for trainer in self.trainers)

    def carry_on(self, seconds):
        """Waits that long, and until some trainer has had a batch."""
        until, before = time.monotonic() + seconds, self.rows_read()
        self.wait_until(lambda: time.monotonic() > until and self.rows_read() > before)

    def inflict(self, fault, victim):
        self.faults[fault] += 1
        who = next((name for name in self.ports if name in fault), victim)
        if fault in QUERIES | DEATHS:
            victim.order(fault)
        elif fault in SOCKET_FAULTS:
            limit = "stall_at" if fault.startswith("stall") else "cut_at"
            self.wait_until(lambda: getattr(self.proxy, limit) is None)  # The last one of its kind has hit a socket.
            setattr(self.proxy, limit, self.proxy.bytes_down + self.rng.randrange(1 << 18))
        elif fault.startswith("pause"):
            with contextlib.suppress(ProcessLookupError):  # A trainer may just have died as it was told to.
                self.running[who].signal(signal.SIGSTOP)
                longest = STALL_TIMEOUT * (15 if fault.endswith("long") else 3)
                self.paused[self.running[who]] = time.monotonic() + self.rng.uniform(0, longest)
        else:
            self.restart(who, fault)

    def restart(self, who, fault):
        process = self.running[who]
        if fault.startswith("stop"):
            process.signal(signal.SIGCONT)
            self.wait_until(lambda: "listening" in process.stdout)
            process.signal(signal.SIGTERM)
            assert process.wait() == 0, process.stderr
        self.end(who)
        if fault.endswith("state_dir"):
            shutil.rmtree(self.folder / "state", ignore_errors=True)  # The last life may not have made it yet.
        if fault.startswith("fail the hub"):
            self.hub.fail(self.rng.choice([429, 503, DROP, CUT]), self.rng.randint(1, 4), after=self.rng.randrange(20))
        if fault == "start a trainer late":
            (who.folder / "checkpoint.json").unlink(missing_ok=True)
        self.start(who)

    def finish(self):
        """Every trainer must carry out its orders, get more rows than it had prefetched, and exit."""
        self.paused = dict.fromkeys(self.paused, 0)
        self.wait_until(lambda: self.proxy.stall_at is None and self.proxy.cut_at is None)
        (self.folder / "over").touch()
        self.wait_until(lambda: all(self.running[trainer].exit_code == 0 for trainer in self.trainers))
        for who in list(self.running):
            self.end(who)

    def compare(self):
        shutil.rmtree(self.folder / "state")
        self.hub.recover()
        lives = {trainer: trainer.lives() for trainer in self.trainers}
        furthest = max(first + len(rows) for own in lives.values() for first, rows in own)
        with BufferClient(self.start("server").address, dtype=torch.bfloat16, device="cpu") as client:
            unbroken = np.concatenate([digests(client.next_batch()) for _ in range(0, furthest, 256)])
            answers = {name: query(client) for name, query in QUERIES.items()}
        answered = collections.Counter()
        for trainer, own in lives.items():
            covered = 0
            for first, rows in own:
                wrong = np.flatnonzero(rows != unbroken[first : first + len(rows)])
                assert not len(wrong), f"{trainer.folder} differs from the unbroken run at row {first + wrong[0]}"
                assert first <= covered, f"{trainer.folder} has no record of rows {covered} to {first}"
                covered = max(covered, first + len(rows))
            for name, answer in trainer.lines("answers"):
                np.testing.assert_allclose(answer, answers[name], rtol=1e-5, err_msg=f"{trainer.folder}: {name}")
                answered[name] += 1
        assert all(answered[name] >= self.faults[name] for name in QUERIES), f"Only {answered} were answered"
        return self.rows_read()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides the data, speeds and faults (%(default)s)")
    parser.add_argument("--faults", type=int, default=100, help="at least 32 (%(default)s)")
    parser.add_argument("--pause", type=float, default=0.4, help="mean seconds between faults (%(default)s)")
    arguments = parser.parse_args()
    if arguments.faults < 32:
        parser.error("--faults must be at least 32")
    os.environ["OMP_NUM_THREADS"] = "1"  # For the ten processes to come.
    folder, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    print(f"Logs are in {folder}, which is kept only if the soak fails.", flush=True)
    soak, half = Soak(folder, arguments.seed), arguments.faults // 2
    rough = deck(soak.rng, TRAINER_FAULTS + SERVER_FAULTS, arguments.faults - half)
    rows = soak.run(rough, deck(soak.rng, TRAINER_FAULTS + SOCKET_FAULTS, half), arguments.pause)

    print(*(f"{count:4} x {fault}" for fault, count in sorted(soak.faults.items())), sep="\n")
    print(
        f"{rows:,} rows equal the unbroken run's, with no gap, repeat or deadlock ({time.monotonic() - began:.0f} s)."
    )
    print(f"No trainer timed out. The longest wait was {soak.longest_wait:.1f} s.")
    print(f"{soak.hub.failed} requests to the hub failed.")
    has_grown = False
    for name, samples in soak.memory.items():
        quarter = len(samples) // 4  # The first is left out, as windows and allocators are still filling.
        early, late = statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])
        print(f"The {name}'s memory went from {early / 2**20:.0f} to {late / 2**20:.0f} MiB.")
        has_grown |= late > early * (1 + GROWTH_LIMIT)
    if has_grown:
        sys.exit(f"That is more than {GROWTH_LIMIT:.0%} of growth.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
