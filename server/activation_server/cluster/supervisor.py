"""The front's view of its shards. Ray keeps them alive; this only asks each how it is, and passes on the factors."""

import concurrent.futures
import contextlib
import logging
import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from activation_client.core.reminder import Reminder
from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.options import ClusterOptions
from activation_server.cluster.placement import leave_ray, place_shards, require_ray
from activation_server.cluster.shard import ShardState
from activation_server.config import Config
from activation_server.errors import InputError, explain
from activation_server.harvest.calibration import Calibration
from activation_server.stream.fingerprint import as_json, differences
from activation_server.stream.interface import Report
from activation_server.transport.access import Access

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
_SILENT_SECONDS = 2.0
_LOG_EVERY_SECONDS = 10.0
_MOST_DEATHS_WHILE_LOADING = 5  # In a row. Ray would restart it for ever, and trainers would take that for progress.


@dataclass
class Member:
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
    """It may be used from any thread."""

    def __init__(self, config: Config, options: ClusterOptions, access: Access) -> None:
        require_ray()
        self.size, self.token = config.shards, access.token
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

    def wait_until_ready(self, report: Report) -> None:
        while waiting := self.waiting():
            self.check()
            report(waiting.reason)
            time.sleep(POLL_SECONDS)

    def epoch_rows(self) -> int:
        asked = [self.call(shard, "epoch_rows", retry=True) for shard in range(self.size)]
        while concurrent.futures.wait(asked, POLL_SECONDS).not_done:
            self.check()
        return sum(outcome(each.result()) for each in asked)

    def call(self, shard: int, method: str, *arguments: Any, retry: bool = False) -> "concurrent.futures.Future[Any]":
        """Pass the result to `outcome`. With `retry`, Ray makes the call again if the shard dies."""
        return self.members[shard].actor.call.options(max_task_retries=-retry).remote(method, *arguments).future()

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
        threading.Event().wait()  # A local Ray would be killed with this thread, before it could be shut down.

    def _poll(self, shard: int, member: Member) -> None:
        if member.asked:
            if not member.asked.done():
                return
            self._take(shard, member, member.asked.result())
        is_ready = member.state.is_ready
        member.asked_at = time.monotonic()
        member.asked = (
            member.actor.exchange.options(max_task_retries=-1)
            .remote(
                None if is_ready else self._calibration, not (shard or self._calibration), member.state.life * is_ready
            )
            .future()
        )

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


def start_for_recorder(
    options: ClusterOptions, resources: contextlib.ExitStack, config: Config, report: Report
) -> Supervisor:
    access = Access(token=secrets.token_hex(), is_private=True)
    supervisor = resources.enter_context(contextlib.closing(Supervisor(config, options, access)))
    supervisor.start()
    supervisor.wait_until_ready(report)
    return supervisor


def outcome(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result
