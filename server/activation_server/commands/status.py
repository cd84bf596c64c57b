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
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from activation_client.stream.endpoint import Endpoint
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError, printable
from activation_server.units import format_bytes

_WATCH_SECONDS = 1.0
_PIPE_COLUMNS = 400  # So that no line is wrapped for grep.
_WIRE_ADVICE = (
    "gRPC limits a trainer. The direct carrier is faster: serve with --data-port and without TLS, "
    "and let trainers reach that port."
)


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
    console = Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS)
    if arguments.watch and not arguments.json and console.is_terminal:
        with Live(render(fetch()), console=console, auto_refresh=False) as live:
            while True:
                time.sleep(_WATCH_SECONDS)
                live.update(render(fetch()), refresh=True)
    while True:
        if arguments.json:
            print(json.dumps(as_json(fetch())), flush=True)
        else:
            console.print(render(fetch()))
        if not arguments.watch:
            return
        time.sleep(_WATCH_SECONDS)


def as_json(value: Any) -> Any:
    """protobuf's own JSON would turn every 64-bit count into a string."""
    if isinstance(value, Message):
        fields = {field.name: as_json(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
        return fields | ({"split": _split_name(fields["split"])} if "split" in fields else {})
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "items") else [as_json(item) for item in value]


def render(status: pb.GetStatusResponse) -> Group:
    lines = {"state": status.state}
    if status.state == "serving" or status.passes:
        lines |= {
            "harvested": f"{status.harvested_rows_per_second:,.0f} rows/s, {status.harvested_rows:,} in all",
            "sent": f"{status.sent_rows_per_second:,.0f} rows/s, {status.sent_rows:,} in all",
            "bottleneck": status.bottleneck,
            "dropped": ", ".join(f"{n:,} {cause}" for cause, n in sorted(status.dropped.items()) if n) or "nothing",
            "memory": ", ".join(f"{name} {format_bytes(n)}" for name, n in sorted(status.memory_bytes.items())),
        }
    if any(each.bottleneck == "wire" and not (each.direct or each.shared_memory) for each in status.trainers):
        lines["advice"] = _WIRE_ADVICE
    for number, shard in enumerate(status.shards):
        lines[f"shard {number}"] = (
            f"{shard.state}, at {shard.address or 'no address yet'}, {shard.harvested_rows_per_second:,.0f} rows/s, "
            f"restarts: {shard.restarts}"
        )
    for number, pass_ in enumerate(status.passes, 1):
        lines[f"pass {number}" + (f", of shard {pass_.shard}" if status.shards else "")] = (
            f"buffer {pass_.buffer_fill:.0%} full, window of rows {pass_.first_row:,} to {pass_.end_row:,} "
            f"({format_bytes(pass_.window_bytes)}), trainers: {pass_.trainers}"
        )
    summary = Table.grid(padding=(0, 2))
    for label, text in lines.items():
        summary.add_row(label, _plain(text))
    return Group(summary, "", _trainers(status)) if status.trainers else Group(summary)


def _trainers(status: pb.GetStatusResponse) -> Table:
    table = Table("trainer", "epoch", "row", "lag", "rows/s", "bottleneck", "notes", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for trainer in status.trainers:
        notes = {
            "validation": trainer.split == pb.SPLIT_VALIDATION,
            "detached": trainer.detached,
            "shared memory": trainer.shared_memory,
            "direct": trainer.direct,
            f"waiting: {trainer.waiting}": trainer.waiting,
            f"skipped {trainer.skipped_rows:,}": trainer.skipped_rows,
        }
        numbers = (trainer.position.epoch, trainer.position.row, trainer.lag_rows, round(trainer.rows_per_second))
        cells = [trainer.name, *(f"{n:,}" for n in numbers), trainer.bottleneck, ", ".join(filter(notes.get, notes))]
        table.add_row(*map(_plain, cells))
    return table


def _plain(text: str) -> Text:
    """No markup is read, and no control character reaches the terminal."""
    return Text(printable(text))


def _split_name(split: int) -> str:
    return pb.Split.Name(split).removeprefix("SPLIT_").lower()
