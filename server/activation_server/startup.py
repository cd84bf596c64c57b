"""Opens every kind of stream: live, one shard's, replayed, relayed, and recorded as it is harvested."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from pydantic import ByteSize

from activation_client.core.recording_format import Manifest
from activation_server.config import Config, RelayConfig, ReplayConfig, ServingConfig
from activation_server.queries.prompter import Prompter
from activation_server.recording.destination import Destination
from activation_server.recording.live_recording import LiveRecording
from activation_server.recording.recorder import estimate_epoch_rows, stored_bytes, with_recorded_factors
from activation_server.recording.replay import FILES_HELD, ReplayStream
from activation_server.recording.writer import DEFAULT_FILE_BYTES, Writer
from activation_server.relay.stream import RemoteStream
from activation_server.relay.upstream import Upstream
from activation_server.rpc.requests import MAX_TRAINERS
from activation_server.rpc.service import Served
from activation_server.sharing.harvest_loop import pass_limit
from activation_server.sharing.passes import Policy
from activation_server.stream.interface import Report, Stream
from activation_server.stream.live import LiveStream
from activation_server.stream.live_setup import Agree, set_up_live
from activation_server.stream.memory_plan import (
    Needs,
    check_host,
    further_pass_bytes,
    plan_host,
    process_needs,
    sharing_needs,
    window_bytes,
    with_slack,
)
from activation_server.stream.one_shard import OneShard
from activation_server.worker import Worker

if TYPE_CHECKING:
    from activation_server.cluster.recorded import RecordedShards

log = logging.getLogger(__name__)

DISK_WINDOW_BYTES = 256 << 20
"""The default where rows come from a recording or go to one, since a window then saves no harvest."""
RELAY_WINDOW_BYTES = 1 << 30
_MOST_LIVE_PASSES = 16
_FILES_READ = 3  # Beside a window: the rest of its oldest file and of its newest, and the next.
_FILES_WRITTEN = 4  # The rows of two, one as bytes, and a store's copy of those.


def open_live(config: Config, report: Report) -> Served:
    live = set_up_live(config, report, later_needs=partial(_sharing_needs, config))
    return _served_live(live, live, Prompter(live))


def open_shard(
    config: Config, report: Report, shard: int, agree: Agree, is_recorded: bool, on_one_host: bool = False
) -> tuple[Served, LiveStream]:
    """If it `is_recorded`, the recorder is its only trainer. `on_one_host` says that all the shards run here."""
    if is_recorded:
        size = ByteSize(min(config.window_bytes or DISK_WINDOW_BYTES, DISK_WINDOW_BYTES))
        config = config.model_copy(update={"min_trainers": 1, "max_passes": 1, "window_bytes": size})
    live = set_up_live(config, report, None, shard, agree, partial(_sharing_needs, config))
    return _served_live(live, OneShard(live, shard, config.shards), Prompter(live, shard), on_one_host), live


def open_replay(url: str, config: ReplayConfig, report: Report) -> Served:
    report("opening the recording")
    stream = ReplayStream(url, config.epochs, config.batch_size)
    train, validation = stream.manifest.train, stream.manifest.validation
    log.info("Replaying %s rows from %r, with epochs = %s", f"{stream.manifest.rows:,}", url, config.epochs)
    needs = process_needs() | {"validation split": sum(file.bytes for file in validation)}
    files = _FILES_READ if config.epochs == 1 else FILES_HELD + 1
    held_bytes = min(files, len(train) + 1) * max(file.bytes for file in train)
    return _served_from_disk(config, stream, needs, train[0].rows, held_bytes)


def open_relay(upstream: Upstream, config: RelayConfig, report: Report) -> Served:
    stream = RemoteStream(upstream, config.batch_size)
    policy, row_bytes = _policy(config, RELAY_WINDOW_BYTES, 0), stream.description.layout.row_bytes
    policy = replace(policy, reach_rows=policy.window_bytes // row_bytes, reads_link=True)
    needs = _remote_needs(stream, config.planned_passes)
    return replace(
        _served(config, stream, policy, needs, stream.prefetched_bytes, _MOST_LIVE_PASSES), upstream=upstream
    )


def _remote_needs(stream: RemoteStream, passes: int) -> Needs:
    validation = stream.description.config.get("validation_rows", 0) * stream.description.layout.row_bytes
    return process_needs() | {"validation split": validation, "prefetched batches": passes * stream.prefetched_bytes}


@dataclass(frozen=True)
class Recorder:
    """A harvest, and the writer of its recording."""

    config: Config
    stream: Stream
    destination: Destination
    writer: Writer
    needs: Needs
    """The host memory of the process, the harvest and the writer."""
    epoch_rows: Callable[[], int]
    prompter: Callable[[], Prompter | None]
    upstream: Upstream | None = None

    def served(self) -> Served:
        log.info(
            "Recording to %r, after the %s rows that are there.", self.destination.url, f"{self.writer.taken.row:,}"
        )
        models = Worker("models")
        stream = LiveRecording(self.stream, self.writer, models.submit)
        held_bytes = _FILES_READ * stored_bytes(stream, self.writer.rows_per_file)
        served = _served_from_disk(self.config, stream, self.needs, self.writer.rows_per_file, held_bytes)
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
    file_bytes = max_file_bytes or (found.max_file_bytes if found else DEFAULT_FILE_BYTES)
    writing = {"files being written": _FILES_WRITTEN * file_bytes}
    if config.shards == 1:
        live = set_up_live(config, report, buffers=1, later_needs=lambda row_bytes: writing)
        writer, needs = Writer(destination, found, live, max_file_bytes), live.host_needs | writing
        epoch_rows = partial(estimate_epoch_rows, live)
        return Recorder(config, live, destination, writer, needs, epoch_rows, partial(Prompter, live))
    shards = start_shards(config, report)
    remote = RemoteStream(shards)
    check_host(needs := _remote_needs(remote, 1) | writing)
    writer = Writer(destination, found, remote, max_file_bytes)
    return Recorder(config, remote, destination, writer, needs, shards.epoch_rows, lambda: None, shards)


def _served_live(live: LiveStream, stream: Stream, prompter: Prompter, on_one_host: bool = False) -> Served:
    config, row_bytes = live.config, stream.description.layout.row_bytes
    size = further_pass_bytes(config, row_bytes, live.harvester.plan.device)
    policy = _policy(config, window_bytes(config, row_bytes), 2 * config.capacity)
    served = _served(config, stream, policy, live.host_needs, size, _MOST_LIVE_PASSES, config.shards, on_one_host)
    return replace(served, prompter=prompter)


def _served_from_disk(
    config: ServingConfig, stream: Stream, needs: Needs, rows_per_file: int, held_bytes: int
) -> Served:
    """Each pass has `held_bytes` of files beside its window."""
    policy = replace(_policy(config, DISK_WINDOW_BYTES, rows_per_file), reads_recording=True)
    needs = needs | {"files being read": config.planned_passes * held_bytes}
    return _served(config, stream, policy, needs, held_bytes, MAX_TRAINERS)


def _served(
    config: ServingConfig,
    stream: Stream,
    policy: Policy,
    needs: Needs,
    pass_bytes: int,
    most_passes: int,
    shards: int = 1,
    on_one_host: bool = False,
) -> Served:
    """Completes the memory plan. `needs` lacks the windows, as does `pass_bytes`, which each further pass takes."""
    description = stream.description
    batch_bytes = description.batch_size * description.layout.row_bytes
    needs = needs | sharing_needs(config.planned_passes, policy.window_bytes, batch_bytes)
    memory = plan_host(needs, shards, on_one_host)
    limit = pass_limit(config, pass_bytes + with_slack(policy.window_bytes), most_passes, memory.spare)
    return Served(stream, policy, limit, replace(memory, spare=memory.spare - limit.further_bytes(limit.most)))


def _sharing_needs(config: Config, row_bytes: int) -> Needs:
    return sharing_needs(config.planned_passes, window_bytes(config, row_bytes), config.batch_size * row_bytes)


def _policy(config: ServingConfig, default_window_bytes: int, reach_rows: int) -> Policy:
    size = int(config.window_bytes or default_window_bytes)
    return Policy(size, config.min_trainers, config.stall_timeout, reach_rows=reach_rows)
