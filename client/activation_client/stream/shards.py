"""Builds one rank's batches from all the shards, each row copied once from its carrier to its place."""

import collections
import threading
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from activation_client.core.layout import LABELS, RowLayout, read_labels
from activation_client.errors import EndOfStream, RequestError, ServerError
from activation_client.stream.call import Call, choose_carriers
from activation_client.stream.endpoint import POLL_SECONDS
from activation_client.stream.shard_order import ShardOrder, Span, place_of
from activation_client.stream.to_device import Arrival, BatchMemory
from activation_client.v1 import activations_pb2 as pb

_REPORT_SECONDS = 0.25


@dataclass(eq=False)
class _Batch:
    payload: torch.Tensor
    labels: np.ndarray
    missing_rows: int = 0
    """Taken, and not yet here."""
    walked_rows: int = 0
    """Of the global batch."""
    runs: list[pb.Offer.Run] = field(default_factory=list)
    """With `wants_runs`."""
    link_seconds: float = 0.0
    header: pb.BatchHeader | None = None
    """Set once all of that has been walked."""
    shard_rows: tuple[int, ...] = ()


@dataclass
class _Take:
    pass_over: int = 0
    batch: _Batch | None = None
    places: list[slice] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(place.stop - place.start for place in self.places)


class _Takes:
    """One shard's, in order."""

    def __init__(self, call: Call, most_awaited: int) -> None:
        self.call = call
        self.awaited: collections.deque[_Take] = collections.deque()
        self._unsent: collections.deque[_Take] = collections.deque()
        self._most_awaited = most_awaited

    def pass_over(self, rows: int) -> None:
        if rows:
            if not self._unsent or self._unsent[-1].batch:
                self._unsent.append(_Take())
            self._unsent[-1].pass_over += rows

    def take(self, batch: _Batch, place: slice) -> None:
        if not self._unsent or self._unsent[-1].batch not in (None, batch):
            self._unsent.append(_Take())
        self._unsent[-1].batch = batch
        self._unsent[-1].places.append(place)
        batch.missing_rows += place.stop - place.start

    def send(self) -> None:
        while self._unsent and len(self.awaited) < self._most_awaited:  # Each needs a slot of the ring.
            take = self._unsent.popleft()
            self.call.send(take=pb.Take(pass_over=take.pass_over, rows=take.rows))
            if take.batch:
                self.awaited.append(take)

    def receive(self, header: pb.BatchHeader) -> None:
        if not self.awaited or self.awaited[0].rows != header.rows:
            raise self.call.broke("sent rows that were not asked for")
        take = self.awaited.popleft()
        assert take.batch is not None
        rows = take.batch.payload.numpy().reshape(len(take.batch.labels), -1)
        began = time.monotonic()
        self.call.read_payload(header, [rows[place].reshape(-1) for place in take.places])
        take.batch.link_seconds += time.monotonic() - began
        take.batch.labels[np.r_[*take.places]] = read_labels(header)
        take.batch.missing_rows -= header.rows


class Shards:
    """A prefetcher's connection to all the shards.

    Shards offer rows by position, and `ShardOrder` puts the offers in order. This walks each global batch in that
    order, takes the rows of its own rank's slice, and passes over the rest, so all ranks get the same number.

    One thread reads whichever call the next batch needs. So a wait is reported, and timed, by the shard that causes it.
    """

    def __init__(self, calls: list[Call], subscribe: pb.Subscribe, memory: BatchMemory) -> None:
        """Waits for every shard to answer the subscription, and tells them where to begin."""
        answers: list[pb.Started] = [call.receive("started") for call in calls]
        self.started = answers[0]
        if any(answer.info.identity != self.started.info.identity for answer in answers):
            raise ServerError("The shards differ in their fingerprints or factors.")
        # Only a trainer that joins running ones gets different answers: each shard's oldest row.
        furthest = max((answer.start for answer in answers), key=place_of)
        choose_carriers(calls, answers)
        for call, answer in zip(calls, answers, strict=True):
            start = answer.start if place_of(answer.start) == place_of(furthest) else furthest
            call.send(begin=pb.Begin(start=start))
        self._takes = [_Takes(call, answer.prefetch) for call, answer in zip(calls, answers, strict=True)]
        self._order = ShardOrder([answer.start.row for answer in answers], subscribe.HasField("start"))
        self._memory, self._keeps_last_rows, self._wants_runs = memory, subscribe.keeps_last_rows, subscribe.wants_runs
        self._size = subscribe.batch_size or self.started.info.batch_size
        self._row_bytes = RowLayout.of(self.started.info).select(subscribe.sites).row_bytes
        self._first_own_row, self._global_batch = subscribe.rank * self._size, subscribe.world_size * self._size
        self._batches: collections.deque[_Batch] = collections.deque()
        self._begun = self._allowed = self._skipped_rows = 0
        self._allowed_more = threading.Event()
        self._waited, self._reported_at = 0.0, 0.0

    def allow(self, batches: int, waited_seconds: float | None) -> None:
        """Also tells every shard now and then that the trainer is reading, so that none takes it to have stalled."""
        self._allowed = batches
        self._allowed_more.set()
        self._waited += waited_seconds or 0.0
        if waited_seconds is not None and time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            for takes in self._takes:
                takes.call.send(take=pb.Take(waited_seconds=self._waited))
            self._waited, self._reported_at = 0.0, time.monotonic()

    def next_batch(self) -> Arrival:
        while True:
            self._allowed_more.clear()
            self._walk()
            for takes in self._takes:
                takes.send()
            if not self._batches:
                self._allowed_more.wait(POLL_SECONDS)
                self._takes[0].call.check_open()
            elif (first := self._batches[0]).header and not first.missing_rows:
                return self._finish(self._batches.popleft(), first.header)
            elif first.header:
                self._hear(
                    next(n for n, own in enumerate(self._takes) if own.awaited and own.awaited[0].batch is first)
                )
            elif self._order.lacking:
                self._hear(min(self._order.lacking))
            elif self._keeps_last_rows and first.walked_rows:
                self._close(first)
            else:
                raise self._end(first.walked_rows + self._order.skipped_rows - self._skipped_rows)

    def _walk(self) -> None:
        while True:
            if not self._batches or self._batches[-1].header:
                if self._begun >= self._allowed:
                    return
                self._begun += 1
                payload = self._memory.allocate(self._size * self._row_bytes)
                self._batches.append(_Batch(payload, np.empty(self._size, LABELS)))
            batch = self._batches[-1]
            if (span := self._order.next(self._global_batch - batch.walked_rows)) is None:
                return
            self._assign(span, batch)
            if batch.walked_rows == self._global_batch:
                self._close(batch)

    def _assign(self, span: Span, batch: _Batch) -> None:
        takes, first = self._takes[span.shard], batch.walked_rows - self._first_own_row
        low, high = max(first, 0), min(first + span.rows, self._size)
        if span.is_skipped or low >= high:
            takes.pass_over(span.rows)
        else:
            takes.pass_over(low - first)
            takes.take(batch, slice(low, high))
            takes.pass_over(first + span.rows - high)
            if self._wants_runs:
                epoch, page, offset = span.start
                batch.runs.append(
                    pb.Offer.Run(
                        start=pb.Position(epoch=epoch, page=page, offset=offset + low - first), rows=high - low
                    )
                )
        if not span.is_skipped:
            batch.walked_rows += span.rows

    def _close(self, batch: _Batch) -> None:
        end, skipped = self._order.position, self._order.skipped_rows - self._skipped_rows
        start = pb.Position(row=max(0, end.row - batch.walked_rows - skipped))
        batch.header = pb.BatchHeader(
            start=start, end=end, rows=min(self._size, batch.walked_rows), skipped_rows=skipped, runs=batch.runs
        )
        batch.shard_rows, self._skipped_rows = tuple(self._order.shard_rows), self._order.skipped_rows

    def _hear(self, shard: int) -> bool:
        """False once the shard has confirmed the end."""
        message = self._takes[shard].call.receive("offer", "header", "end")
        if isinstance(message, pb.Offer):
            self._order.add(shard, message)
        elif isinstance(message, pb.BatchHeader):
            self._takes[shard].receive(message)
        return not isinstance(message, pb.End)

    def _finish(self, batch: _Batch, header: pb.BatchHeader) -> Arrival:
        payload = self._memory.deliver(batch.payload[: header.rows * self._row_bytes])
        return Arrival(
            header, batch.labels[: header.rows], self.started.info, payload, batch.shard_rows, batch.link_seconds
        )

    def _end(self, rows_left: int) -> Exception:
        if rows_left == sum(self._order.shard_rows) < self._global_batch:
            return RequestError(
                f"The whole split has {rows_left} rows, which is less than one batch of {self._global_batch}."
            )
        self._takes[0].call.send(end=pb.End(rows_left_out=rows_left))  # For the status to count.
        while self._hear(0):
            pass
        return EndOfStream(f"The stream has ended. Its last {rows_left} rows did not fill a batch.")
