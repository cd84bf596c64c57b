"""The subcommands and their flags."""

import argparse
import contextlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pydantic import ByteSize, TypeAdapter

from activation_server.commands.settings import add_config_arguments, add_key_arguments
from activation_server.config import ServingConfig


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _whole(least: int, most: float = float("inf")) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return whole_number


def _size(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (size := int(TypeAdapter(ByteSize).validate_python(text))) > 0:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 1000000 or 256MiB")


def _add_address_arguments(parser: argparse.ArgumentParser) -> None:
    port = _whole(0, 65535)
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="where to listen (%(default)s); 0.0.0.0 is everywhere, and needs $ACTIVATION_TOKEN",
    )
    parser.add_argument("--port", type=port, default=50051, help="0 picks a free one (%(default)s)")
    parser.add_argument(
        "--data-port", type=port, metavar="PORT", help="send batches on plain sockets, for speed; 0 picks a free one"
    )
    parser.add_argument("--metrics-port", type=port, metavar="PORT", help="serve Prometheus metrics at /metrics")
    parser.add_argument(
        "--no-token", action="store_true", help="listen beyond loopback although $ACTIVATION_TOKEN is not set"
    )
    parser.add_argument(
        "--published-on",
        metavar="ADDRESS",
        help="in a container: the host's address for the port; loopback needs no token",
    )
    parser.add_argument("--tls-cert", type=Path, metavar="FILE", help="a PEM certificate chain")
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="its PEM private key")


def _add_ray_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --shards 2 or more")
    group.add_argument(
        "--ray-address", metavar="ADDRESS", help="'auto' or the head's HOST:PORT; by default, a local Ray is started"
    )
    group.add_argument(
        "--shard-cpus",
        type=_whole(1),
        metavar="N",
        help="threads for each shard; by default a share of this host's cores, or 1 on a cluster",
    )
    group.add_argument(
        "--shard-port",
        type=_whole(1, 65535),
        metavar="PORT",
        help="shard i listens on PORT + i; by default, any free one",
    )
    group.add_argument(
        "--advertise",
        metavar="HOST:PORT",
        help="where trainers find a shard; may use {ip}, {hostname}, {port}, {shard}",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="activation-server", description="Streams model activations to trainers.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("activation-server"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations, because a later flag would make one that works today ambiguous.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = command("serve", "Harvest activations and stream them. Trainers must send $ACTIVATION_TOKEN if it is set.")
    _add_address_arguments(serve)
    disk = serve.add_mutually_exclusive_group()
    disk.add_argument("--replay", metavar="DIR", help="serve a recording, with no config and no models")
    disk.add_argument("--record", metavar="DIR", help="record while serving, and feed late trainers from there")
    _add_ray_arguments(serve)
    add_config_arguments(serve)

    relay = command(
        "relay", "Serve another server's stream to this host's trainers, so that rows cross the network once."
    )
    relay.add_argument(
        "upstream", metavar="ADDRESS", help="its HOST:PORT; it is sent $ACTIVATION_UPSTREAM_TOKEN, or $ACTIVATION_TOKEN"
    )
    relay.add_argument(
        "--upstream-tls",
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help="reach it with TLS, trusting this PEM certificate",
    )
    _add_address_arguments(relay)
    sizes = relay.add_argument_group("sizes")
    sizes.add_argument("--batch-size", metavar="N", help="for trainers that ask for none; by default, the upstream's")
    sizes.add_argument("--window-bytes", metavar="SIZE", help="host memory for each pass's latest rows (1GiB)")
    add_key_arguments(relay, "passes", (key for key in ServingConfig.model_fields if key != "window_bytes"))

    record = command("record", "Write the shuffled stream to a folder. Run it again to continue.")
    record.add_argument("--out", required=True, metavar="DIR", help="a folder, or any fsspec URL")
    record.add_argument("--rows", type=_whole(1), metavar="N", help="stop after so many; by default, the whole stream")
    for writer in (serve, record):
        writer.add_argument(
            "--max-file-bytes",
            type=_size,
            metavar="SIZE",
            help="of activations in each of a recording's files (128MiB)",
        )
    _add_ray_arguments(record)
    add_config_arguments(record)

    verify = command("verify", "Check that a recording is finished, and that its files are there and whole.")
    verify.add_argument("recording", metavar="DIR", help="a folder, or any fsspec URL")
    verify.add_argument("--deep", action="store_true", help="read every file, and check its shapes and checksum")

    status = command("status", "Show what a server and its trainers are doing.")
    status.add_argument("address", nargs="?", default="localhost:50051", metavar="HOST:PORT")
    status.add_argument("--watch", action="store_true", help="again every second")
    status.add_argument("--json", action="store_true", help="one JSON object a line")
    status.add_argument(
        "--tls", nargs="?", const=True, default=False, metavar="FILE", help="use TLS, trusting this PEM certificate"
    )

    tokens = command("tokens", "Read the data without loading weights: its mix, a sample, drops and token counts.")
    tokens.add_argument(
        "--out", type=Path, default=Path("token-counts.json"), metavar="FILE", help="for the counts (%(default)s)"
    )
    tokens.add_argument("--min-count", type=_whole(0), default=1, metavar="N", help="leave out rarer ids (%(default)s)")
    tokens.add_argument("--max-sequences", type=_whole(1), metavar="N", help="stop early; by default, one epoch")
    add_config_arguments(tokens)
    return parser
