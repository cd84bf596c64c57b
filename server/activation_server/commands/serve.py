"""`activation-server serve`"""

import argparse
from collections.abc import Callable

from activation_client.endpoint import read_token
from activation_server.buffer.assembly import open_stream
from activation_server.buffer.memory import window_bytes
from activation_server.buffer.rows import Stream
from activation_server.commands.settings import config_from
from activation_server.serving.access import Access
from activation_server.serving.schedule import Policy
from activation_server.serving.server import serve


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)

    def open_live(report: Callable[[str], None]) -> tuple[Stream, Policy]:
        stream = open_stream(config, report)
        return stream, Policy(
            window_bytes=window_bytes(config, stream.description.row_bytes),
            max_passes=config.max_passes,
            min_trainers=config.min_trainers,
            stall_timeout=config.stall_timeout,
            reach_rows=2 * config.capacity,
        )

    access = Access(
        arguments.host, arguments.port, arguments.metrics_port, arguments.tls_cert, arguments.tls_key, read_token()
    )
    serve(open_live, access)
