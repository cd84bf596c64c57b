"""Another server as a `Stream` that is read as a trainer reads it."""

import contextlib
import itertools
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np

from activation_client import ActivationError, EndOfStream, StateMismatchError
from activation_client.core.host_memory import HostMemory
from activation_client.core.layout import BITS
from activation_client.core.wire import HAS_DIRECT, HAS_RINGS
from activation_client.options import subscription
from activation_client.stream.prefetch import Prefetcher
from activation_client.stream.to_device import Arrival
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError, UpstreamError
from activation_server.relay.upstream import Upstream
from activation_server.rpc.messages import description_of, position_message
from activation_server.rpc.session import prefetch_of
from activation_server.stream.interface import Overview, Step, Trace
from activation_server.stream.rows import BEGINNING, Position, PositionError, Rows
from activation_server.transport.refusal import Refusal

_COUNT_EVERY_SECONDS = 2.0
_LONGEST_STEP_SECONDS = 1.0
_SHORT_WAIT_SECONDS = 1.0
_STATUS_SECONDS = 1.0


class RemoteStream:
    """The upstream's stream. It outlasts any number of restarts there, and never gives the rows of another stream.

    **The link is the harvester.** A step waits for its batch for up to twice as long as the last one took to cross.
    While the link is the limit, that is long enough, so the schedule shares out the link as it does forward batches. A
    batch that takes longer is waiting for something else, so its pass is suspended and the others go on.
    """

    def __init__(self, upstream: Upstream, batch_size: int | None = None) -> None:
        """Waits until the upstream is ready."""
        self._upstream = upstream
        try:
            info = upstream.wait_for_answer("GetInfo", pb.GetInfoRequest()).info
        except Refusal as refusal:
            raise InputError(str(refusal)) from None
        upstream.note_epochs(info)
        upstream.identity, self._has_validation = info.identity, bool(info.validation_rows)
        self.description = replace(description_of(info), batch_size=batch_size or info.batch_size)
        self._dropped: dict[str, int] = {}
        self._overview = Overview(info.epochs or None)

    @property
    def prefetched_bytes(self) -> int:
        """The most that one `read` holds: a queue of batches, a ring for each shard, and two batches in between."""
        size = self.description.batch_size * self.description.layout.row_bytes
        return size * (prefetch_of(size) * (1 + self.description.config.get("shards", 1)) + 2)

    def check(self, start: Position) -> None:
        self._upstream.check_start(start)

    def read(self, start: Position) -> Generator[Step, None, None]:
        counted_at = time.monotonic()
        try:
            with contextlib.closing(self._read("train", start)) as steps:
                for step in steps:
                    if time.monotonic() - counted_at > _COUNT_EVERY_SECONDS:
                        self._dropped, counted_at = self._upstream.dropped(), time.monotonic()
                    yield step
        finally:
            self._dropped = self._upstream.dropped()

    def validation(self) -> Generator[Rows, None, None]:
        if self._has_validation:
            for step in self._read("validation", BEGINNING):
                self._upstream.note_wait(step.activity, healthy=step.waits_for is None)
                if step.rows:
                    yield step.rows

    def trace(self, sequence: int) -> Trace:
        try:
            found = self._upstream.wait_for_answer("GetSequence", pb.GetSequenceRequest(sequence=sequence))
        except Refusal as refusal:
            is_missing = refusal.code == grpc.StatusCode.INVALID_ARGUMENT
            raise (IndexError if is_missing else InputError)(str(refusal)) from None
        lists = ("token_ids", "tokens", "row_positions", "positions")
        others = [{name: list(getattr(each, name)) for name in lists} | {"text": each.text} for each in found.others]
        return Trace(list(found.token_ids), list(found.tokens), found.text, found.source, others)

    def overview(self) -> Overview:
        """The upstream's, or the last that it gave if it does not answer at once."""
        with contextlib.suppress(grpc.RpcError):
            request, endpoint = pb.GetStatusRequest(), self._upstream.endpoint
            if (status := endpoint.call_once("GetStatus", request, pb.GetStatusResponse, _STATUS_SECONDS)).models:
                epoch_rows = status.epoch_rows if status.HasField("epoch_rows") else None
                outliers = [(each.token, each.site, each.rows) for each in status.outliers]
                self._overview = Overview(status.epochs or None, epoch_rows, status.epoch_is_exact, outliers)
        return self._overview

    def dropped(self) -> dict[str, int]:
        return self._dropped

    def _read(self, split: str, start: Position) -> Generator[Step, None, None]:
        subscribe = subscription(
            name=self._upstream.name,
            split=split,
            batch_size=self.description.batch_size,
            rank=0,
            world_size=1,
            start="beginning",
            on_gap="wait",
            wants_ring=HAS_RINGS,
            wants_direct=HAS_DIRECT and not self._upstream.endpoint.uses_tls,
        )
        subscribe.MergeFrom(pb.Subscribe(start=position_message(start), expected=self._upstream.identity))
        subscribe.MergeFrom(pb.Subscribe(earlier_rows=start.row, wants_runs=True, keeps_last_rows=True))
        prefetcher = Prefetcher(self._upstream.endpoint, subscribe, HostMemory())
        watcher = ThreadPoolExecutor(1, "upstream")
        prefetcher.start()
        try:
            yield from self._steps(prefetcher, watcher, start.row)
        except EndOfStream:
            return
        except ActivationError as error:
            self._upstream.check_alive()
            raise (PositionError if isinstance(error, StateMismatchError) else UpstreamError)(str(error)) from error
        finally:
            prefetcher.stop()  # This also ends the watcher's wait.
            watcher.shutdown(wait=False)

    def _steps(self, prefetcher: Prefetcher, watcher: ThreadPoolExecutor, row: int) -> Iterator[Step]:
        """A step that does not wait for anything tells trainers that all is well, so one comes only with progress."""
        progress, patience, arrived_at = prefetcher.progress, 0.0, time.monotonic()
        advances = progress.advances
        while True:
            if arrival := prefetcher.peek(patience):
                prefetcher.pop(0.0)
                self._upstream.note_epochs(arrival.info)
                for rows in _by_epoch(arrival, row):
                    row += len(rows)
                    seconds = arrival.link_seconds * len(rows) / len(arrival.labels)
                    yield Step(self._upstream.describe("sending rows"), rows, len(rows), 1.0, link_seconds=seconds)
                patience, arrived_at = min(2 * arrival.link_seconds, _LONGEST_STEP_SECONDS), time.monotonic()
                continue
            before, advances, reason, patience = advances, progress.advances, progress.reason, 0.0
            step = Step(self._upstream.describe(reason), link_seconds=0.0)
            if advances != before:
                yield step
            yield replace(
                step, waits_for=(news := watcher.submit(self._watch, prefetcher, advances, reason, arrived_at))
            )
            news.result()

    def _watch(self, prefetcher: Prefetcher, advances: int, reason: str, arrived_at: float) -> None:
        """Returns once there is a batch, progress or another reason."""
        progress = prefetcher.progress
        while not prefetcher.peek():
            self._upstream.check_alive()
            if time.monotonic() - arrived_at > _SHORT_WAIT_SECONDS:
                self._upstream.note_wait(self._upstream.describe(progress.reason), progress.advances != advances)
            if (progress.advances, progress.reason) != (advances, reason):
                return


def _by_epoch(arrival: Arrival, first_row: int) -> Iterator[Rows]:
    labels, stop = arrival.labels, 0
    values = arrival.payload().numpy().view(BITS).reshape(len(labels), -1)
    for epoch, runs in itertools.groupby(arrival.header.runs, key=lambda run: run.start.epoch):
        first = stop
        for run in runs:
            part, stop = labels[stop : stop + run.rows], stop + run.rows
            part["page"], part["offset"] = run.start.page, run.start.offset + np.arange(run.rows)
        yield Rows(epoch, first_row + first, labels[first:stop], values[first:stop])
