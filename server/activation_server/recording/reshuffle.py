"""Replay's later epochs: every recorded row once more, in an order that depends only on the recording.

The shards are put in a seeded order, and each is dealt into `_MIX` random parts. Page p takes part j of the shard at
place p + j, round the end, and is permuted. So each page needs one more shard to be read, and `_MIX` to be held.

No live stream has these rows in this order, so their positions are marked. They keep the last recorded epoch, and
their pages are numbered from far past any real one, at a base that is particular to the recording.
"""

import itertools
from collections.abc import Generator, Iterator

import numpy as np
import torch

from activation_server.buffer.rows import FIRST_RESHUFFLED_PAGE, LABEL, Position, Rows, Step
from activation_server.digests import digest_json
from activation_server.randomness import derive_key, permutation
from activation_server.recording.reader import Held, ShardReader, arrival

_VERSION = 1  # Raise it with any change to the order. States that were saved under the old one are then refused.
_MIX = 4
SHARDS_HELD = _MIX + 1
"""The most that one pass holds, counting the one that is on its way."""
_STEP_BYTES = 4_000_000  # A step's rows are copied three times, which is cheap while they stay in the CPU's cache.
_PAGE_BITS, _TAG_BITS = 28, 24


class Reshuffle:
    """Pages are numbered on from one epoch to the next, and each epoch has as many as there are shards."""

    def __init__(self, reader: ShardReader, row_bytes: int) -> None:
        self._reader = reader
        self._step_rows = max(1, _STEP_BYTES // row_bytes)
        self._sizes = [shard.rows for shard in reader.shards]
        self._mix = min(_MIX, len(self._sizes))
        # The order does not depend on the values, so the same recording made on other hardware has the same one.
        layout = digest_json([_VERSION, [(shard.rows, shard.end) for shard in reader.shards]])
        self._key = derive_key("replay", layout)
        tag = derive_key(layout, *(shard.checksum for shard in reader.shards)) % (1 << _TAG_BITS)
        self._base = FIRST_RESHUFFLED_PAGE + (tag << _PAGE_BITS)

    def holds(self, position: Position) -> bool:
        return position.epoch == self._reader.end.epoch and 0 <= position.page - self._base < 1 << _PAGE_BITS

    def read(self, start: Position, repeats: int | None) -> Generator[Step, None, None]:
        """`start` is the recording's end, or a position that it `holds`. `repeats` is None for no end."""
        n_shards, row = len(self._sizes), start.row
        first, offset = (start.page - self._base, start.offset) if self.holds(start) else (0, 0)
        stop = 1 << _PAGE_BITS if repeats is None else min(repeats * n_shards, 1 << _PAGE_BITS)
        held: dict[int, Held] = {}
        coming = {}
        for (page, numbers), (_, following) in itertools.pairwise(self._pages(first, stop)):
            held = {number: held[number] for number in numbers if number in held}
            for number in numbers:
                if number not in held and number not in coming:
                    coming[number] = self._reader.prefetch(number)
            for number in list(coming):
                held[number] = yield from arrival(coming.pop(number))
            if wanted := [number for number in following if number not in held]:
                coming[wanted[0]] = self._reader.prefetch(wanted[0])
            for rows in self._deal(page, numbers, held, offset, row):
                row += len(rows.labels)
                yield Step("reshuffling the recording", rows, buffer_fill=1.0)
            offset = 0

    def _pages(self, first: int, stop: int) -> Iterator[tuple[int, list[int]]]:
        """Each page and its shards, and then a blank one."""
        n_shards, order = len(self._sizes), None
        for page in range(first, stop):
            repeat, place = divmod(page, n_shards)
            if order is None or not place:
                order = permutation(derive_key(self._key, "shards", repeat), n_shards)
            yield page, [int(order[(place + part) % n_shards]) for part in range(self._mix)]
        yield stop, []

    def _deal(self, page: int, numbers: list[int], held: dict[int, Held], offset: int, row: int) -> Iterator[Rows]:
        repeat = page // len(self._sizes)
        picks = [
            permutation(derive_key(self._key, "rows", repeat, number), self._sizes[number])[part :: self._mix]
            for part, number in enumerate(numbers)
        ]
        order = permutation(derive_key(self._key, "page", page), sum(map(len, picks)))
        from_shard, from_row = np.repeat(numbers, list(map(len, picks)))[order], np.concatenate(picks)[order]
        for first in range(offset, len(order), self._step_rows):
            here = slice(first, first + self._step_rows)
            labels = np.empty(len(order[here]), LABEL)
            shards = {number: held[number].rows() for number in numbers}
            acts = np.empty((len(labels), *shards[numbers[0]].acts.shape[1:]), np.int16)
            for number, shard in shards.items():
                targets = np.flatnonzero(from_shard[here] == number)
                sources = from_row[here][targets]
                labels[targets] = shard.labels[sources]
                acts[targets] = shard.acts.view(torch.int16).numpy()[sources]
            labels["page"], labels["offset"] = self._base + page, np.arange(first, first + len(labels))
            values = torch.from_numpy(acts).view(torch.bfloat16)
            yield Rows(self._reader.end.epoch, row + first - offset, labels, values)
