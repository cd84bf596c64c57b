"""A finished recording as a `Stream`, whose later epochs serve every row once more in a new order.

The files are put in a seeded order, and each is dealt into `_MIX` random parts. Page p takes part j of the file at
place p + j, round the end, and is permuted. So each page needs one more file to be read, and `_MIX` to be held.

No live stream has these rows in this order, so their positions are marked. They keep the last recorded epoch, and
their pages are numbered from far past any real one, at a base that is particular to the recording.
"""

import itertools
from collections.abc import Generator, Iterator
from typing import Literal

import numpy as np

from activation_client.core.layout import BITS, FIRST_VALIDATION_ID, LABELS
from activation_client.core.recording_format import RecordingError
from activation_server.errors import InputError
from activation_server.randomness import derive_key, permutation
from activation_server.recording.destination import RemoteFolder
from activation_server.recording.reader import FileReader, arrival
from activation_server.storage.digests import digest_json
from activation_server.stream.interface import Description, Overview, Step, Trace
from activation_server.stream.rows import FIRST_RESHUFFLED_PAGE, Position, PositionError, Rows

_VERSION = 1  # Raise it with any change to the order. States that were saved under the old one are then refused.
_MIX = 4
FILES_HELD = _MIX + 1
"""The most that one pass holds, counting the one that is on its way."""
_STEP_BYTES = 4_000_000  # A step's rows are copied twice, which is cheap while they stay in the CPU's cache.
_PAGE_BITS, _TAG_BITS = 28, 24


class Reshuffle:
    """A replay's later epochs. Pages are numbered on from epoch to epoch, and an epoch has one for each file."""

    def __init__(self, reader: FileReader, row_bytes: int) -> None:
        self._reader = reader
        self._step_rows = max(1, _STEP_BYTES // row_bytes)
        self._sizes = [file.rows for file in reader.files]
        self._mix = min(_MIX, len(self._sizes))
        # The order does not depend on the values, so the same recording made on other hardware has the same one.
        layout = digest_json([_VERSION, [(file.rows, file.end) for file in reader.files]])
        self._key = derive_key("replay", layout)
        tag = derive_key(layout, *(file.checksum for file in reader.files)) % (1 << _TAG_BITS)
        self._base = FIRST_RESHUFFLED_PAGE + (tag << _PAGE_BITS)

    def holds(self, position: Position) -> bool:
        return position.epoch == self._reader.end.epoch and 0 <= position.page - self._base < 1 << _PAGE_BITS

    def read(self, start: Position, repeats: int | None) -> Generator[Step, None, None]:
        """`start` is the recording's end, or a position that it `holds`. `repeats` is None for no end."""
        n_files, row = len(self._sizes), start.row
        first, offset = (start.page - self._base, start.offset) if self.holds(start) else (0, 0)
        stop = 1 << _PAGE_BITS if repeats is None else min(repeats * n_files, 1 << _PAGE_BITS)
        held: dict[int, Rows] = {}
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
                row += len(rows)
                yield Step("reshuffling the recording", rows, buffer_fill=1.0)
            offset = 0

    def _pages(self, first: int, stop: int) -> Iterator[tuple[int, list[int]]]:
        """Each page and its files, and then a blank one."""
        n_files, order = len(self._sizes), None
        for page in range(first, stop):
            repeat, place = divmod(page, n_files)
            if order is None or not place:
                order = permutation(derive_key(self._key, "shards", repeat), n_files)
            yield page, [int(order[(place + part) % n_files]) for part in range(self._mix)]
        yield stop, []

    def _deal(self, page: int, numbers: list[int], held: dict[int, Rows], offset: int, row: int) -> Iterator[Rows]:
        repeat = page // len(self._sizes)
        picks = [
            permutation(derive_key(self._key, "rows", repeat, number), self._sizes[number])[part :: self._mix]
            for part, number in enumerate(numbers)
        ]
        order = permutation(derive_key(self._key, "page", page), sum(map(len, picks)))
        from_file, from_row = np.repeat(numbers, list(map(len, picks)))[order], np.concatenate(picks)[order]
        for first in range(offset, len(order), self._step_rows):
            here = slice(first, first + self._step_rows)
            labels = np.empty(len(order[here]), LABELS)
            values = np.empty((len(labels), held[numbers[0]].values.shape[1]), BITS)
            for number in numbers:
                file, targets = held[number], np.flatnonzero(from_file[here] == number)
                sources = from_row[here][targets]
                labels[targets] = file.labels[sources]
                values[targets] = file.values[sources]
            labels["page"], labels["offset"] = self._base + page, np.arange(first, first + len(labels))
            yield Rows(self._reader.end.epoch, row + first - offset, labels, values)


class ReplayStream:
    """A `Stream` of the recorded rows at the live stream's own positions, and then `epochs - 1` reshuffles."""

    def __init__(self, url: str, epochs: int | Literal["forever"] = 1, batch_size: int | None = None) -> None:
        try:
            folder = RemoteFolder(url)
            self.manifest = manifest = folder.finished_manifest()
            folder.check_sizes(manifest)
        except RecordingError as error:
            raise InputError(str(error)) from error
        self.description = Description(
            sites=[(site["model"], site["hook"]) for site in manifest.sites],
            layout=manifest.layout,
            batch_size=batch_size or manifest.batch_size,
            factors=manifest.factors,
            mean=np.concatenate(manifest.mean, dtype=np.float32),
            std=np.concatenate(manifest.std, dtype=np.float32),
            fingerprint=manifest.fingerprint,
            config=manifest.config,
        )
        self._repeats = None if epochs == "forever" else epochs - 1
        self._train = FileReader(folder, manifest, manifest.train)
        self._validation = FileReader(folder, manifest, manifest.validation)
        self._reshuffle = Reshuffle(self._train, manifest.layout.row_bytes)

    def check(self, start: Position) -> None:
        """Raises `PositionError` for a position that this recording never leads to."""
        if self._reshuffle.holds(start):
            return
        if start.page >= FIRST_RESHUFFLED_PAGE:
            raise PositionError(
                "The state was saved in a reshuffled epoch of another recording. Only that recording can continue it."
            )
        if start > self._train.end:
            raise PositionError(
                f"The state is at row {start.row:,} of the live stream, and the recording ends at row "
                f"{self._train.end.row:,}. Use a live server, or record more rows."
            )

    def read(self, start: Position) -> Generator[Step, None, None]:
        self.check(start)
        if not self._reshuffle.holds(start):
            start = yield from self._train.read(start)
        yield from self._reshuffle.read(start, self._repeats)

    def validation(self) -> Generator[Rows, None, None]:
        for number in range(len(self._validation.files)):
            yield self._validation.load(number)

    def trace(self, sequence: int) -> Trace:
        if self.manifest.format == 1:
            raise InputError(
                "This server replays a recording of format 1, which holds rows and not their sequences. "
                "Ask a live server with the recording's config: the ids are the same."
            )
        return (self._validation if sequence >= FIRST_VALIDATION_ID else self._train).trace(sequence)

    def overview(self) -> Overview:
        return Overview(None if self._repeats is None else 1 + self._repeats, self.manifest.rows, is_exact=True)

    def dropped(self) -> dict[str, int]:
        return {}
