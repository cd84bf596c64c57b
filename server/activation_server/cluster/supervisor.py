"""The front's view of its shards. Ray keeps them alive; this only asks each how it is, and passes on the factors."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from activation_client.core.reminder import Reminder
from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.options import ClusterOptions
from activation_server.cluster.placement import leave_ray, place_shards
from activation_server.cluster.shard import ShardState
from activation_server.config import Config
from activation_server.errors import InputError, explain
from activation_server.harvest.calibration import Calibration
from activation_server.rpc.methods import Responses
from activation_server.rpc.requests import Query
from activation_server.stream.fingerprint import as_json, differences
from activation_server.transport.access import Access

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
_SILENT_SECONDS = 2.0
_LOG_EVERY_SECONDS = 10.0
_RETRIED = {"max_task_retries": -1}  # Ray makes the call again whenever the shard dies.
_MOST_DEATHS_WHILE_LOADING = 5  # In a row. Ray would restart it for ever, and trainers would take that for progress.


@dataclass
class Member:
    """One shard's Ray actor, and what the front last heard from it."""

    actor: Any
    state: ShardState = field(default_factory=ShardState)
    restarts: int = 0
    deaths_while_loading: int = 0
    asked: "concurrent.futures.Future[ShardState] | None" = None
    asked_at: float = 0.0

    @property
    def is_silent(self) -> bool:
        return not self.state.life or time.monotonic() - self.asked_at > _SILENT_SECONDS


class Supervisor:
    """Starts the shards, and keeps asking each how it is. Any thread may use it."""

    def __init__(self, config: Config, options: ClusterOptions, access: Access) -> None:
        self.size = config.shards
        self.members: list[Member] = []
        self._fingerprint: dict[str, Any] | None = None
        self._calibration: Calibration | None = None
        self._failure: str | None = None
        self._needs = ""
        self._closed = False
        self._thread = threading.Thread(
            target=self._run, args=(config, options, access), name="supervisor", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        leave_ray()

    def check(self) -> None:
        if self._failure:
            raise InputError(self._failure)

    def activity(self, shard: int) -> str:
        member = self.members[shard]
        if member.is_silent:
            return f"not answering: Ray is starting it, or has nowhere to put its {self._needs}"
        return member.state.activity

    def waiting(self, shard: int | None = None) -> pb.Waiting | None:
        """Why that shard, or by default any, cannot be used."""
        if not self.members:
            return pb.Waiting(reason="waiting for Ray", healthy=False)
        asked = range(self.size) if shard is None else [shard]
        silent = [number for number in asked if self.members[number].is_silent]
        for number in silent or [number for number in asked if not self.members[number].state.is_ready]:
            return pb.Waiting(reason=f"shard {number} is {self.activity(number)}", healthy=not silent)
        return None

    def addresses(self) -> list[str]:
        return [member.state.address for member in self.members]

    def epoch_rows(self) -> int:
        asked = [member.actor.epoch_rows.options(**_RETRIED).remote().future() for member in self.members]
        while concurrent.futures.wait(asked, POLL_SECONDS).not_done:
            self.check()
        return sum(_outcome(each.result()) for each in asked)

    async def status(self, shard: int) -> pb.GetStatusResponse:
        from ray.exceptions import RayActorError

        try:
            # Shielded, because Ray's thread fails if it finds its future cancelled.
            return await asyncio.shield(asyncio.wrap_future(self.members[shard].actor.status.remote().future()))
        except RayActorError:
            return pb.GetStatusResponse(state="not answering")

    async def answer(self, shard: int, query: Query) -> Responses:
        """The shard's own `Service.answer_within_memory`."""
        import ray

        responses = self.members[shard].actor.answer.remote(query)
        try:
            async for reference in responses:
                yield _outcome(await asyncio.shield(asyncio.wrap_future(reference.future())))
        except ray.exceptions.RayActorError:
            yield query.response(waiting=pb.Waiting(reason=f"shard {shard} is restarting"))
        finally:
            ray.cancel(responses)

    def _run(self, config: Config, options: ClusterOptions, access: Access) -> None:
        try:
            actors, self._needs = place_shards(config, options, access)
            log.info("Asked Ray for %d shards, each with %s.", self.size, self._needs)
            self.members = [Member(actor) for actor in actors]
            began, reminder = time.monotonic(), Reminder(_LOG_EVERY_SECONDS, _LOG_EVERY_SECONDS)
            while not self._closed:
                for shard, member in enumerate(self.members):
                    self._poll(shard, member)
                if (waiting := self.waiting()) and reminder.is_due(time.monotonic() - began):
                    log.info("Waiting: %s", waiting.reason)
                time.sleep(POLL_SECONDS)
        except BaseException as error:
            self._failure = explain(error)

    def _poll(self, shard: int, member: Member) -> None:
        if member.asked:
            if not member.asked.done():
                return
            self._take(shard, member, member.asked.result())
        calibration, ready_life = (None, member.state.life) if member.state.is_ready else (self._calibration, "")
        may_estimate = shard == 0 and self._calibration is None
        member.asked_at = time.monotonic()
        member.asked = member.actor.exchange.options(**_RETRIED).remote(calibration, may_estimate, ready_life).future()

    def _take(self, shard: int, member: Member, state: ShardState) -> None:
        before = member.state
        if state.failure:
            raise InputError(f"Shard {shard}: {state.failure}")
        if before.life not in ("", state.life):
            member.restarts += 1
            member.deaths_while_loading = 0 if before.is_ready else member.deaths_while_loading + 1
            log.warning("Shard %d died while %s, and Ray has restarted it.", shard, before.activity)
            if member.deaths_while_loading == _MOST_DEATHS_WHILE_LOADING:
                raise InputError(
                    f"Shard {shard} has died {_MOST_DEATHS_WHILE_LOADING} times in a row before it was ready, last "
                    f"while {before.activity}. The usual cause is too little host memory for all the shards."
                )
        self._calibration = self._calibration or state.calibration
        if state.fingerprint:
            self._fingerprint = self._fingerprint or state.fingerprint
            if changes := differences(as_json(self._fingerprint), as_json(state.fingerprint)):
                raise InputError(
                    f"Shard {shard} finds other content than the first to start did: {changes} Every node must have "
                    "the same files, and a hub repository that changes must be pinned by revision."
                )
        if state.is_ready and state.fingerprint:
            log.info("Shard %d is ready at %s.", shard, state.address)
        member.state = state


def _outcome(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result
