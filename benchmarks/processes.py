"""Servers for the benchmarks, each a real process on loopback."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import psutil
import torch

from activation_client import BufferClient


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[str]
    address: str
    log: IO[str]

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Outside its turns it is suspended, so that it neither slows a rival nor builds up a lead."""
        self.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.send_signal(signal.SIGSTOP)

    def send_signal(self, number: int) -> None:
        """To its shards too. Ray's own processes are left running, or it would take its node for dead."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        for process in (self.process, *(child for child in children if child.name().startswith("ray::Serving"))):
            process.send_signal(number)


@contextlib.contextmanager
def running(module: str, *arguments: object, prefix: tuple[str, ...] = ()) -> Iterator[Server]:
    """`python -m module`, which must print `listening on ADDRESS`."""
    command = [*prefix, sys.executable, "-m", module, *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout
            if not (announcement := process.stdout.readline()):
                raise RuntimeError(f"{module} did not start")
            yield Server(process, announcement.split()[-1], log)
        except BaseException:
            log.seek(0)
            print(log.read()[-4000:], f"The exit status of {module}: {process.poll()}", sep="\n", file=sys.stderr)
            raise
        finally:
            children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for each in (process, *children):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


class Turns:
    """Turns on a live server. Each turn's trainers go on from where the last turn's stopped, on the same pass."""

    def __init__(self, server: Server, state: dict[str, Any], settle: int, timed: int) -> None:
        """`settle` batches must be more than the server can have harvested ahead."""
        self._server, self._state, self._settle, self._timed = server, state, settle, timed
        server.send_signal(signal.SIGSTOP)

    def rows_per_second(self, trainers: int, **options: Any) -> float:
        """Delivered to all together, timed from one batch's arrival to another's."""
        together = threading.Barrier(trainers)

        def train(number: int) -> tuple[float, dict[str, Any]]:
            with BufferClient(self._server.address, **{"device": "cpu", "dtype": torch.bfloat16} | options) as client:
                client.load_state_dict(self._state)
                client.next()
                together.wait()
                for _ in range(self._settle - 1):
                    client.next()
                began = time.perf_counter()
                rows = sum(len(client.next()) for _ in range(self._timed))
                return rows / (time.perf_counter() - began), client.state_dict()

        with self._server.turn(), ThreadPoolExecutor(trainers) as pool:
            rates, states = zip(*pool.map(train, range(trainers)), strict=True)
        self._state = states[0]
        return sum(rates)
