"""`activation-server serve`"""

import argparse
import logging
from collections.abc import Callable

from activation_client.endpoint import read_token
from activation_server.buffer.assembly import open_stream
from activation_server.buffer.memory import window_bytes
from activation_server.buffer.rows import Stream
from activation_server.commands.settings import config_from
from activation_server.config import Config
from activation_server.config.loading import validate
from activation_server.errors import InputError
from activation_server.recording.replay import ReplayStream
from activation_server.serving.access import Access
from activation_server.serving.schedule import Policy
from activation_server.serving.server import Opener, serve

log = logging.getLogger(__name__)

_REPLAY_KEYS = ("batch_size", "epochs", "max_passes", "min_trainers", "stall_timeout", "window_bytes")
_REPLAY_DEFAULTS = {"max_passes": 4, "window_bytes": "256MiB"}
_UNUSED_BY_REPLAY = {"models": ["-"], "hook_point": "-", "data": ["-"]}  # So that `Config` can check the other keys.


def run(arguments: argparse.Namespace) -> None:
    opener = _live(arguments) if arguments.replay is None else _replay(arguments)
    access = Access(
        arguments.host, arguments.port, arguments.metrics_port, arguments.tls_cert, arguments.tls_key, read_token()
    )
    serve(opener, access)


def _live(arguments: argparse.Namespace) -> Opener:
    config = config_from(arguments)

    def open_live(report: Callable[[str], None]) -> tuple[Stream, Policy]:
        stream = open_stream(config, report)
        return stream, _policy(config, stream, reach_rows=2 * config.capacity)

    return open_live


def _replay(arguments: argparse.Namespace) -> Opener:
    flags = {key: value for key in Config.model_fields if (value := getattr(arguments, key)) is not None}
    refused = ["config file"] * bool(arguments.config) + [_flag(key) for key in flags if key not in _REPLAY_KEYS]
    if refused:
        raise InputError(
            f"--replay takes no {refused[0]}, because the recording decides the rows. "
            f"Of the config's keys it takes only {', '.join(map(_flag, _REPLAY_KEYS))}."
        )
    config = validate(_UNUSED_BY_REPLAY | _REPLAY_DEFAULTS | flags)

    def open_replay(report: Callable[[str], None]) -> tuple[Stream, Policy]:
        report("opening the recording")
        stream = ReplayStream(arguments.replay, config.epochs, config.batch_size if "batch_size" in flags else None)
        log.info(
            "Replaying %s rows from %r, with epochs = %s", f"{stream.manifest.rows:,}", arguments.replay, config.epochs
        )
        return stream, _policy(config, stream, reach_rows=stream.manifest.train[0].rows)

    return open_replay


def _policy(config: Config, stream: Stream, reach_rows: int) -> Policy:
    return Policy(
        window_bytes=window_bytes(config, stream.description.row_bytes),
        max_passes=config.max_passes,
        min_trainers=config.min_trainers,
        stall_timeout=config.stall_timeout,
        reach_rows=reach_rows,
    )


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
