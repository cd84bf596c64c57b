"""What a service serves, and how a config becomes that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from activation_server.buffer.live import LiveStream
from activation_server.buffer.memory import host_pass_bytes, window_bytes
from activation_server.buffer.rows import Stream
from activation_server.config import Config
from activation_server.prompts.answering import LocalPrompter, Prompter
from activation_server.prompts.cache import PromptCache
from activation_server.recording.reshuffle import SHARDS_HELD
from activation_server.serving.pass_limit import PassLimit, pass_limit
from activation_server.serving.passes import Policy
from activation_server.serving.requests import MAX_TRAINERS
from activation_server.serving.worker import Worker

_MOST_LIVE_PASSES = 16


@dataclass(frozen=True)
class Served:
    stream: Stream
    policy: Policy
    pass_limit: PassLimit
    prompter: Prompter | None = None
    models_worker: Worker | None = None
    """The thread that runs the models, if that is not the one that reads `stream`."""


Opener = Callable[[Callable[[str], None]], Served]
"""Does the slow part of starting, and tells its argument what it is doing."""


def served_live(config: Config, stream: Stream, prompter: Prompter | None) -> Served:
    size = host_pass_bytes(config, stream.description.row_bytes)
    return Served(stream, _policy(config, stream), pass_limit(config, size, _MOST_LIVE_PASSES, config.shards), prompter)


def served_from_disk(config: Config, stream: Stream, rows_per_shard: int, is_local: bool) -> Served:
    policy = replace(_policy(config, stream), reach_rows=rows_per_shard, reads_recording=True)
    held_rows = 0 if is_local else SHARDS_HELD * rows_per_shard  # Local files are mapped.
    size = policy.window_bytes + held_rows * stream.description.row_bytes
    return Served(stream, policy, pass_limit(config, size, MAX_TRAINERS))


def _policy(config: Config, stream: Stream) -> Policy:
    return Policy(
        window_bytes=window_bytes(config, stream.description.row_bytes),
        min_trainers=config.min_trainers,
        stall_timeout=config.stall_timeout,
        reach_rows=2 * config.capacity,
    )


def prompter_of(config: Config, stream: LiveStream) -> Prompter:
    cache = None
    if config.prompt_cache:
        made_from = (stream.harvester.plan.checkpoints, config.hook_point, config.dtype, config.center)
        cache = PromptCache(config.prompt_cache, config.prompt_cache_bytes, *made_from)
    return LocalPrompter(stream.vocabulary, stream.harvester, config.seq_len, cache)
