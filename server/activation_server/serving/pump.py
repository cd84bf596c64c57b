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

from activation_server.buffer.rows import BEGINNING, PositionError, Step, Stream
from activation_server.serving.meters import Meter
from activation_server.serving.opening import Served
from activation_server.serving.passes import Cursor, Pass
from activation_server.serving.schedule import Schedule
from activation_server.serving.slabs import Slab, cut_slabs
from activation_server.serving.window import Window
from activation_server.serving.worker import Worker

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1  # How late a stalled trainer may be detached.
_MEMORY_CHECK_SECONDS = 1.0
_STUCK_SECONDS = 1.0


@dataclass
class _Harvest:
    steps: Generator[Step, None, None]
    latest: Step


class Pump:
    def __init__(self, served: Served, validation: Window, worker: Worker) -> None:
        self.stream = served.stream
        self.validation = validation
        self.schedule = Schedule(served.policy, served.pass_limit.planned)
        self.harvested_rows = Meter()
        self.steps_done = 0
        self.is_stepping = False
        self.refusals: dict[Cursor, str] = {}
        self._worker = worker
        self._pass_limit = served.pass_limit
        self._limit_checked_at = -math.inf
        self._detached: set[Cursor] = set()
        self._harvests: dict[Pass, _Harvest] = {}
        self._wanted = asyncio.Event()
        self._stepped = asyncio.Event()

    def latest_step(self, pass_: Pass) -> Step:
        return self._harvests[pass_].latest if pass_ in self._harvests else Step("starting to fill the buffer")

    def is_stuck(self, pass_: Pass) -> bool:
        return pass_.is_suspended and time.monotonic() - pass_.stepped_at > _STUCK_SECONDS

    def nudge(self) -> None:
        """A cursor has moved, so there may be room to harvest."""
        self._wanted.set()

    async def wait_for_step(self, seconds: float) -> None:
        await wait_at_most(seconds, self._stepped)

    async def run(self) -> None:
        """Ends only by raising what the harvest raised."""
        while True:
            self._wanted.clear()
            if (now := time.monotonic()) - self._limit_checked_at >= _MEMORY_CHECK_SECONDS:
                self._limit_checked_at = now
                self.schedule.max_passes = self._pass_limit.now(len(self.schedule.passes))
            pass_ = self.schedule.next_to_harvest(now)
            self._log_detached()
            # Buffers are freed before another is made, so that there are never more than max_passes.
            for retired in self._harvests.keys() - set(self.schedule.passes):
                await self._worker.run(self._harvests.pop(retired).steps.close)
            if pass_ is None:
                await wait_at_most(_IDLE_SECONDS, self._wanted)
            else:
                await self._step(pass_)
                self._stepped.set()
                self._stepped.clear()

    def _log_detached(self) -> None:
        detached = {cursor for cursor in self.schedule.cursors if cursor.detached}
        for cursor in detached - self._detached:
            log.warning("Trainer %r has stopped reading. The others go on without it.", cursor.name)
        self._detached = detached

    async def _step(self, pass_: Pass) -> None:
        if pass_ not in self._harvests:
            names = ", ".join(repr(cursor.name) for cursor in pass_.cursors[:8]) or "the first trainer"
            log.info("Starting a pass at row %s, for %s", f"{pass_.origin.row:,}", names)
            self._harvests[pass_] = _Harvest(self.stream.read(pass_.origin), self.latest_step(pass_))
        harvest = self._harvests[pass_]
        self.is_stepping = True
        try:
            step, slabs = await self._worker.run(_advance, harvest.steps)
        except PositionError as error:
            self.refusals.update({cursor: str(error) for cursor in pass_.cursors if cursor.position == pass_.origin})
            for cursor in self.refusals.keys() & set(self.schedule.cursors):
                self.schedule.leave(cursor)
            if pass_ in self.schedule.passes:
                self.schedule.retire(pass_)
            return
        finally:
            self.is_stepping = False
        self.schedule.finish_step(pass_, slabs, step.harvested_rows if step else 0, time.monotonic())
        if step is None:
            pass_.window.finished = True
            harvest.latest = Step("finished")
            log.info("A pass has reached the end of the stream, at row %s", f"{pass_.window.end.row:,}")
        else:
            harvest.latest = step
            self.harvested_rows.add(step.harvested_rows)
        if step and step.waits_for:
            self._suspend(pass_, step.waits_for)
        else:
            self.steps_done += 1

    def _suspend(self, pass_: Pass, until: Future[Any]) -> None:
        def resume() -> None:
            pass_.is_suspended = False
            self.nudge()

        def wake(_: Future[Any]) -> None:
            with contextlib.suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(resume)

        loop, pass_.is_suspended = asyncio.get_running_loop(), True
        until.add_done_callback(wake)


def harvest_validation(stream: Stream) -> Window:
    window = Window(BEGINNING)
    for rows in stream.validation():
        for slab in cut_slabs(rows):
            window.append(slab)
    window.finished = True
    return window


def _advance(steps: Generator[Step, None, None]) -> tuple[Step | None, list[Slab]]:
    step = next(steps, None)
    if step is None or step.rows is None:
        return step, []
    return replace(step, rows=None), cut_slabs(step.rows)


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
