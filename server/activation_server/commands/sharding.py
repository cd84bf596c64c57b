"""What `serve` and `record` share when there is more than one shard."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from activation_server.buffer.assembly import open_stream
from activation_server.buffer.rows import Stream
from activation_server.cluster.joined import JoinedStream
from activation_server.cluster.options import ClusterOptions
from activation_server.cluster.roster import Roster
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.prompts.answering import Prompter
from activation_server.recording.recorder import estimate_epoch_rows
from activation_server.serving.opening import prompter_of


def cluster_options(arguments: argparse.Namespace, shards: int, are_called: bool) -> ClusterOptions:
    """Refuses a flag that would have no effect. `are_called` is whether trainers call the shards."""
    values = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(ClusterOptions)}
    for name in (name for name, value in values.items() if value is not None):
        flag = "--" + name.replace("_", "-")
        if shards == 1:
            raise InputError(f"{flag} goes with --shards 2 or more. One shard runs in this process, without Ray.")
        if not are_called and name in ("shard_port", "advertise"):
            raise InputError(f"{flag} has no effect with --record, because trainers then read from this process.")
    options = ClusterOptions(**values)
    options.check(shards)
    return options


@dataclass(frozen=True)
class ToRecord:
    stream: Stream
    epoch_rows: Callable[[], int]
    prompter: Callable[[], Prompter]


@contextlib.contextmanager
def opened_to_record(
    config: Config, options: ClusterOptions, report: Callable[[str], None] = lambda activity: None
) -> Iterator[ToRecord]:
    """The whole stream in this process, with one buffer for each shard."""
    if config.shards == 1:
        live = open_stream(config, report, buffers=1)
        yield ToRecord(live, lambda: estimate_epoch_rows(live), lambda: prompter_of(config, live))
        return
    with contextlib.closing(Roster(config, options, None)) as roster:
        joined = JoinedStream(roster, report)
        yield ToRecord(joined, joined.epoch_rows, lambda: joined)
