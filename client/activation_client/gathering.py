"""Builds one rank's batches from all the shards, each row copied once from its link to its place.

One thread reads whichever link the next batch needs. So a wait is reported, and timed, by the shard that causes it.
"""

import collections
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from activation_client.errors import EndOfStream, RequestError, ServerError
from activation_client.landing import Arrival, Landing
from activation_client.link import Link
from activation_client.rotation import Rotation, Span, place_of
from activation_client.v1 import activations_pb2 as pb

_LABELS = {"token_ids": "<i4", "sequences": "<i8", "positions": "<i4"}
_REPORT_SECONDS = 0.25


@dataclass(eq=False)
class _Batch:
    payload: torch.Tensor
    labels: dict[str, np.ndarray]
    missing_rows: int
    walked_rows: int = 0
    """Of the global batch."""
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


class _Lane:
    """One shard's takes, in order."""

    def __init__(self, link: Link, most_awaited: int) -> None:
        self.link = link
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

    def send(self) -> None:
        while self._unsent and len(self.awaited) < self._most_awaited:  # Each needs a slot of the ring.
            take = self._unsent.popleft()
            self.link.send(take=pb.Take(pass_over=take.pass_over, rows=take.rows))
            if take.batch:
                self.awaited.append(take)

    def land(self, header: pb.BatchHeader) -> None:
        if not self.awaited or self.awaited[0].rows != header.rows:
            raise self.link.broke("sent rows that were not asked for")
        take = self.awaited.popleft()
        assert take.batch is not None
        rows = take.batch.payload.numpy().reshape(len(take.batch.labels["positions"]), -1)
        self.link.read_payload(header, [rows[place].reshape(-1) for place in take.places])
        for name, column in take.batch.labels.items():
            column[np.r_[*take.places]] = np.frombuffer(getattr(header, name), column.dtype)
        take.batch.missing_rows -= header.rows


class Gathering:
    def __init__(self, links: list[Link], subscribe: pb.Subscribe, landing: Landing) -> None:
        """Waits for every shard to answer the subscription, and tells them where to begin."""
        answers: list[pb.Started] = [link.receive("started") for link in links]
        self.started = answers[0]
        if any(answer.info.identity != self.started.info.identity for answer in answers):
            raise ServerError("The shards differ in their fingerprints or factors.")
        # Only a trainer that joins running ones gets different answers: each shard's oldest row.
        furthest = max((answer.start for answer in answers), key=place_of)
        for link, answer in zip(links, answers, strict=True):
            link.attach(answer)
            start = answer.start if place_of(answer.start) == place_of(furthest) else furthest
            link.send(begin=pb.Begin(start=start))
        self._lanes = [_Lane(link, answer.prefetch) for link, answer in zip(links, answers, strict=True)]
        self._rotation = Rotation([answer.start.row for answer in answers])
        self._landing = landing
        info = self.started.info
        self._size = subscribe.batch_size or info.batch_size
        self._payload_bytes = self._size * len(subscribe.sites or info.sites) * info.d_model * 2
        self._first_own_row, self._global_batch = subscribe.rank * self._size, subscribe.world_size * self._size
        self.batches: collections.deque[_Batch] = collections.deque()
        self._skipped_rows = 0
        self._waited, self._reported_at = 0.0, 0.0

    def note_read(self, waited_seconds: float) -> None:
        """Tells every shard now and then that the trainer is reading, so that none takes it to have stalled."""
        self._waited += waited_seconds
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            for lane in self._lanes:
                lane.link.send(take=pb.Take(waited_seconds=self._waited))
            self._waited, self._reported_at = 0.0, time.monotonic()

    def step(self, room: int) -> Arrival | None:
        """Returns a batch, or waits for one message. `room` is how many batches may be under way, and at least 1."""
        self._walk(room)
        for lane in self._lanes:
            lane.send()
        first = self.batches[0]
        if first.header and not first.missing_rows:
            return self._finish(self.batches.popleft(), first.header)
        if first.header:
            self._hear(next(n for n, lane in enumerate(self._lanes) if lane.awaited and lane.awaited[0].batch is first))
        elif self._rotation.lacking:
            self._hear(min(self._rotation.lacking))
        else:
            raise self._end(first.walked_rows + self._rotation.skipped_rows - self._skipped_rows)
        return None

    def _walk(self, room: int) -> None:
        """Every rank walks the whole of each global batch, so that all get the same number."""
        while True:
            if not self.batches or self.batches[-1].header:
                if len(self.batches) >= room:
                    return
                labels = {name: np.empty(self._size, layout) for name, layout in _LABELS.items()}
                self.batches.append(_Batch(self._landing.allocate(self._payload_bytes), labels, self._size))
            batch = self.batches[-1]
            if (span := self._rotation.next(self._global_batch - batch.walked_rows)) is None:
                return
            self._assign(span, batch)
            if batch.walked_rows == self._global_batch:
                end, skipped = self._rotation.position, self._rotation.skipped_rows - self._skipped_rows
                start = pb.Position(row=max(0, end.row - self._global_batch - skipped))
                batch.header = pb.BatchHeader(start=start, end=end, rows=self._size, skipped_rows=skipped)
                batch.shard_rows, self._skipped_rows = tuple(self._rotation.shard_rows), self._rotation.skipped_rows

    def _assign(self, span: Span, batch: _Batch) -> None:
        lane, first = self._lanes[span.shard], batch.walked_rows - self._first_own_row
        low, high = max(first, 0), min(first + span.rows, self._size)
        if span.is_skipped or low >= high:
            lane.pass_over(span.rows)
        else:
            lane.pass_over(low - first)
            lane.take(batch, slice(low, high))
            lane.pass_over(first + span.rows - high)
        batch.walked_rows += 0 if span.is_skipped else span.rows

    def _hear(self, shard: int) -> bool:
        """False once the shard has confirmed the end."""
        message = self._lanes[shard].link.receive("offer", "header", "end")
        if isinstance(message, pb.Offer):
            self._rotation.add(shard, message)
        elif isinstance(message, pb.BatchHeader):
            self._lanes[shard].land(message)
        return not isinstance(message, pb.End)

    def _finish(self, batch: _Batch, header: pb.BatchHeader) -> Arrival:
        for name, column in batch.labels.items():
            setattr(header, name, column.tobytes())
        return Arrival(header, self.started.info, self._landing.deliver(batch.payload), batch.shard_rows)

    def _end(self, rows_left: int) -> Exception:
        if rows_left == sum(self._rotation.shard_rows) < self._global_batch:
            return RequestError(
                f"The whole split has {rows_left} rows, which is less than one batch of {self._global_batch}."
            )
        self._lanes[0].link.send(end=pb.End(rows_left_out=rows_left))  # For the status to count.
        while self._hear(0):
            pass
        return EndOfStream(f"The stream has ended. Its last {rows_left} rows did not fill a batch.")
