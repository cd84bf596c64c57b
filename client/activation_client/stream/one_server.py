"""Reads whole batches from one server: credit goes up, and batches come down."""

import time

from activation_client.core.layout import read_labels
from activation_client.errors import EndOfStream
from activation_client.stream.call import Call
from activation_client.stream.to_device import Arrival, BatchMemory
from activation_client.v1 import activations_pb2 as pb


class OneServer:
    """A prefetcher's connection to a server that has no shards."""

    def __init__(self, call: Call, started: pb.Started, subscribe: pb.Subscribe, memory: BatchMemory) -> None:
        call.choose_carrier(started)
        self.started = started
        self._call, self._memory = call, memory
        self._reached = subscribe.start if subscribe.HasField("start") else None
        self._allowed = 0

    def allow(self, batches: int, waited_seconds: float | None) -> None:
        if batches > self._allowed:
            self._call.send(credit=pb.Credit(batches=batches - self._allowed, waited_seconds=waited_seconds))
            self._allowed = batches

    def next_batch(self) -> Arrival:
        header = self._call.receive("header", "end")
        if isinstance(header, pb.End):
            raise EndOfStream(f"The stream has ended. Its last {header.rows_left_out} rows did not fill a batch.")
        if self._reached not in (None, header.start):
            raise self._call.broke("sent a batch that does not follow the last one")
        self._reached = header.end
        payload = self._memory.allocate(header.payload_bytes)
        began = time.monotonic()
        self._call.read_payload(header, [payload.numpy()])
        seconds = time.monotonic() - began
        return Arrival(header, read_labels(header), self.started.info, self._memory.deliver(payload), (), seconds)
