"""Takes the stream's rows as they come, and stores them as shards."""

import json
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from activation_client.recording_format import MANIFEST, Manifest, Shard, checksum, shard_name
from activation_server import outages, revisions
from activation_server.buffer.rows import BEGINNING, Description, Position, Rows
from activation_server.errors import InputError
from activation_server.recording.destination import Destination
from activation_server.recording.encoding import encode_manifest, encode_shard, end_of, new_manifest, slice_rows
from activation_server.recording.reader import ShardReader

DEFAULT_SHARD_BYTES = 128 << 20

_MANIFEST_BYTES_PER_SHARD = 256 << 10
"""A larger manifest is rewritten less often, so that its cost for each shard stays below this."""


class Writer:
    """Call it from one thread. `reader` and `stored` may be used from any.

    Where shards are cut depends only on the rows, so a run that was interrupted ends with an unbroken run's bytes.
    """

    def __init__(
        self, destination: Destination, found: Manifest | None, description: Description, max_shard_bytes: int | None
    ) -> None:
        """`found` is what `destination.claim()` returned. With no `max_shard_bytes`, a recording keeps its own."""
        size = max_shard_bytes or (found.max_shard_bytes if found else DEFAULT_SHARD_BYTES)
        wanted = new_manifest(description, size)
        if size < wanted.row_bytes:
            raise InputError(f"--max-shard-bytes is {size}, which is less than one row of {wanted.row_bytes} bytes.")
        if found:
            _check_same(found, wanted, destination.url)
        self._destination = destination
        self._manifest = found or wanted
        self.rows_per_shard = size // wanted.row_bytes
        self.reader = ShardReader(destination, self._manifest, list(self._manifest.train))
        self.taken = self.stored
        """Where the next rows must start."""
        self._pending: list[Rows] = []
        self._submitted: list[Rows] = []
        self._n_shards = len(self._manifest.train)  # Counting the one that is being stored.
        self._may_top_up = self._n_shards > 0
        self._shards_until_listing = 0
        self._thread = ThreadPoolExecutor(1, "record")  # So that the harvest goes on while a shard is stored.
        self._storing: Future[None] | None = None
        self._closed = threading.Event()
        if not found:
            self._list()

    @property
    def stored(self) -> Position:
        """`reader` has every row before this."""
        return self.reader.end

    @property
    def latest(self) -> list[Rows]:
        """The rows that are still in memory, which include all from `stored` to `taken`."""
        return self._submitted + self._pending

    @property
    def needs_validation(self) -> bool:
        return not (self._manifest.validation or self._n_shards)

    def write_validation(self, split: Iterable[Rows]) -> None:
        """Comes before any `append`. It is listed all at once, so that a crash never leaves part of it."""
        shards = [self._write("validation", number, parts) for number, parts in enumerate(self._group(split))]
        self._manifest = replace(self._manifest, validation=shards)
        self._list()

    def obstacle(self, rows: Rows) -> Future[None] | None:
        """What `append` would wait for: the last shard is still being stored, and these rows may complete another."""
        is_storing = self._storing and not self._storing.done()
        held = sum(len(part.labels) for part in (*self._pending, rows))
        return self._storing if is_storing and held >= self.rows_per_shard else None

    def append(self, rows: Rows) -> None:
        """Takes the rows that follow `taken`, and keeps them uncopied. Raises if an earlier shard was not stored."""
        if not len(rows.labels):
            return
        if rows.first_row != self.taken.row or end_of(slice_rows(rows, 0, 1)) <= self.taken:
            raise ValueError(f"Rows from {rows.first_row} on do not follow {self.taken}.")
        self.reopen_last_shard()
        self.taken = end_of(rows)
        for parts in self._cut(rows, self._pending):
            self._submit(parts)

    def finish(self) -> Manifest:
        if self._pending:
            self._submit(self._pending[:])
            self._pending.clear()
        self._wait()
        if self.stored == BEGINNING:
            raise InputError("The stream has no rows to record.")
        done = replace(self._manifest, complete=True, train=self.reader.shards)
        self._destination.remove_unlisted(done)
        if done != self._manifest:
            self._list(complete=True)
        return done

    def close(self) -> None:
        """Waits for the shard that is being stored, but not for an outage. Other rows are harvested again next time."""
        self._closed.set()
        self._thread.shutdown()

    def _cut(self, rows: Rows, pending: list[Rows]) -> Iterator[list[Rows]]:
        """The shards that `rows` complete. What is left over stays in `pending`."""
        while len(rows.labels):
            if not pending or pending[0].epoch == rows.epoch:
                room = self.rows_per_shard - (rows.first_row - pending[0].first_row if pending else 0)
                pending.append(slice_rows(rows, 0, room))
                if len(rows.labels) < room:
                    return
                rows = slice_rows(rows, room)
            yield pending[:]
            pending.clear()

    def _group(self, split: Iterable[Rows]) -> Iterator[list[Rows]]:
        pending: list[Rows] = []
        for rows in split:
            yield from self._cut(rows, pending)
        if pending:
            yield pending

    def reopen_last_shard(self) -> None:
        """A recording that was ended by --rows may be made longer, and then its short last shard is filled up."""
        may_top_up, self._may_top_up = self._may_top_up, False
        if may_top_up and self.reader.shards[-1].rows < self.rows_per_shard:
            self._n_shards -= 1
            self._pending.append(self.reader.load(self._n_shards))
            self.reader.truncate(self._n_shards)

    def _submit(self, parts: list[Rows]) -> None:
        self._wait()
        self._submitted = parts
        self._storing = self._thread.submit(self._store, self._n_shards, parts)
        self._n_shards += 1

    def _wait(self) -> None:
        if self._storing:
            self._storing.result()

    def _store(self, number: int, parts: list[Rows]) -> None:
        with outages.until(self._closed):
            if self._manifest.complete or number < len(self._manifest.train):
                self._list()  # Without the shard that is being filled up, because a listed file must never change.
            self.reader.extend(self._write("train", number, parts))
            self._shards_until_listing -= 1
            if self._shards_until_listing < 0:
                self._list()

    def _write(self, split: str, number: int, parts: list[Rows]) -> Shard:
        name, data, end = shard_name(split, number), encode_shard(parts, self._manifest), end_of(parts[-1])
        self._destination.write(name, data)
        return Shard(name, end.row - parts[0].first_row, len(data), checksum(data), (end.epoch, end.page, end.offset))

    def _list(self, complete: bool = False) -> None:
        manifest = replace(self._manifest, complete=complete, train=self.reader.shards[:])
        data = encode_manifest(manifest)
        self._destination.write(MANIFEST, data)
        self._manifest, self._shards_until_listing = manifest, len(data) // _MANIFEST_BYTES_PER_SHARD


def _check_same(found: Manifest, wanted: Manifest, url: str) -> None:
    """Not the config: it may gain keys, and most of its keys decide neither rows nor values."""
    old, new = ({**manifest.fingerprint, "--max-shard-bytes": manifest.max_shard_bytes} for manifest in (found, wanted))
    if old == new:  # With other models or data the factors differ too, and naming them would only distract.
        old, new = {"the list of factors": found.factors}, {"the list of factors": wanted.factors}
    differences = [
        f"{name} was {json.dumps(old.get(name)):.200} and is now {json.dumps(new.get(name)):.200}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
    if differences:
        raise InputError(
            f"{url!r} holds another recording: {'; '.join(differences)}. Give an empty or new folder."
            + revisions.advice(found.fingerprint, wanted.fingerprint)
        )
