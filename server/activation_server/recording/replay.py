"""A finished recording as a `Stream`."""

from collections.abc import Generator
from typing import Literal

import numpy as np

from activation_client.recording_format import RecordingError
from activation_server.buffer.rows import FIRST_RESHUFFLED_PAGE, Description, Position, PositionError, Rows, Step, Trace
from activation_server.errors import InputError
from activation_server.recording.reader import ShardReader
from activation_server.recording.reshuffle import Reshuffle
from activation_server.recording.store import Store


class ReplayStream:
    """The recorded rows at the live stream's own positions, and then `epochs - 1` reshuffles of them."""

    def __init__(self, url: str, epochs: int | Literal["forever"] = 1, batch_size: int | None = None) -> None:
        try:
            folder = Store(url)
            self.manifest = manifest = folder.finished_manifest()
            folder.check_sizes(manifest)
        except RecordingError as error:
            raise InputError(str(error)) from error
        self.description = Description(
            sites=[(site["model"], site["hook"]) for site in manifest.sites],
            d_model=manifest.d_model,
            batch_size=batch_size or manifest.batch_size,
            factors=manifest.factors,
            mean=np.array(manifest.mean, np.float32),
            std=np.array(manifest.std, np.float32),
            fingerprint=manifest.fingerprint,
            config=manifest.config,
        )
        self.is_local = folder.is_local
        self._repeats = None if epochs == "forever" else epochs - 1
        self._train = ShardReader(folder, manifest, manifest.train)
        self._validation = ShardReader(folder, manifest, manifest.validation)
        self._reshuffle = Reshuffle(self._train, manifest.row_bytes)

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
        for number in range(len(self._validation.shards)):
            yield self._validation.load(number)

    def trace(self, sequence: int) -> Trace:
        raise InputError(
            "This server replays a recording, which holds rows and not their sequences. "
            "Ask a live server with the recording's config: the ids are the same."
        )

    def dropped(self) -> dict[str, int]:
        return {}
