"""`activation-server record`"""

import argparse
import contextlib
import logging

from activation_server.commands.settings import config_from
from activation_server.commands.sharding import ToRecord, cluster_options, opened_to_record
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.recording.destination import Destination
from activation_server.recording.recorder import record, stored_bytes, with_recorded_factors
from activation_server.recording.writer import Writer
from activation_server.units import format_bytes

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    config, max_rows = config_from(arguments), arguments.rows
    if config.epochs == "forever" and not max_rows:
        raise InputError("epochs is 'forever', so the recording would never end. Give --rows, or --epochs 1.")
    options = cluster_options(arguments, config.shards, are_called=False)
    with contextlib.ExitStack() as resources:
        destination = resources.enter_context(contextlib.closing(Destination(arguments.out)))
        found = destination.claim()
        if found and max_rows and max_rows < found.rows:
            raise InputError(f"{destination.url!r} already holds {found.rows:,} rows, more than --rows {max_rows}.")
        opened = resources.enter_context(opened_to_record(with_recorded_factors(config, found), options))
        stream = opened.stream
        with contextlib.closing(Writer(destination, found, stream.description, arguments.max_shard_bytes)) as writer:
            expected = _announce(config, opened, max_rows, writer, destination)
            manifest = record(stream, writer, max_rows, expected)
    if max_rows and manifest.rows < max_rows:
        log.warning("The stream ended after %s rows, short of --rows %s.", f"{manifest.rows:,}", max_rows)
    for cause, count in stream.dropped().items():
        if count:
            log.info("Left out in this run: %s %s", f"{count:,}", cause)
    size = format_bytes(sum(shard.bytes for shard in manifest.train + manifest.validation))
    print(f"recorded {manifest.rows:,} rows in {len(manifest.train):,} shards ({size}) to {destination.url}")


def _announce(config: Config, opened: ToRecord, max_rows: int | None, writer: Writer, destination: Destination) -> int:
    """Says what size to expect, and returns the rows."""
    stream, rows = opened.stream, max_rows or int(config.epochs) * opened.epoch_rows()
    size = format_bytes(stored_bytes(stream, rows + config.validation_rows))
    log.info("Expect %s %s rows and %s.", "up to" if max_rows else "about", f"{rows:,}", size)
    if writer.taken.row:
        log.info("Continuing after the %s rows that are there.", f"{writer.taken.row:,}")
    free = destination.free_bytes()
    if free is not None and free < stored_bytes(stream, rows - writer.taken.row):
        log.warning("Only %s is free. If the disk fills, make room and run this again.", format_bytes(free))
    return rows
