"""Carries out the schedule: harvests on the worker's thread while the event loop serves."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from activation_server import host_memory
from activation_server.config import ServingConfig
from activation_server.errors import UpstreamError
from activation_server.sharing.meters import Meter
from activation_server.sharing.passes import Cursor, Pass, Policy
from activation_server.sharing.row_counts import RowCounts
from activation_server.sharing.schedule import Schedule
from activation_server.sharing.window import Window
from activation_server.stream.interface import Step, Stream
from activation_server.stream.rows import BEGINNING, PositionError
from activation_server.units import format_bytes
from activation_server.worker import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassLimit:
    """How many passes may be open at once, given the host's memory."""

    planned: int
    """This many are in the memory plan, and can always be had."""
    most: int
    pass_bytes: int = 1
    """The host memory that each pass beyond the planned ones takes."""

    def further_bytes(self, passes: int) -> int:
        return max(0, passes - self.planned) * self.pass_bytes

    def now(self, open_passes: int) -> int:
        """The limit at this moment. Other programs may have taken the memory that was free at the start."""
        if self.most == self.planned:
            return self.most
        return min(self.most, max(self.planned, open_passes + host_memory.free_bytes() // (2 * self.pass_bytes)))


def pass_limit(config: ServingConfig, pass_bytes: int, ceiling: int, spare_bytes: float) -> PassLimit:
    """The limit for a config. Further passes may take half of the host memory that the plan leaves."""
    planned = config.planned_passes
    if config.max_passes != "auto":
        return PassLimit(planned, planned)
    further = int(spare_bytes // 2 // pass_bytes)
    most = min(ceiling, planned + further)
    size = format_bytes(pass_bytes)
    log.info(
        "Up to %d passes. Each after the first %d takes %s of host memory while it is needed.", most, planned, size
    )
    return PassLimit(planned, most, pass_bytes)


_IDLE_SECONDS = 0.1  # How late a stalled trainer may be detached.
_MEMORY_CHECK_SECONDS = 1.0
_STUCK_SECONDS = 1.0


@dataclass
class _Harvest:
    steps: Generator[Step, None, None]
    latest: Step


class HarvestLoop:
    """The loop that harvests: it runs one step of the pass that the schedule picks, and puts the rows in its window.

    Steps run on the worker's thread, one at a time, so that thread's other jobs wait for one step at most. A pass whose
    step would block on a download is suspended, and the others go on.
    """

    def __init__(self, stream: Stream, policy: Policy, limit: PassLimit, worker: Worker) -> None:
        self.stream = stream
        self.validation = Window(BEGINNING)
        self.schedule = Schedule(policy, limit.planned)
        self.harvested_rows = Meter()
        self.row_counts = RowCounts()
        self.steps_done = 0
        self.is_stepping = False
        self.refusals: dict[Cursor, Exception] = {}
        self._worker = worker
        self.pass_limit = limit
        self._limit_checked_at = -math.inf
        self._detached: set[Cursor] = set()
        self._harvests: dict[Pass, _Harvest] = {}
        self._wanted = asyncio.Event()
        self._stepped = asyncio.Event()

    async def harvest_validation(self) -> None:
        self.validation.extend(await self._worker.run(lambda: list(self.stream.validation())))

    def latest_step(self, pass_: Pass) -> Step:
        return self._harvests[pass_].latest if pass_ in self._harvests else Step("starting to fill the buffer")

    def is_stuck(self, pass_: Pass) -> bool:
        """Whether the pass has been waiting for something other than the harvester for more than a moment."""
        return pass_.is_suspended and time.monotonic() - pass_.stepped_at > _STUCK_SECONDS

    def wake(self) -> None:
        """Makes the loop ask the schedule again, as when a cursor has moved and there may be room to harvest."""
        self._wanted.set()

    async def wait_for_step(self, seconds: float) -> None:
        await wait_at_most(seconds, self._stepped)

    async def run(self) -> None:
        """Ends only by raising what the harvest raised."""
        while True:
            self._wanted.clear()
            if (now := time.monotonic()) - self._limit_checked_at >= _MEMORY_CHECK_SECONDS:
                self._limit_checked_at = now
                self.schedule.max_passes = self.pass_limit.now(len(self.schedule.passes))
            pass_ = self.schedule.next_to_harvest(now)
            self._log_detached()
            # Buffers are freed before another is made, so that there are never more than max_passes.
            for retired in self._harvests.keys() - self._passes_in_use():
                await self._worker.run(self._harvests.pop(retired).steps.close)
            if pass_ is None:
                await wait_at_most(_IDLE_SECONDS, self._wanted)
            else:
                await self._step(pass_)
                self._stepped.set()
                self._stepped.clear()

    def _passes_in_use(self) -> set[Pass]:
        """Over a link, a vacant pass keeps only its window. If a trainer comes, it reads on from there."""
        return {pass_ for pass_ in self.schedule.passes if pass_.cursors or not self.schedule.policy.reads_link}

    def _log_detached(self) -> None:
        detached = {cursor for cursor in self.schedule.cursors if cursor.detached}
        for cursor in detached - self._detached:
            log.warning("Trainer %r has stopped reading. The others go on without it.", cursor.name)
        self._detached = detached

    async def _step(self, pass_: Pass) -> None:
        if pass_ not in self._harvests:
            names = ", ".join(repr(cursor.name) for cursor in pass_.cursors[:8]) or "the first trainer"
            log.info("Starting a pass at row %s, for %s", f"{pass_.window.end.row:,}", names)
            self._harvests[pass_] = _Harvest(self.stream.read(pass_.window.end), self.latest_step(pass_))
        harvest = self._harvests[pass_]
        self.is_stepping = True
        try:
            step = await self._worker.run(next, harvest.steps, None)
        except (PositionError, UpstreamError) as error:
            log.warning("A pass cannot go on: %s", error)
            refusal = type(error)(str(error))  # Without the frames, which hold the pass's memory.
            # If it has served, its origin is not at fault, and its trainers would meet the same error in another pass.
            refused = [cursor for cursor in pass_.cursors if pass_.has_served or cursor.position == pass_.origin]
            self.refusals.update(dict.fromkeys(refused, refusal))
            for cursor in self.refusals.keys() & set(self.schedule.cursors):
                self.schedule.leave(cursor)
            if pass_ in self.schedule.passes:
                self.schedule.retire(pass_)
            return
        finally:
            self.is_stepping = False
        rows, link_seconds = (step.harvested_rows, step.link_seconds) if step else (0, None)
        runs = [step.rows] if step and step.rows else []
        for run in runs:
            self.row_counts.add(run, after=pass_.window.end)
        if step is None and not pass_.is_filling:
            self.row_counts.end_at(pass_.window.end)
        self.schedule.finish_step(pass_, runs, rows, time.monotonic(), link_seconds)
        if step is None:
            pass_.window.finished = True
            if self.schedule.policy.reads_link:
                del self._harvests[pass_]
            harvest.latest = Step("finished")
            log.info("A pass has reached the end of the stream, at row %s", f"{pass_.window.end.row:,}")
        else:
            harvest.latest = replace(step, rows=None)
            self.harvested_rows.add(step.harvested_rows)
        if step and step.waits_for:
            self._suspend(pass_, step.waits_for)
        else:
            self.steps_done += 1

    def _suspend(self, pass_: Pass, until: Future[Any]) -> None:
        def resume() -> None:
            pass_.is_suspended = False
            self.wake()

        def resume_soon(_: Future[Any]) -> None:
            with contextlib.suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(resume)

        loop, pass_.is_suspended = asyncio.get_running_loop(), True
        until.add_done_callback(resume_soon)


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
