"""The background thread that keeps a few batches ready, through any number of reconnections."""

import collections
import copy
import secrets
import threading

from activation_client import forks
from activation_client.endpoint import RETRY_SECONDS, Endpoint
from activation_client.errors import ActivationError, EndOfStream
from activation_client.gathering import Gathering
from activation_client.landing import Arrival, Landing
from activation_client.link import Disconnected, Link, Pulse
from activation_client.patience import POLL_SECONDS, Patience
from activation_client.v1 import activations_pb2 as pb

_SILENT_SECONDS = 15.0  # A live server speaks several times a second to a trainer that waits.


class Reader:
    def __init__(
        self,
        endpoint: Endpoint,
        subscribe: pb.Subscribe,
        shard_rows: tuple[int, ...],
        landing: Landing,
        rows_wanted: int | None,
    ) -> None:
        self._endpoint = endpoint
        self._subscribe, self._shard_rows = subscribe, shard_rows  # They move on as batches arrive.
        self._subscribe.client_id = secrets.token_bytes(16)
        self._landing = landing
        self._rows_wanted = rows_wanted

        self._changed = threading.Condition()
        self._ready: collections.deque[Arrival] = collections.deque()
        self._outcome: ActivationError | None = None
        self._stopped = threading.Event()

        self._pulse = Pulse()
        self._links: list[Link] = []
        self._prefetch = 0
        self._global_batch = 1
        self._credited: Link | None = None
        self._outstanding = 0
        self._gathering: Gathering | None = None

        self._thread = threading.Thread(target=self._run, name="activation-client", daemon=True)

    def start(self) -> None:
        """`stop` works before, during and after this."""
        self._thread.start()

    def peek(self, timeout: float) -> Arrival:
        """Waits for the next batch, which stays in place until `pop`."""
        patience, pulse = Patience(self._endpoint.address, timeout), self._pulse
        with self._changed:
            advances, messages, heard_at = pulse.advances, pulse.messages, 0.0
            while not self._ready:
                if self._outcome:
                    raise self._outcome.with_traceback(None)
                self._changed.wait(POLL_SECONDS)
                patience.check(pulse.reason, progressed=pulse.advances != advances)
                advances = pulse.advances
                if pulse.messages != messages:
                    messages, heard_at = pulse.messages, patience.waited
                elif patience.waited - heard_at > _SILENT_SECONDS:
                    heard_at = patience.waited
                    self._cancel()
            return self._ready[0]

    def pop(self, waited_seconds: float) -> None:
        with self._changed:
            self._ready.popleft()
            self._give_credit(waited_seconds)
            if self._gathering:
                self._gathering.note_read(waited_seconds)
                self._changed.notify_all()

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
        for link in self._links:
            link.cancel()

    def _run(self) -> None:
        try:
            while not self._stopped.is_set():
                try:
                    self._read_until_disconnected()
                except Disconnected as error:
                    self._pulse.reason = str(error)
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

    def _read_until_disconnected(self) -> None:
        link = self._connect(self._endpoint, self._subscribe)
        answer = link.receive("started", "shards")
        if isinstance(answer, pb.Started):
            return self._read_batches(link, answer)
        self._disconnect()
        if self._subscribe.split == pb.SPLIT_VALIDATION:
            [link] = self._connect_to_shards(answer.addresses[:1])
            return self._read_batches(link, link.receive("started"))
        self._gather(Gathering(self._connect_to_shards(list(answer.addresses)), self._subscribe, self._landing))

    def _connect(self, endpoint: Endpoint, subscribe: pb.Subscribe, label: str = "") -> Link:
        with self._changed:
            if self._stopped.is_set():
                raise Disconnected("the client was closed")
            self._links.append(Link(endpoint, subscribe, self._pulse, label))
            return self._links[-1]

    def _connect_to_shards(self, addresses: list[str]) -> list[Link]:
        links, trainer_id, count = [], 1 + secrets.randbits(48), len(addresses)
        rows = self._shard_rows
        if len(rows) != count:  # The place was reached in a recording. The counts only measure distances.
            rows = tuple((self._subscribe.start.row + shard) // count for shard in range(count))
        for shard, address in enumerate(addresses):
            subscribe, endpoint = copy.deepcopy(self._subscribe), self._endpoint.of_shard(address)
            subscribe.share.CopyFrom(pb.Share(shard=shard, trainer_id=trainer_id))
            if subscribe.HasField("start"):
                subscribe.start.row = rows[shard]
            links.append(self._connect(endpoint, subscribe, f"shard {shard} at {endpoint.address}: "))
        return links

    def _disconnect(self) -> None:
        with self._changed:
            links, self._links = self._links, []
            self._credited, self._outstanding, self._gathering = None, 0, None
        for link in links:
            link.close()

    def _read_batches(self, link: Link, started: pb.Started) -> None:
        link.attach(started)
        with self._changed:
            self._start(started)
            self._credited = link
            self._give_credit(0.0)
        while isinstance(header := link.receive("header", "end"), pb.BatchHeader):
            if self._subscribe.HasField("start") and header.start != self._subscribe.start:
                raise link.broke("sent a batch that does not follow the last one")
            payload = self._landing.allocate(header.payload_bytes)
            link.read_payload(header, [payload.numpy()])
            self._shelve(Arrival(header, started.info, self._landing.deliver(payload)))
            del payload  # So that its memory is free for reuse once the trainer lets go of it.
        raise EndOfStream(f"The stream has ended. Its last {header.rows_left_out} rows did not fill a batch.")

    def _gather(self, gathering: Gathering) -> None:
        with self._changed:
            self._start(gathering.started)
            self._gathering = gathering
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._room() > 0 or self._stopped.is_set())
                if self._stopped.is_set():
                    return
                room = self._room()
            if arrival := gathering.step(room):
                self._shelve(arrival)

    def _start(self, started: pb.Started) -> None:
        if not self._subscribe.HasField("expected"):
            self._subscribe.expected.CopyFrom(started.info.identity)
        # The batch size is pinned, because a restarted server may have another default.
        self._subscribe.batch_size = self._subscribe.batch_size or started.info.batch_size
        self._global_batch = self._subscribe.batch_size * self._subscribe.world_size
        self._prefetch = started.prefetch
        self._stop_at_max_rows()

    def _shelve(self, arrival: Arrival) -> None:
        with self._changed:
            self._subscribe.start.CopyFrom(arrival.header.end)
            self._shard_rows = arrival.shard_rows
            self._outstanding -= 1
            if self._rows_wanted is not None:
                self._rows_wanted -= self._global_batch
            self._pulse.advances += 1
            self._ready.append(arrival)
            self._changed.notify_all()
        self._stop_at_max_rows()

    def _stop_at_max_rows(self) -> None:
        if self._rows_wanted is not None and self._rows_wanted < self._global_batch:
            raise EndOfStream("Another batch would pass max_rows.")

    def _room(self) -> int:
        """How many more batches may be on their way."""
        room = self._prefetch - len(self._ready)
        return room if self._rows_wanted is None else min(room, self._rows_wanted // self._global_batch)

    def _give_credit(self, waited_seconds: float) -> None:
        if self._credited and (room := self._room()) > self._outstanding:
            self._credited.send(credit=pb.Credit(batches=room - self._outstanding, waited_seconds=waited_seconds))
            self._outstanding = room
