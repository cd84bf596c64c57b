"""`activation-server record`"""

import argparse
import contextlib
import logging

from activation_server.buffer.assembly import open_stream
from activation_server.buffer.live import LiveStream
from activation_server.commands.settings import config_from
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.recording.destination import Destination
from activation_server.recording.recorder import estimate_epoch_rows, record, stored_bytes, with_recorded_factors
from activation_server.recording.writer import Writer
from activation_server.units import format_bytes

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    config, max_rows = config_from(arguments), arguments.rows
    if config.epochs == "forever" and not max_rows:
        raise InputError("epochs is 'forever', so the recording would never end. Give --rows, or --epochs 1.")
    with contextlib.closing(Destination(arguments.out)) as destination:
        found = destination.claim()
        if found and max_rows and max_rows < found.rows:
            raise InputError(f"{destination.url!r} already holds {found.rows:,} rows, more than --rows {max_rows}.")
        stream = open_stream(with_recorded_factors(config, found), buffers=1)
        with contextlib.closing(Writer(destination, found, stream.description, arguments.max_shard_bytes)) as writer:
            expected = _announce(config, stream, max_rows, writer, destination)
            manifest = record(stream, writer, max_rows, expected)
    if max_rows and manifest.rows < max_rows:
        log.warning("The stream ended after %s rows, short of --rows %s.", f"{manifest.rows:,}", max_rows)
    for cause, count in stream.dropped().items():
        if count:
            log.info("Left out in this run: %s %s", f"{count:,}", cause)
    size = format_bytes(sum(shard.bytes for shard in manifest.train + manifest.validation))
    print(f"recorded {manifest.rows:,} rows in {len(manifest.train):,} shards ({size}) to {destination.url}")


def _announce(
    config: Config, stream: LiveStream, max_rows: int | None, writer: Writer, destination: Destination
) -> int:
    """Says what size to expect, and returns the rows."""
    rows = max_rows or int(config.epochs) * estimate_epoch_rows(stream)
    size = format_bytes(stored_bytes(stream, rows + config.validation_rows))
    log.info("Expect %s %s rows and %s.", "up to" if max_rows else "about", f"{rows:,}", size)
    if writer.taken.row:
        log.info("Continuing after the %s rows that are there.", f"{writer.taken.row:,}")
    free = destination.free_bytes()
    if free is not None and free < stored_bytes(stream, rows - writer.taken.row):
        log.warning("Only %s is free. If the disk fills, make room and run this again.", format_bytes(free))
    return rows
