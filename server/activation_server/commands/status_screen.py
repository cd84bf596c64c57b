"""Lays a status out as lines of text that fit a screen."""

import collections
import math
from collections.abc import Callable, Iterable

from rich.cells import cell_len, chop_cells

from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import printable
from activation_server.units import format_bytes, format_count, format_seconds

Status = pb.GetStatusResponse

_WIRE_ADVICE = "gRPC limits a trainer. Serve with --data-port and without TLS, and let trainers reach that port."
_LABEL_COLUMNS = 12
_GAP = "  "
_LEAST_NAME_COLUMNS = 12
_LEAST_TABLE_LINES = 4


def screen(status: Status, columns: float = math.inf, lines: float = math.inf) -> list[str]:
    """A summary, and a table of trainers. Every topic keeps a line, the table comes next, and long topics get the rest.

    With no limits, nothing is shortened. No line holds a control character.
    """
    room = max(_LEAST_NAME_COLUMNS, columns - _LABEL_COLUMNS)
    name_columns = max(_LEAST_NAME_COLUMNS, room / 2 - len(" 100%, "))  # Two sources and their shares fit a line.
    topics = {
        label: _wrap(items, room)
        for label, items in _summary(status, lambda name: _shorten(printable(name), name_columns)).items()
        if items
    }
    table = _table(status, columns, max(_LEAST_TABLE_LINES, lines - len(topics)))
    while sum(map(len, topics.values())) > max(len(topics), lines - len(table)):
        longest = max(reversed(topics.values()), key=len)
        longest[-2:] = [_shorten(longest[-2], room - 2) + " …"]
    summary = [
        ("" if number else label).ljust(_LABEL_COLUMNS) + line
        for label, wrapped in topics.items()
        for number, line in enumerate(wrapped)
    ]
    return summary + [""] * (0 < len(table) < lines - len(summary)) + table


def _summary(status: Status, name: Callable[[str], str]) -> dict[str, list[str]]:
    """Each topic's items. `name` shortens a name, so that the numbers beside it stay in sight."""
    if not status.models:
        return {"state": [status.state], "shards": _shards(status)}
    waits = collections.Counter(trainer.waiting for trainer in status.trainers if trainer.waiting)
    is_on_grpc = any(each.bottleneck == "wire" and _carrier(each) == "gRPC" for each in status.trainers)
    return {
        "state": [status.state, f"bottleneck: {status.bottleneck}"],
        "models": list(map(name, status.models)),
        "hooks": list(map(name, status.hooks)),
        "data": [name(each.name) + f" {each.share:.0%}" * bool(each.rows) for each in status.sources],
        "roles": [f"{each.name} {each.share:.0%}" for each in status.roles if each.rows],
        "epoch": [_epoch(status)],
        "harvested": [f"{status.harvested_rows_per_second:,.0f} rows/s", f"{status.harvested_rows:,} in all"],
        "sent": [f"{status.sent_rows_per_second:,.0f} rows/s", f"{status.sent_rows:,} in all"],
        "dropped": [f"{count:,} {cause}" for cause, count in sorted(status.dropped.items()) if count] or ["nothing"],
        "outliers": [f"{each.rows:,} of {each.token!r} at site {each.site}" for each in status.outliers],
        "memory": [f"{device} {format_bytes(size)}" for device, size in sorted(status.memory_bytes.items())],
        "shards": _shards(status),
        "passes": [_pass(each, bool(status.shards)) for each in status.passes],
        "evaluating": [f"{name(each.name)} ({each.done} of {each.sequences} sequences)" for each in status.evaluations],
        "waiting": [f"{_trainers(count)}: {reason}" for reason, count in waits.most_common()],
        "skipped": [f"{name(each.name)} {each.skipped_rows:,} rows" for each in status.trainers if each.skipped_rows],
        "gone": [f"{name(each.name)} {_departure(each)}" for each in status.departed],
        "advice": [_WIRE_ADVICE] * is_on_grpc,
    }


def _epoch(status: Status) -> str:
    size = "size not known yet"
    if status.HasField("epoch_rows"):
        size = (
            f"{status.epoch_rows:,} rows" if status.epoch_is_exact else f"about {format_count(status.epoch_rows)} rows"
        )
    if not status.epochs:
        return f"{size}, repeated forever"
    return f"{size}, served " + ("once" if status.epochs == 1 else f"{status.epochs} times")


def _shards(status: Status) -> list[str]:
    """Those in trouble come first."""
    return [
        f"{number} at {shard.address or 'no address yet'} ({shard.state}, "
        f"{shard.harvested_rows_per_second:,.0f} rows/s, restarts: {shard.restarts})"
        for number, shard in sorted(enumerate(status.shards), key=lambda pair: pair[1].state == "serving")
    ]


def _pass(pass_: Status.Pass, is_sharded: bool) -> str:
    rows = f"shard {pass_.shard}'s rows" if is_sharded else "rows"
    details = f"buffer {pass_.buffer_fill:.0%} full, {_trainers(pass_.trainers)}"
    return f"{rows} {pass_.first_row:,} to {pass_.end_row:,} ({details})"


def _trainers(count: int) -> str:
    return f"{count} trainer" + "s" * (count != 1)


def _departure(trainer: Status.Trainer) -> str:
    outcome = "finished" if trainer.finished else f"left at row {format_count(trainer.position.row)}"
    return f"{outcome} {format_seconds(trainer.seconds_gone)} ago"


def _carrier(trainer: Status.Trainer) -> str:
    return "shared memory" if trainer.shared_memory else "direct" if trainer.direct else "gRPC"


def _table(status: Status, columns: float, lines: float) -> list[str]:
    """Where the whole table is too wide, numbers are rounded and two columns go, and then names are shortened."""
    shown = sorted(status.trainers, key=lambda trainer: trainer.name)
    if len(shown) >= lines:
        del shown[int(lines) - 2 :]
    if not shown:
        return []
    names = ["trainer", *(printable(trainer.name) for trainer in shown)]
    cells = _aligned([_cells(trainer, "{:,}".format) for trainer in shown])
    if max(map(cell_len, names)) + len(cells[0]) > columns:
        cells = _aligned([_cells(trainer, format_count) for trainer in shown], without=("epoch", "carrier"))
    width = int(min(max(map(cell_len, names)), max(_LEAST_NAME_COLUMNS, columns - len(cells[0]))))
    names = [_shorten(name, width) for name in names]
    table = [(name + " " * (width - cell_len(name)) + rest).rstrip() for name, rest in zip(names, cells, strict=True)]
    return table + [f"and {len(status.trainers) - len(shown)} more"] * (len(shown) < len(status.trainers))


def _cells(trainer: Status.Trainer, number: Callable[[int], str]) -> dict[str, str]:
    is_validation = trainer.split == pb.SPLIT_VALIDATION
    return {
        "epoch": str(trainer.position.epoch),
        "row": number(trainer.position.row),
        "lag": number(trainer.lag_rows),
        "rows/s": number(round(trainer.rows_per_second)),
        "done": f"{math.floor(100 * trainer.share_done)}%" if trainer.HasField("share_done") else "-",
        "left": format_seconds(trainer.seconds_left) if trainer.HasField("seconds_left") else "-",
        "bottleneck": "(validation)" if is_validation else "(detached)" if trainer.detached else trainer.bottleneck,
        "carrier": _carrier(trainer),
    }


def _aligned(rows: list[dict[str, str]], without: Iterable[str] = ()) -> list[str]:
    """The heading and the rows, equally wide. Words go to the left of their column, and numbers to the right."""
    lines = [""] * (1 + len(rows))
    for heading in [heading for heading in rows[0] if heading not in without]:
        cells = [heading, *(row[heading] for row in rows)]
        pad, width = str.ljust if heading in ("bottleneck", "carrier") else str.rjust, max(map(len, cells))
        lines = [line + _GAP + pad(cell, width) for line, cell in zip(lines, cells, strict=True)]
    return lines


def _wrap(items: list[str], columns: float) -> list[str]:
    """The items with commas between. A line ends between items, or between the words of one that fits no line."""
    lines: list[str] = []
    for number, item in enumerate(map(printable, items), 1):
        item += "," * (number < len(items))
        for part in [item] if cell_len(item) <= columns else item.split(" "):
            if lines and cell_len(lines[-1]) + 1 + cell_len(part) <= columns:
                lines[-1] += " " + part
            else:
                lines.append(_shorten(part, columns))
    return lines


def _shorten(text: str, columns: float) -> str:
    """Without its middle, because a sweep's names and a corpus's paths tend to differ at their ends."""
    if cell_len(text) <= columns:
        return text
    head = chop_cells(text, int(columns) // 3)[0]
    return head + "…" + chop_cells(text[::-1], int(columns) - cell_len(head) - 1)[0][::-1]
