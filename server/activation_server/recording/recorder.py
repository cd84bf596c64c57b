"""Records a stream from where its recording stops, and shows how far it has come."""

import contextlib
import logging

import numpy as np
from tqdm import tqdm

from activation_client.core.layout import LABELS
from activation_client.core.recording_format import Manifest
from activation_server.config import Config
from activation_server.recording.writer import Writer
from activation_server.stream.interface import Stream
from activation_server.stream.live import LiveStream
from activation_server.units import format_bytes

log = logging.getLogger(__name__)

_SAMPLED_SEQUENCES = 32
_SEQUENCE_BYTES_PER_ROW = 16
_WORTH_A_LINE = 1 << 14


def record(stream: Stream, writer: Writer, max_rows: int | None, expected_rows: int | None = None) -> Manifest:
    """Until the recording has `max_rows`, or the stream ends."""
    if writer.needs_validation:
        writer.write_validation(stream.validation())
    bar = tqdm(total=expected_rows, initial=writer.taken.row, desc="Recording", unit=" rows", unit_scale=True)
    with bar, contextlib.closing(stream.read(writer.taken)) as steps:
        while writer.taken.row != max_rows and (step := next(steps, None)):
            if step.rows:
                writer.append(step.rows[: max_rows and max_rows - writer.taken.row])
                bar.update(writer.taken.row - bar.n)
        bar.total = bar.n
    return writer.finish()


def with_recorded_factors(config: Config, found: Manifest | None) -> Config:
    """On other hardware the estimate comes out slightly different, and one recording must have one scale."""
    if found and config.normalize == found.config.get("normalize") and config.n_sites in (None, len(found.factors)):
        return config.model_copy(update={"normalize": found.factors})
    return config


def estimate_epoch_rows(stream: LiveStream) -> int:
    """Data that is not yet tokens has to be read for this. It goes into the token log, so it is read only once."""
    sequences, limit = stream.sequences, _WORTH_A_LINE

    def rows_in(count: int) -> int:
        sample = np.unique(np.linspace(0, count - 1, _SAMPLED_SEQUENCES).astype(int)).tolist()
        return round(count * np.mean([sequences.get(index).keep.sum() for index in sample]))

    while (count := sequences.count(limit)) == limit:
        size = format_bytes(stored_bytes(stream, rows_in(count)))
        log.info("Measuring the data: %s sequences so far, or about %s. --rows skips this.", f"{count:,}", size)
        limit *= 2
    return rows_in(count)


def stored_bytes(stream: Stream, rows: int) -> int:
    return rows * (stream.description.layout.row_bytes + LABELS.itemsize + _SEQUENCE_BYTES_PER_ROW)
