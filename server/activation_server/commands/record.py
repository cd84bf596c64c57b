"""`activation-server record`"""

import argparse
import contextlib
import logging
from functools import partial

from activation_client.core.recording_format import Manifest
from activation_server.cluster.options import cluster_options
from activation_server.cluster.placement import prepare_for_ray
from activation_server.cluster.recorded import start_for_recorder
from activation_server.commands.settings import config_from
from activation_server.errors import InputError
from activation_server.recording.destination import Destination
from activation_server.recording.recorder import record, stored_bytes
from activation_server.recording.writer import check_format, end_unfinished
from activation_server.startup import Recorder, open_recorder
from activation_server.units import format_bytes

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    max_rows = arguments.rows
    with contextlib.ExitStack() as resources:
        destination = resources.enter_context(contextlib.closing(Destination(arguments.out)))
        found = destination.claim()
        if found and max_rows and max_rows < found.rows:
            raise InputError(f"{destination.url!r} already holds {found.rows:,} rows, more than --rows {max_rows}.")
        if found and max_rows == found.rows and not found.complete:
            return _print_result(end_unfinished(destination, found), destination)
        check_format(found, destination.url)  # Before the models are loaded.
        config = config_from(arguments)
        if config.epochs == "forever" and not max_rows:
            raise InputError("epochs is 'forever', so the recording would never end. Give --rows, or --epochs 1.")
        options = cluster_options(arguments, config.shards)
        prepare_for_ray(options, config.shards)
        start_shards = partial(start_for_recorder, options, resources)
        recorder = open_recorder(
            config, lambda activity: None, destination, found, arguments.max_file_bytes, start_shards
        )
        resources.callback(recorder.writer.close)
        manifest = record(recorder.stream, recorder.writer, max_rows, _announce(recorder, max_rows))
    if max_rows and manifest.rows < max_rows:
        log.warning("The stream ended after %s rows, short of --rows %s.", f"{manifest.rows:,}", max_rows)
    for cause, count in recorder.stream.dropped().items():
        if count:
            log.info("Left out of the data read so far, which is ahead of the recording: %s %s", f"{count:,}", cause)
    _print_result(manifest, destination)


def _print_result(manifest: Manifest, destination: Destination) -> None:
    size = format_bytes(sum(file.bytes for file in manifest.train + manifest.validation))
    print(f"recorded {manifest.rows:,} rows in {len(manifest.train):,} files ({size}) to {destination.url}")


def _announce(recorder: Recorder, max_rows: int | None) -> int:
    """Says what size to expect, and returns the rows."""
    config, stream, writer = recorder.config, recorder.stream, recorder.writer
    rows = max_rows or int(config.epochs) * recorder.epoch_rows()
    size = format_bytes(stored_bytes(stream, rows + config.validation_rows))
    log.info("Expect %s %s rows and %s.", "up to" if max_rows else "about", f"{rows:,}", size)
    if writer.taken.row:
        log.info("Continuing after the %s rows that are there.", f"{writer.taken.row:,}")
    free = recorder.destination.free_bytes()
    if free is not None and free < stored_bytes(stream, rows - writer.taken.row):
        log.warning("Only %s is free. If the disk fills, make room and run this again.", format_bytes(free))
    return rows
