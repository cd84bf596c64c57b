"""What runs in each Ray actor. Ray builds it afresh after a death, so it keeps nothing that a config cannot give."""

import asyncio
import concurrent.futures
import contextlib
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from activation_server.buffer.assembly import open_stream
from activation_server.buffer.rows import Description, Position, Rows, Step, Trace
from activation_server.buffer.share import Share
from activation_server.cluster.options import ClusterOptions
from activation_server.config import Config
from activation_server.errors import InputError, explain
from activation_server.harvest.calibration import Calibration
from activation_server.logs import log, log_to_stderr
from activation_server.prompts.answering import Conversation
from activation_server.prompts.cache import Prompt
from activation_server.recording.encoding import end_of
from activation_server.recording.recorder import estimate_epoch_rows
from activation_server.serving.access import Access
from activation_server.serving.opening import Served, prompter_of, served_live
from activation_server.serving.requests import Refusal
from activation_server.serving.server import listen
from activation_server.serving.service import StreamService
from activation_server.serving.worker import Worker


@dataclass(frozen=True)
class Assignment:
    config: Config
    shard: int
    options: ClusterOptions
    access: Access | None
    """The front's."""
    front_node: str
    folder: Path
    """The front's working directory, which the config's paths start from."""


@dataclass(frozen=True)
class Report:
    life: str = ""
    """New at every restart."""
    activity: str = "starting"
    is_ready: bool = False
    address: str = ""
    failure: str | None = None
    description: Description | None = None
    calibration: Calibration | None = None


class Shard(ABC):
    def __init__(self, assignment: Assignment) -> None:
        log_to_stderr(f"shard {assignment.shard}: ")
        with contextlib.suppress(OSError):  # Another node need not have it, if the config has no relative path.
            os.chdir(assignment.folder)
        self._assignment = assignment
        self._report = Report(life=uuid.uuid4().hex)
        self._given: concurrent.futures.Future[Calibration | None] = concurrent.futures.Future()
        self._running: asyncio.Task[None] | None = None

    @abstractmethod
    async def _run(self) -> None: ...

    async def exchange(self, calibration: Calibration | None, may_estimate: bool, ready_life: str) -> Report:
        """The front calls this for ever. It brings the calibration that all shards must apply, once there is one.

        The large parts of the report are left out for the life that the front already knows to be ready.
        """
        if not self._given.done() and (calibration or may_estimate):
            self._given.set_result(calibration)
        self._running = self._running or asyncio.create_task(self._run_and_report())
        is_known = self._report.life == ready_life
        return replace(self._report, description=None, calibration=None) if is_known else self._report

    async def call(self, method: str, *arguments: Any) -> Any:
        """Returns an error instead of raising it, because Ray would put a traceback in its message."""
        try:
            return await getattr(self, method)(*arguments)
        except (InputError, IndexError, Refusal) as error:
            return error

    async def _run_and_report(self) -> None:
        try:
            await self._run()
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("Stopped by an unexpected error")
            self._tell(failure=explain(error))

    def _tell(self, **news: Any) -> None:
        self._report = replace(self._report, **news)

    def _open(self, report: Callable[[str], None], buffers: int | None = None) -> Served:
        def say(activity: str) -> None:
            report(activity)
            self._tell(activity=activity)

        def agree(own: Callable[[], Calibration]) -> Calibration:
            say("waiting for the factors of shard 0")
            calibration = self._given.result() or own()
            self._tell(calibration=calibration)
            return calibration

        config, shard = self._assignment.config, self._assignment.shard
        self._live = open_stream(config, say, buffers, shard, agree)
        stream = Share(self._live, shard, config.shards)
        self._tell(description=stream.description, activity="harvesting the validation split")
        return served_live(config, stream, None if shard else prompter_of(config, self._live))


class ServingShard(Shard):
    """An ordinary server over its share, which trainers call directly."""

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._service = StreamService(self._open)

    async def _run(self) -> None:
        import ray

        shard, options, front = self._assignment.shard, self._assignment.options, self._assignment.access
        assert front is not None
        node = ray.util.get_node_ip_address()
        is_with_front = node == self._assignment.front_node

        def ready(port: int) -> None:
            self._tell(is_ready=True, activity="serving", address=options.address_of(shard, port, node, is_with_front))

        access = options.access_of(shard, front, None if is_with_front else node)
        await listen(self._service, access, lambda port, stop: None, ready)

    async def look_up(self, method: str, message: bytes) -> bytes:
        return await self._service.look_up(method, message)

    async def status(self) -> bytes:
        return (await self._service.status()).SerializeToString()


@dataclass(frozen=True)
class Pulled:
    step: Step
    """Without its rows: Ray moves NumPy's arrays without a copy, and not torch's."""
    epoch: int
    labels: np.ndarray
    acts: np.ndarray
    """int16, for bfloat16."""
    end: Position
    dropped: dict[str, int]


class HarvestingShard(Shard):
    """Hands its share to the front, which records it."""

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._worker = Worker("harvest")
        self._opened = asyncio.Event()
        self._steps: Generator[Step, None, None] | None = None
        self._at: Position | None = None

    async def _run(self) -> None:
        self._served = await self._worker.run(self._open, lambda activity: None, 1)
        self._tell(is_ready=True, activity="harvesting")
        self._opened.set()

    async def pull(self, start: Position) -> Pulled | None:
        """The step that follows `start`, or None at the end. Asked again after a restart, it gives the same rows."""
        return await self._when_open(lambda: self._pull(start))

    async def validation(self) -> list[Rows]:
        return await self._when_open(lambda: list(self._served.stream.validation()))

    async def epoch_rows(self) -> int:
        return await self._when_open(lambda: estimate_epoch_rows(self._live))

    async def trace(self, sequence: int) -> Trace:
        await self._opened.wait()
        return await asyncio.to_thread(self._served.stream.trace, sequence)

    async def encode(self, given: str | Conversation | np.ndarray) -> Prompt:
        await self._opened.wait()
        assert self._served.prompter
        return await asyncio.to_thread(self._served.prompter.encode, given)

    async def answer(self, prompt: Prompt) -> torch.Tensor:
        await self._opened.wait()
        assert self._served.prompter
        prompt = replace(prompt, token_ids=prompt.token_ids.copy())  # Ray's arrays are read-only.
        return await asyncio.to_thread(
            self._served.prompter.answer, prompt, lambda job: self._worker.submit(job).result()
        )

    async def _when_open(self, job: Callable[[], Any]) -> Any:
        await self._opened.wait()
        return await self._worker.run(job)

    def _pull(self, start: Position) -> Pulled | None:
        if self._steps is None or start != self._at:
            if self._steps:
                self._steps.close()
            self._steps, self._at = self._served.stream.read(start), start
        for step in self._steps:
            rows = step.rows if step.rows and len(step.rows.labels) else None
            self._at = end_of(rows) if rows else start
            labels, acts = (rows.labels, rows.acts.view(torch.int16).numpy()) if rows else (np.zeros(0), np.zeros(0))
            dropped = self._served.stream.dropped()
            bare = replace(step, rows=None, waits_for=None)  # A future cannot be pickled.
            return Pulled(bare, rows.epoch if rows else 0, labels, acts, self._at, dropped)
        return None
