"""The background thread that keeps a few batches ready, through any number of reconnections."""

import collections
import copy
import secrets
import threading
from typing import Protocol

from activation_client.errors import ActivationError, EndOfStream
from activation_client.stream import forks
from activation_client.stream.call import Call, Disconnected, Progress
from activation_client.stream.endpoint import POLL_SECONDS, RETRY_SECONDS, Endpoint
from activation_client.stream.one_server import OneServer
from activation_client.stream.shards import Shards
from activation_client.stream.to_device import Arrival, BatchMemory
from activation_client.v1 import activations_pb2 as pb

_SILENT_SECONDS = 15.0  # A live server speaks several times a second to a trainer that waits.


class Connection(Protocol):
    """A prefetcher's link to one server, or to all the shards. It lasts until one of its calls ends."""

    started: pb.Started

    def allow(self, batches: int, waited_seconds: float | None) -> None:
        """How many batches it may fetch in all. The seconds are given if the trainer has just taken a batch."""

    def next_batch(self) -> Arrival:
        """Blocks. Raises `Disconnected` or `EndOfStream`."""


class Prefetcher:
    """A thread that keeps as many batches ready as the server suggests, and fetches one for each that is taken.

    The subscription's start moves past each batch as it arrives. So after any failure the next connection begins where
    the last one's whole batches ended, and the batches that are ready stay valid.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        subscribe: pb.Subscribe,
        memory: BatchMemory,
        shard_rows: tuple[int, ...] = (),
    ) -> None:
        self.progress = Progress()
        self._endpoint, self._memory = endpoint, memory
        self._subscribe, self._shard_rows = subscribe, shard_rows
        self._subscribe.client_id = secrets.token_bytes(16)

        self._changed = threading.Condition()
        self._ready: collections.deque[Arrival] = collections.deque()
        self._outcome: ActivationError | None = None
        self._stopped = threading.Event()
        self._calls: list[Call] = []
        self._connection: Connection | None = None
        self._fetched = 0  # Over this connection.
        self._thread = threading.Thread(target=self._run, name="activation-client", daemon=True)

    def start(self) -> None:
        """`stop` works before, during and after this."""
        self._thread.start()

    def peek(self, seconds: float = POLL_SECONDS) -> Arrival | None:
        """Waits a moment for the next batch, which stays in place until `pop`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._ready or self._outcome, seconds):
                self.progress.silent_seconds += seconds  # Not the clock's, since this process may be suspended.
                if self.progress.silent_seconds > _SILENT_SECONDS:
                    self._cancel()
                return None
            if self._outcome and not self._ready:
                raise self._outcome.with_traceback(None)
            return self._ready[0]

    def pop(self, waited_seconds: float) -> None:
        with self._changed:
            self._ready.popleft()
            self._allow(waited_seconds)

    def note_reading(self) -> None:
        """Tells the server that a trainer which is evaluating has not stalled."""
        with self._changed:
            for call in self._calls if self._connection else ():
                call.send(take=pb.Take())

    def stop(self) -> None:
        if forks.inherited():
            return
        self._stopped.set()
        with self._changed:
            self._outcome = self._outcome or ActivationError("The client was closed.")
            self._cancel()
            self._changed.notify_all()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(2)  # A daemon thread that is inside torch when the interpreter exits aborts it.

    def _cancel(self) -> None:
        self.progress.silent_seconds = 0.0
        for call in self._calls:
            call.cancel()

    def _run(self) -> None:
        try:
            while not self._stopped.is_set():
                try:
                    self._fetch(self._connect())
                except Disconnected as error:
                    self.progress.reason = self.progress.failure = str(error)
                finally:
                    self._disconnect()
                self._stopped.wait(RETRY_SECONDS)
        except BaseException as error:
            outcome = error if isinstance(error, ActivationError) else ActivationError(f"Prefetch failed: {error!r}")
            if outcome is not error:
                outcome.__cause__ = error
            with self._changed:
                self._outcome = outcome
                self._changed.notify_all()

    def _fetch(self, connection: Connection) -> None:
        subscribe, info = self._subscribe, connection.started.info
        self.progress.failure = ""
        if not subscribe.HasField("expected"):
            subscribe.expected.CopyFrom(info.identity)
        # The batch size is pinned, because a restarted server may have another default.
        subscribe.batch_size = subscribe.batch_size or info.batch_size
        with self._changed:
            self._connection, self._fetched = connection, 0
            self._allow(None)
        while self._batches_wanted():
            self._keep(connection.next_batch())
        raise EndOfStream("Another batch would pass max_rows.")

    def _keep(self, arrival: Arrival) -> None:
        with self._changed:
            self._subscribe.start.CopyFrom(arrival.header.end)
            self._shard_rows = arrival.shard_rows
            self._fetched += 1
            self._subscribe.earlier_rows += arrival.header.rows * self._subscribe.world_size
            self.progress.advances += 1
            self._ready.append(arrival)
            self._changed.notify_all()

    def _batches_wanted(self) -> int:
        subscribe = self._subscribe
        rows = max(0, subscribe.max_rows - subscribe.earlier_rows) if subscribe.HasField("max_rows") else 2**63
        return rows // (subscribe.batch_size * subscribe.world_size)

    def _allow(self, waited_seconds: float | None) -> None:
        if self._connection:
            room = min(self._connection.started.prefetch - len(self._ready), self._batches_wanted())
            self._connection.allow(self._fetched + room, waited_seconds)

    def _connect(self) -> Connection:
        call = self._call(self._endpoint, self._subscribe)
        answer = call.receive("started", "shards")
        if isinstance(answer, pb.Started):
            return OneServer(call, answer, self._subscribe, self._memory)
        self._disconnect()
        return self._connect_to_shards(list(answer.addresses))

    def _connect_to_shards(self, addresses: list[str]) -> Connection:
        is_validation = self._subscribe.split == pb.SPLIT_VALIDATION
        calls, trainer_id, count = [], 1 + secrets.randbits(48), len(addresses)
        rows = self._shard_rows
        if is_validation or len(rows) != count:  # As when the place was reached in a recording.
            parts = 1 if is_validation else count  # The counts only measure distances.
            rows = tuple((self._subscribe.start.row + shard) // parts for shard in range(parts))
        for shard, row in enumerate(rows):
            subscribe, endpoint = copy.deepcopy(self._subscribe), self._endpoint.of_shard(addresses[shard])
            subscribe.share.CopyFrom(pb.Share(shard=shard, trainer_id=trainer_id))
            if subscribe.HasField("start"):
                subscribe.start.row = row
            calls.append(self._call(endpoint, subscribe, f"shard {shard} at {endpoint.address}: "))
        if is_validation:
            return OneServer(calls[0], calls[0].receive("started"), self._subscribe, self._memory)
        return Shards(calls, self._subscribe, self._memory)

    def _call(self, endpoint: Endpoint, subscribe: pb.Subscribe, label: str = "") -> Call:
        with self._changed:
            if self._stopped.is_set():
                raise Disconnected("the client was closed")
            self._calls.append(Call(endpoint, subscribe, self.progress, label))
            return self._calls[-1]

    def _disconnect(self) -> None:
        with self._changed:
            calls, self._calls, self._connection = self._calls, [], None
        for call in calls:
            call.close()
