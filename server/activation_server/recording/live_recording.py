"""A live stream that is recorded as it is served."""

import dataclasses
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from activation_server.recording.writer import Writer
from activation_server.stream.interface import Overview, Step, Stream, Trace
from activation_server.stream.rows import Position, Rows


class LiveRecording:
    """A `Stream` that reads a recording, and extends it from a live stream whenever a pass reaches its end.

    So no row is harvested twice, and the recording has no gap wherever trainers start. The one harvest runs a step
    ahead on the thread behind `submit`, so passes that need only the disk never wait for it.
    """

    def __init__(self, live: Stream, writer: Writer, submit: Callable[..., Future[Step | None]]) -> None:
        self.description = live.description
        self._live = live
        self._writer = writer
        writer.reopen_last_file()  # Now, while no pass is reading it.
        self._harvest = live.read(writer.taken)
        self._submit = submit
        self._coming: Future[Step | None] | None = None
        self._latest = Step("starting to fill the buffer")
        self._finished = False

    def check(self, start: Position) -> None:
        self._live.check(start)

    def read(self, start: Position) -> Generator[Step, None, None]:
        position = start
        while position < self._writer.taken or not self._finished:
            if position < self._writer.stored:
                position = yield from self._writer.reader.read(position)
                continue
            step = self._extend() if position >= self._writer.taken else Step("reading the recording", buffer_fill=1.0)
            if position >= self._writer.taken:
                yield dataclasses.replace(step, activity=f"recording row {self._writer.taken.row:,}: {step.activity}")
            elif rows := self._unstored_from(position):
                position = rows.end
                yield dataclasses.replace(step, rows=rows)
            else:
                yield step  # They have been stored meanwhile.

    def validation(self) -> Generator[Rows, None, None]:
        split = list(self._live.validation())
        if self._writer.needs_validation:
            self._writer.write_validation(split)
        yield from split

    def trace(self, sequence: int) -> Trace:
        return self._live.trace(sequence)

    def overview(self) -> Overview:
        return self._live.overview()

    def dropped(self) -> dict[str, int]:
        return self._live.dropped()

    def _extend(self) -> Step:
        self._coming = self._coming or self._submit(next, self._harvest, None)
        if not self._coming.done():
            return self._wait_for(self._coming)
        step = self._coming.result()
        if step and step.rows and (storing := self._writer.obstacle(step.rows)):
            return self._wait_for(storing)
        self._coming = None
        if step is None:
            self._writer.finish()
            self._finished = True
            return Step("finished")
        if step.waits_for is None:  # Or prompts would wait behind it.
            self._coming = self._submit(next, self._harvest, None)
        if step.rows:
            self._writer.append(step.rows)
        self._latest = dataclasses.replace(step, rows=None)
        return self._latest

    def _wait_for(self, future: Future[Any]) -> Step:
        return Step(self._latest.activity, buffer_fill=self._latest.buffer_fill, waits_for=future)

    def _unstored_from(self, position: Position) -> Rows | None:
        if position < self._writer.stored:
            return None
        rows = next(rows for rows in self._writer.latest if rows.end > position)
        return rows.since(position).numbered_from(position.row)
