"""The background thread that keeps a few batches ready, through any number of reconnections."""

import collections
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import torch

from activation_client import forks, ring, wire
from activation_client.endpoint import RETRY_SECONDS, Endpoint
from activation_client.errors import ActivationError, EndOfStream, ServerError
from activation_client.landing import Landing
from activation_client.patience import POLL_SECONDS, Patience
from activation_client.v1 import activations_pb2 as pb

_SILENT_SECONDS = 15.0  # A live server speaks several times a second to a trainer that waits.


@dataclass(frozen=True)
class Arrival:
    header: pb.BatchHeader
    info: pb.Info
    """Of the server that sent it."""
    payload: Callable[[], torch.Tensor]


class Reader:
    def __init__(self, endpoint: Endpoint, subscribe: pb.Subscribe, landing: Landing, rows_wanted: int | None) -> None:
        self._endpoint = endpoint
        self._subscribe = subscribe  # Its start moves on as batches arrive.
        self._landing = landing
        self._rows_wanted = rows_wanted

        self._changed = threading.Condition()
        self._ready: collections.deque[Arrival] = collections.deque()
        self._outcome: ActivationError | None = None
        self._stopped = threading.Event()

        self._call: Any = None
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._prefetch = 0  # No credit is given between connections.
        self._outstanding = 0
        self._global_batch = 1

        self._reason = "connecting"
        self._messages = 0
        self._advances = 0

        self._thread = threading.Thread(target=self._run, name="activation-client", daemon=True)
        self._thread.start()

    def peek(self, timeout: float) -> Arrival:
        """Waits for the next batch, which stays in place until `pop`."""
        patience = Patience(self._endpoint.address, timeout)
        with self._changed:
            advances, messages, heard_at = self._advances, self._messages, 0.0
            while not self._ready:
                if self._outcome:
                    raise self._outcome.with_traceback(None)
                self._changed.wait(POLL_SECONDS)
                patience.check(self._reason, progressed=self._advances != advances)
                advances = self._advances
                if self._messages != messages:
                    messages, heard_at = self._messages, patience.waited
                elif patience.waited - heard_at > _SILENT_SECONDS and self._call is not None:
                    heard_at = patience.waited
                    self._call.cancel()
            return self._ready[0]

    def pop(self, waited_seconds: float) -> None:
        with self._changed:
            self._ready.popleft()
            self._give_credit(waited_seconds)

    def stop(self) -> None:
        if forks.inherited():
            return
        self._stopped.set()
        with self._changed:
            self._outcome = self._outcome or ActivationError("The client was closed.")
            if self._call is not None:
                self._call.cancel()
        if threading.current_thread() is not self._thread:
            self._thread.join(2)  # A daemon thread that is inside torch when the interpreter exits aborts it.

    def _run(self) -> None:
        try:
            while not self._stopped.is_set():
                try:
                    self._read_one_connection()
                except grpc.RpcError as error:
                    self._reason = self._endpoint.explain(error)
                self._stopped.wait(RETRY_SECONDS)
        except Exception as error:
            outcome = error if isinstance(error, ActivationError) else ActivationError(f"Prefetch failed: {error!r}")
            if outcome is not error:
                outcome.__cause__ = error
            with self._changed:
                self._outcome = outcome
                self._changed.notify_all()

    def _read_one_connection(self) -> None:
        with self._endpoint.open_channel() as channel:
            with self._changed:
                if self._stopped.is_set():
                    return
                self._requests = queue.SimpleQueue()
                requests = self._requests
                self._send(pb.StreamRequest(subscribe=self._subscribe))
                stream: Any = channel.stream_stream(f"/{wire.SERVICE}/Stream")
                self._call = forks.leak_in_children(stream(iter(requests.get, None), metadata=self._endpoint.metadata))
            try:
                self._read_responses(self._call)
            finally:
                with self._changed:
                    self._call.cancel()
                    self._call, self._prefetch, self._outstanding = None, 0, 0
                requests.put(None)

    def _read_responses(self, messages: Iterator[bytes]) -> None:
        info, slots = pb.Info(), None
        for message in messages:
            self._messages += 1
            response = pb.StreamResponse.FromString(message)
            match response.WhichOneof("kind"):
                case "waiting":
                    self._reason = response.waiting.reason
                    self._advances += response.waiting.healthy
                case "started":
                    info, slots = response.started.info, self._start(response.started)
                case "header":
                    self._receive(response.header, info, messages, slots)
                case "end":
                    left_out = response.end.rows_left_out
                    raise EndOfStream(f"The stream has ended. Its last {left_out} rows did not fill a batch.")
                case "chunk":
                    raise ServerError(f"{self._endpoint.address} sent a chunk outside a batch.")
            if self._rows_wanted is not None and self._prefetch and self._rows_wanted < self._global_batch:
                raise EndOfStream("Another batch would pass max_rows.")

    def _start(self, started: pb.Started) -> np.ndarray | None:
        if not self._subscribe.HasField("expected"):
            self._subscribe.expected.CopyFrom(started.info.identity)
        slots = ring.attach(started.ring, started.prefetch) if started.HasField("ring") else None
        with self._changed:
            if slots is not None:
                self._send(pb.StreamRequest(ring_attached=pb.RingAttached()))
            # The batch size is pinned, because a restarted server may have another default.
            self._subscribe.batch_size = self._subscribe.batch_size or started.info.batch_size
            self._global_batch = self._subscribe.batch_size * self._subscribe.world_size
            self._prefetch = started.prefetch
            self._reason = "the server has gone silent"
            self._give_credit(0.0)
        return slots

    def _receive(
        self, header: pb.BatchHeader, info: pb.Info, messages: Iterator[bytes], slots: np.ndarray | None
    ) -> None:
        if self._subscribe.HasField("start") and header.start != self._subscribe.start:
            raise ServerError(f"{self._endpoint.address} sent a batch that does not follow the last one.")
        payload = self._landing.allocate(header.payload_bytes)
        target = payload.numpy()  # numpy copies without the GIL.
        if header.HasField("ring_slot") and slots is not None:
            target[:] = slots[header.ring_slot]
        else:
            while len(target):
                chunk = wire.chunk_payload(next(messages, b""))
                if chunk is None or len(chunk) > len(target):
                    raise ServerError(f"{self._endpoint.address} sent chunks that do not add up to their batch.")
                target[: len(chunk)] = np.frombuffer(chunk, np.uint8)
                target = target[len(chunk) :]
                self._messages += 1
                self._advances += 1
        arrival = Arrival(header, info, self._landing.deliver(payload))
        with self._changed:
            self._subscribe.start.CopyFrom(header.end)
            self._outstanding -= 1
            if self._rows_wanted is not None:
                self._rows_wanted -= self._global_batch
            self._advances += 1
            self._reason = "the server has gone silent"
            self._ready.append(arrival)
            self._changed.notify_all()

    def _give_credit(self, waited_seconds: float) -> None:
        room = self._prefetch - len(self._ready)
        if self._rows_wanted is not None:
            room = min(room, self._rows_wanted // self._global_batch)
        if room > self._outstanding:
            credit = pb.Credit(batches=room - self._outstanding, waited_seconds=waited_seconds)
            self._send(pb.StreamRequest(credit=credit))
            self._outstanding = room

    def _send(self, request: pb.StreamRequest) -> None:
        self._requests.put(request.SerializeToString())
