"""Shards in other processes as one `Stream`, read as a trainer reads them."""

import collections
import contextlib
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any, Protocol

import grpc
import numpy as np

from activation_client import ActivationError, EndOfStream
from activation_client.layout import BITS, shard_of
from activation_client.lookups import prompt_request
from activation_client.stream.call import Disconnected
from activation_client.stream.carriers import HAS_RINGS
from activation_client.stream.endpoint import RETRY_SECONDS, Endpoint
from activation_client.stream.prefetch import Connection, Prefetcher
from activation_client.stream.to_device import Arrival, HostMemory
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError
from activation_server.prompts.prompter import Answer, Given, RunOnModels
from activation_server.rpc.methods import LOOKUPS
from activation_server.rpc.requests import Refusal, description_of, position_message
from activation_server.stream.interface import Step, Trace
from activation_server.stream.rows import BEGINNING, Position, Rows, check_not_reshuffled

_STATUS_SECONDS = 2.0


class Directory(Protocol):
    """Knows where the shards are. It may be used from any thread."""

    size: int
    token: str | None

    def check(self) -> None:
        """Raises `InputError` if they have failed for good."""

    def waiting(self, shard: int | None = None) -> pb.Waiting | None:
        """Why that shard, or by default any, cannot be used."""

    def addresses(self) -> list[str]: ...


class _Prefetcher(Prefetcher):
    """It asks the directory, where a trainer asks the front."""

    keeps_last_rows = True
    directory: Directory

    def _connect(self) -> Connection:
        if waiting := self.directory.waiting():
            self.progress.advances += waiting.healthy
            raise Disconnected(waiting.reason)
        return self._connect_to_shards(self.directory.addresses())


class RemoteStream:
    """Also its prompter. It outlasts any number of the shards' restarts."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._endpoint = Endpoint("127.0.0.1:0", directory.token, tls=False)
        self._info = self._look_up(0, "GetInfo", pb.GetInfoRequest(reads_widths=True)).info
        self.description = description_of(self._info)
        self._dropped: dict[int, collections.Counter[str]] = {}

    def check(self, start: Position) -> None:
        check_not_reshuffled(start)

    def read(self, start: Position) -> Generator[Step, None, None]:
        row, counted_at = start.row, time.monotonic()
        try:
            for found in self._fetch(pb.SPLIT_TRAIN, start, self.description.batch_size):
                if time.monotonic() - counted_at > _STATUS_SECONDS:
                    self._count_dropped()
                    counted_at = time.monotonic()
                if isinstance(found, str):
                    yield Step(found)
                    continue
                for rows in _by_epoch(found, row):
                    row += len(rows)
                    yield Step("harvesting", rows, len(rows), buffer_fill=1.0)
        finally:
            self._count_dropped()

    def validation(self) -> Generator[Rows, None, None]:
        """In whole batches, and then in one that is the size of the rest."""
        position, total = BEGINNING, self._info.validation_rows
        while position.row < total:
            for found in self._fetch(pb.SPLIT_VALIDATION, position, min(total - position.row, self._info.batch_size)):
                if isinstance(found, Arrival):
                    found.labels["offset"] = position.row + np.arange(len(found.labels))
                    yield (rows := Rows(0, position.row, found.labels, _values(found)))
                    position = rows.end

    def trace(self, sequence: int) -> Trace:
        shard = shard_of(sequence, self._directory.size)
        try:
            found = self._look_up(shard, "GetSequence", pb.GetSequenceRequest(sequence=sequence))
        except Refusal as refusal:
            if refusal.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise IndexError(f"shard {shard} does not have it") from None
            raise InputError(str(refusal)) from None
        return Trace(list(found.token_ids), list(found.tokens), found.text, found.source)

    def answer(self, given: Given, run: RunOnModels) -> Answer:
        found = self._look_up(0, "GetActivations", prompt_request(given))
        return Answer(list(found.token_ids), list(found.tokens), found.activations)

    def dropped(self) -> dict[str, int]:
        return dict(sum(list(self._dropped.values()), collections.Counter()))

    def _fetch(self, split: pb.Split, start: Position, batch_size: int) -> Iterator[Arrival | str]:
        """Batches, and between them the reason for a wait each time that there is progress."""
        subscribe = pb.Subscribe(
            name="recorder", split=split, batch_size=batch_size, world_size=1, wants_ring=HAS_RINGS
        )
        subscribe.MergeFrom(
            pb.Subscribe(start=position_message(start), expected=self._info.identity, reads_widths=True)
        )
        prefetcher = _Prefetcher(self._endpoint, subscribe, HostMemory())
        prefetcher.directory = self._directory
        prefetcher.start()
        try:
            while True:
                self._directory.check()
                advances = prefetcher.progress.advances
                if arrival := prefetcher.peek():
                    prefetcher.pop(0.0)
                    yield arrival
                elif prefetcher.progress.advances != advances:
                    yield prefetcher.progress.reason
        except EndOfStream:
            return
        except ActivationError as error:
            raise InputError(f"A shard at {error}") from error
        finally:
            prefetcher.stop()

    def _call(self, shard: int, method: str, request: Any, response_type: Any, timeout: float) -> Any:
        return self._endpoint.of_shard(self._directory.addresses()[shard]).call_once(
            method, request, response_type, timeout
        )

    def _look_up(self, shard: int, method: str, request: Any) -> Any:
        while True:
            self._directory.check()
            try:
                if not self._directory.waiting(shard):
                    response = self._call(shard, method, request, LOOKUPS[method][1], timeout=86_400)
                    if not response.HasField("waiting"):
                        return response
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise Refusal(error.details() or "", error.code()) from None
            time.sleep(RETRY_SECONDS)

    def _count_dropped(self) -> None:
        for shard in range(self._directory.size):
            with contextlib.suppress(grpc.RpcError):
                if not self._directory.waiting(shard):
                    status = self._call(
                        shard, "GetStatus", pb.GetStatusRequest(), pb.GetStatusResponse, _STATUS_SECONDS
                    )
                    self._dropped[shard] = collections.Counter(dict(status.dropped))


def _values(arrival: Arrival) -> np.ndarray:
    return arrival.payload().numpy().view(BITS).reshape(len(arrival.labels), -1)


def _by_epoch(arrival: Arrival, first_row: int) -> Iterator[Rows]:
    labels, values, stop = arrival.labels, _values(arrival), 0
    for epoch, spans in itertools.groupby(arrival.spans, key=lambda span: span.start[0]):
        first = stop
        for span in spans:
            part, stop = labels[stop : stop + span.rows], stop + span.rows
            part["page"], part["offset"] = span.start[1], span.start[2] + np.arange(span.rows)
        yield Rows(epoch, first_row + first, labels[first:stop], values[first:stop])
