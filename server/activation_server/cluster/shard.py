"""What runs in each Ray actor. Ray builds it afresh after a death, so it keeps nothing that a config cannot give."""

import asyncio
import concurrent.futures
import contextlib
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.options import ClusterOptions
from activation_server.config import Config
from activation_server.errors import InputError, explain
from activation_server.harvest.calibration import Calibration
from activation_server.logging_setup import log, log_to_stderr
from activation_server.recording.recorder import estimate_epoch_rows
from activation_server.rpc.methods import Responses
from activation_server.rpc.requests import Query
from activation_server.rpc.server import listen
from activation_server.rpc.service import Served, StreamService
from activation_server.startup import open_shard
from activation_server.stream.interface import Report
from activation_server.stream.rows import PositionError
from activation_server.transport.access import Access
from activation_server.transport.refusal import Refusal


@dataclass(frozen=True)
class Assignment:
    """All that a shard needs to start, or to start again."""

    config: Config
    shard: int
    options: ClusterOptions
    access: Access
    """The front's."""
    front_node: str
    folder: Path
    """The front's working directory, which the config's paths start from."""


@dataclass(frozen=True)
class ShardState:
    """What a shard tells the front about itself."""

    life: str = ""
    """New at every restart."""
    activity: str = "starting"
    is_ready: bool = False
    address: str = ""
    failure: str | None = None
    fingerprint: dict[str, Any] | None = None
    calibration: Calibration | None = None


class ServingShard:
    """An ordinary server over its part of the stream, which trainers call directly."""

    def __init__(self, assignment: Assignment) -> None:
        log_to_stderr(f"shard {assignment.shard}: ")
        with contextlib.suppress(OSError):  # Another node need not have it, if the config has no relative path.
            os.chdir(assignment.folder)
        self._assignment = assignment
        self._state = ShardState(life=uuid.uuid4().hex)
        self._given: concurrent.futures.Future[Calibration | None] = concurrent.futures.Future()
        self._running: asyncio.Task[None] | None = None
        self._service = StreamService(self._open)

    async def exchange(self, calibration: Calibration | None, may_estimate: bool, ready_life: str) -> ShardState:
        """The front calls this for ever. It brings the calibration that all shards must apply, once there is one.

        The large parts of the state are left out for the life that the front already knows to be ready.
        """
        if not self._given.done() and (calibration or may_estimate):
            self._given.set_result(calibration)
        self._running = self._running or asyncio.create_task(self._run_and_tell())
        is_known = self._state.life == ready_life
        return replace(self._state, fingerprint=None, calibration=None) if is_known else self._state

    async def _run_and_tell(self) -> None:
        try:
            await self._run()
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("Stopped by an unexpected error")
            self._tell(failure=explain(error))

    def _tell(self, **news: Any) -> None:
        self._state = replace(self._state, **news)

    def _open(self, report: Report) -> Served:
        def say(activity: str) -> None:
            report(activity)
            self._tell(activity=activity)

        def agree(estimate: Callable[[], Calibration]) -> Calibration:
            say("waiting for the factors of shard 0")
            calibration = self._given.result() or estimate()
            self._tell(calibration=calibration)
            return calibration

        own = self._assignment
        on_one_host = not own.options.ray_address
        served, self._live = open_shard(own.config, say, own.shard, agree, own.access.is_private, on_one_host)
        self._tell(fingerprint=served.stream.description.fingerprint, activity="harvesting the validation split")
        return served

    async def _run(self) -> None:
        import ray

        shard, options, front = self._assignment.shard, self._assignment.options, self._assignment.access
        node = ray.util.get_node_ip_address()
        is_with_front = node == self._assignment.front_node

        def ready(port: int) -> None:
            self._tell(is_ready=True, activity="serving", address=options.address_of(shard, port, node, is_with_front))

        access = options.access_of(shard, front, None if is_with_front else node)
        await listen(self._service, access, lambda port, stop: None, ready)

    async def answer(self, query: Query) -> Responses:
        """Yields an error instead of raising it, because Ray would put a traceback in its message."""
        try:
            async with contextlib.aclosing(self._service.answer_within_memory(query)) as responses:
                async for response in responses:
                    yield response
        except (InputError, PositionError, Refusal) as error:
            yield error

    async def status(self) -> pb.GetStatusResponse:
        return await self._service.status()

    async def epoch_rows(self) -> int | InputError:
        while not self._state.is_ready:  # Ray makes this call again after a restart.
            await asyncio.sleep(0.1)
        try:
            return await asyncio.to_thread(estimate_epoch_rows, self._live)
        except InputError as error:
            return error
