"""`activation-server serve`"""

import argparse
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

from pydantic import ByteSize

from activation_client.endpoint import read_token
from activation_server.buffer.assembly import open_stream
from activation_server.cluster.front import Front
from activation_server.cluster.options import ClusterOptions
from activation_server.cluster.roster import Roster
from activation_server.commands.settings import config_from
from activation_server.commands.sharding import cluster_options, opened_to_record
from activation_server.config import Config
from activation_server.config.loading import validate
from activation_server.errors import InputError
from activation_server.recording.destination import Destination
from activation_server.recording.following import FollowedStream
from activation_server.recording.recorder import with_recorded_factors
from activation_server.recording.replay import ReplayStream
from activation_server.recording.writer import Writer
from activation_server.serving.access import Access
from activation_server.serving.calls import Service
from activation_server.serving.opening import Opener, Served, prompter_of, served_from_disk, served_live
from activation_server.serving.server import serve
from activation_server.serving.service import StreamService
from activation_server.serving.worker import Worker

log = logging.getLogger(__name__)

_REPLAY_KEYS = ("batch_size", "epochs", "max_passes", "min_trainers", "stall_timeout", "window_bytes")
_DISK_DEFAULTS = {"window_bytes": ByteSize(256 << 20)}  # A pass that reads a recording is cheap.
_UNUSED_BY_REPLAY = {"models": ["-"], "hook_point": "-", "data": ["-"]}  # So that `Config` can check the other keys.


def run(arguments: argparse.Namespace) -> None:
    if arguments.max_shard_bytes and arguments.record is None:
        raise InputError("--max-shard-bytes goes with --record.")
    access = Access(
        arguments.host, arguments.port, arguments.metrics_port, arguments.tls_cert, arguments.tls_key, read_token()
    )
    with contextlib.ExitStack() as resources:
        serve(_service(arguments, access, resources), access)


def _service(arguments: argparse.Namespace, access: Access, resources: contextlib.ExitStack) -> Service:
    if arguments.replay is not None:
        return StreamService(_replay(arguments))
    config = config_from(arguments)
    options = cluster_options(arguments, config.shards, are_called=arguments.record is None)
    if arguments.record is not None:
        return StreamService(_recorded(arguments, config, options, resources))
    if config.shards > 1:
        return Front(resources.enter_context(contextlib.closing(Roster(config, options, access))))
    return StreamService(_live(config))


def _live(config: Config) -> Opener:
    def open_live(report: Callable[[str], None]) -> Served:
        stream = open_stream(config, report)
        return served_live(config, stream, prompter_of(config, stream))

    return open_live


def _recorded(
    arguments: argparse.Namespace, given: Config, options: ClusterOptions, resources: contextlib.ExitStack
) -> Opener:
    config = given.model_copy(update={k: v for k, v in _DISK_DEFAULTS.items() if k not in given.model_fields_set})

    def open_recorded(report: Callable[[str], None]) -> Served:
        destination = Destination(arguments.record)  # It stays claimed until the process ends.
        found = destination.claim()
        if found and found.train and config.epochs != "forever" and found.train[-1].end[0] >= config.epochs:
            raise InputError(f"{destination.url!r} goes past epochs = {config.epochs}. Raise epochs, or use --replay.")
        opened = resources.enter_context(opened_to_record(with_recorded_factors(config, found), options, report))
        live = opened.stream
        writer = Writer(destination, found, live.description, arguments.max_shard_bytes)
        log.info("Recording to %r, after the %s rows that are there.", destination.url, f"{writer.taken.row:,}")
        models = Worker("models")
        stream = FollowedStream(live, writer, models.submit)
        served = served_from_disk(config, stream, writer.rows_per_shard, destination.is_local)
        return replace(served, prompter=opened.prompter(), models_worker=models)

    return open_recorded


def _replay(arguments: argparse.Namespace) -> Opener:
    flags = {key: value for key in Config.model_fields if (value := getattr(arguments, key)) is not None}
    refused = ["config file"] * bool(arguments.config) + [_flag(key) for key in flags if key not in _REPLAY_KEYS]
    refused += [_flag(key) for key in vars(ClusterOptions()) if getattr(arguments, key) is not None]
    if refused:
        raise InputError(
            f"--replay takes no {refused[0]}, because the recording decides the rows. "
            f"Of the config's keys it takes only {', '.join(map(_flag, _REPLAY_KEYS))}."
        )
    config = validate(_UNUSED_BY_REPLAY | _DISK_DEFAULTS | flags)

    def open_replay(report: Callable[[str], None]) -> Served:
        report("opening the recording")
        stream = ReplayStream(arguments.replay, config.epochs, config.batch_size if "batch_size" in flags else None)
        log.info(
            "Replaying %s rows from %r, with epochs = %s", f"{stream.manifest.rows:,}", arguments.replay, config.epochs
        )
        return served_from_disk(config, stream, stream.manifest.train[0].rows, stream.is_local)

    return open_replay


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
