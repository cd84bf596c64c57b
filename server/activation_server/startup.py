"""Opens every kind of stream: live, one shard's, replayed, relayed, and recorded as it is harvested."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from activation_client.core.recording_format import Manifest
from activation_server.config import Config
from activation_server.queries.prompter import Prompter
from activation_server.recording.destination import Destination
from activation_server.recording.live_recording import LiveRecording
from activation_server.recording.recorder import estimate_epoch_rows, with_recorded_factors
from activation_server.recording.replay import FILES_HELD, ReplayStream
from activation_server.recording.writer import Writer
from activation_server.relay.stream import RemoteStream
from activation_server.relay.upstream import Upstream
from activation_server.rpc.requests import MAX_TRAINERS
from activation_server.rpc.service import Served
from activation_server.sharing.harvest_loop import PassLimit, pass_limit
from activation_server.sharing.passes import Policy
from activation_server.stream.interface import Report, Stream
from activation_server.stream.live import LiveStream
from activation_server.stream.live_setup import Agree, set_up_live
from activation_server.stream.memory_plan import host_pass_bytes, window_bytes
from activation_server.stream.one_shard import OneShard
from activation_server.worker import Worker

if TYPE_CHECKING:
    from activation_server.cluster.recorded import RecordedShards

log = logging.getLogger(__name__)

DISK_WINDOW_BYTES = 256 << 20
"""The default where rows come from a recording or go to one, since a window then saves no harvest."""
RELAY_WINDOW_BYTES = 1 << 30
_MOST_LIVE_PASSES = 16


def open_live(config: Config, report: Report) -> Served:
    live = set_up_live(config, report)
    return _served_live(live.config, live, Prompter(live))


def open_shard(
    config: Config, report: Report, shard: int, agree: Agree, is_recorded: bool
) -> tuple[Served, LiveStream]:
    """If it `is_recorded`, the recorder is its only trainer."""
    live = set_up_live(config, report, 1 if is_recorded else None, shard, agree)
    stream, prompter = OneShard(live, shard, config.shards), Prompter(live, shard)
    if not is_recorded:
        return _served_live(live.config, stream, prompter), live
    policy = _policy(config, stream)
    policy = replace(policy, min_trainers=1, window_bytes=min(policy.window_bytes, DISK_WINDOW_BYTES))
    return Served(stream, policy, PassLimit(1, 1), prompter), live


def open_replay(url: str, config: Config, report: Report) -> Served:
    report("opening the recording")
    stream = ReplayStream(url, config.epochs, _given_batch_size(config))
    log.info("Replaying %s rows from %r, with epochs = %s", f"{stream.manifest.rows:,}", url, config.epochs)
    return _served_from_disk(config, stream, stream.manifest.train[0].rows)


def open_relay(upstream: Upstream, config: Config, report: Report) -> Served:
    stream = RemoteStream(upstream, _given_batch_size(config))
    policy, row_bytes = _policy(config, stream), stream.description.layout.row_bytes
    policy = replace(policy, reach_rows=policy.window_bytes // row_bytes, reads_link=True)
    limit = pass_limit(config, policy.window_bytes + stream.prefetched_bytes, _MOST_LIVE_PASSES)
    return Served(stream, policy, limit, upstream=upstream)


def _given_batch_size(config: Config) -> int | None:
    return config.batch_size if "batch_size" in config.model_fields_set else None


@dataclass(frozen=True)
class Recorder:
    """A harvest, and the writer of its recording."""

    config: Config
    stream: Stream
    destination: Destination
    writer: Writer
    epoch_rows: Callable[[], int]
    prompter: Callable[[], Prompter | None]
    upstream: Upstream | None = None

    def served(self) -> Served:
        log.info(
            "Recording to %r, after the %s rows that are there.", self.destination.url, f"{self.writer.taken.row:,}"
        )
        models = Worker("models")
        stream = LiveRecording(self.stream, self.writer, models.submit)
        served = _served_from_disk(self.config, stream, self.writer.rows_per_file)
        return replace(served, prompter=self.prompter(), models_worker=models, upstream=self.upstream)


def open_recorder(
    config: Config,
    report: Report,
    destination: Destination,
    found: Manifest | None,
    max_file_bytes: int | None,
    start_shards: Callable[[Config, Report], "RecordedShards"],
) -> Recorder:
    """`found` is what `destination.claim()` returned."""
    config = with_recorded_factors(config, found)
    if config.shards == 1:
        live = set_up_live(config, report, buffers=1)
        writer = Writer(destination, found, live, max_file_bytes)
        return Recorder(config, live, destination, writer, partial(estimate_epoch_rows, live), partial(Prompter, live))
    shards = start_shards(config, report)
    remote = RemoteStream(shards)
    writer = Writer(destination, found, remote, max_file_bytes)
    return Recorder(config, remote, destination, writer, shards.epoch_rows, lambda: None, shards)


def _served_live(config: Config, stream: Stream, prompter: Prompter | None) -> Served:
    size = host_pass_bytes(config, stream.description.layout.row_bytes)
    return Served(stream, _policy(config, stream), pass_limit(config, size, _MOST_LIVE_PASSES, config.shards), prompter)


def _served_from_disk(config: Config, stream: Stream, rows_per_file: int) -> Served:
    policy = replace(_policy(config, stream), reach_rows=rows_per_file, reads_recording=True)
    held_rows = FILES_HELD * rows_per_file
    size = policy.window_bytes + held_rows * stream.description.layout.row_bytes
    return Served(stream, policy, pass_limit(config, size, MAX_TRAINERS))


def _policy(config: Config, stream: Stream) -> Policy:
    size = window_bytes(config, stream.description.layout.row_bytes)
    return Policy(size, config.min_trainers, config.stall_timeout, reach_rows=2 * config.capacity)
