"""`activation-server status`"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import Message
from rich.console import Console
from rich.live import Live
from rich.text import Text

from activation_client.stream.endpoint import Endpoint
from activation_client.v1 import activations_pb2 as pb
from activation_server.commands.status_screen import screen
from activation_server.errors import InputError

_WATCH_SECONDS = 1.0


def run(arguments: argparse.Namespace) -> None:
    endpoint = Endpoint(arguments.address, None, arguments.tls)

    def fetch() -> pb.GetStatusResponse:
        try:
            return endpoint.call_once("GetStatus", pb.GetStatusRequest(), pb.GetStatusResponse, timeout=10)
        except grpc.RpcError as error:
            if arguments.watch:  # A server that is restarting is worth watching too.
                return pb.GetStatusResponse(state=endpoint.explain(error), bottleneck="none")
            raise InputError(f"{endpoint.address}: {endpoint.explain(error)}") from error

    try:
        _show(fetch, arguments)
    except BrokenPipeError:  # As in `status --watch --json | head`. What is still buffered needs somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show(fetch: Callable[[], pb.GetStatusResponse], arguments: argparse.Namespace) -> None:
    console = Console(soft_wrap=True)
    if arguments.watch and not arguments.json and console.is_terminal:
        with Live(_render(fetch(), console), console=console, auto_refresh=False) as live:
            while True:
                time.sleep(_WATCH_SECONDS)
                live.update(_render(fetch(), console), refresh=True)
    while True:
        if arguments.json:
            print(json.dumps(as_json(fetch())), flush=True)
        else:
            console.print(_render(fetch(), console))
        if not arguments.watch:
            return
        time.sleep(_WATCH_SECONDS)


def as_json(value: Any) -> Any:
    """Every field, with null for an unset one. protobuf's own JSON would turn each 64-bit count into a string."""
    if isinstance(value, Message):
        return {field.name: _field_as_json(value, field) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "items") else [as_json(item) for item in value]


def _field_as_json(message: Message, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    value = getattr(message, field.name)
    return pb.Split.Name(value).removeprefix("SPLIT_").lower() if field.name == "split" else as_json(value)


def _render(status: pb.GetStatusResponse, console: Console) -> Text:
    """A terminal gets one screen, less a line for the prompt. A pipe gets everything, and no line is wrapped."""
    lines = screen(status, console.width, console.height - 1) if sys.stdout.isatty() else screen(status)
    return Text("\n".join(lines))
