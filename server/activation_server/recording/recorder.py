"""Records a stream from where its recording stops, and shows how far it has come."""

import bisect
import contextlib
import logging

import numpy as np
from tqdm import tqdm

from activation_client.recording_format import Manifest
from activation_server.buffer.rows import Stream
from activation_server.recording.encoding import LABEL_BYTES, slice_rows
from activation_server.recording.writer import Writer
from activation_server.units import format_bytes

log = logging.getLogger(__name__)

_SAMPLED_SEQUENCES = 32
_WORTH_A_LINE = 1 << 14


def record(stream: Stream, writer: Writer, max_rows: int | None, expected_rows: int | None = None) -> Manifest:
    """Until the recording has `max_rows`, or the stream ends."""
    if writer.needs_validation:
        writer.write_validation(stream.validation())
    bar = tqdm(total=expected_rows, initial=writer.taken.row, desc="Recording", unit=" rows", unit_scale=True)
    with bar, contextlib.closing(stream.read(writer.taken)) as steps:
        while writer.taken.row != max_rows and (step := next(steps, None)):
            if step.rows:
                writer.append(slice_rows(step.rows, 0, max_rows and max_rows - writer.taken.row))
                bar.update(writer.taken.row - bar.n)
        bar.total = bar.n
    return writer.finish()


def estimate_epoch_rows(stream: Stream, skip_positions: int) -> int:
    """Data that is not yet tokens has to be read for this. It goes into the token log, so it is read only once."""

    def is_past_the_end(sequence: int) -> bool:
        try:
            stream.trace(sequence)
        except IndexError:
            return True
        return False

    def mean_rows(n_sequences: int) -> float:
        sample = np.unique(np.linspace(0, n_sequences - 1, _SAMPLED_SEQUENCES).astype(int)).tolist()
        return float(np.mean([max(0, len(stream.trace(id).token_ids) - skip_positions) for id in sample]))

    known = 1
    while not is_past_the_end(2 * known - 1):
        known *= 2
        if known >= _WORTH_A_LINE:
            size = format_bytes(stored_bytes(stream, int(known * mean_rows(1))))
            log.info("Measuring the data: %s sequences so far, or about %s. --rows skips this.", f"{known:,}", size)
    count = bisect.bisect_left(range(2 * known), True, lo=known, key=is_past_the_end)
    return round(count * mean_rows(count))


def stored_bytes(stream: Stream, rows: int) -> int:
    return rows * (stream.description.row_bytes + LABEL_BYTES)
