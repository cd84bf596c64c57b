"""What a service serves, and how a config becomes that."""

from collections.abc import Callable
from dataclasses import dataclass

from activation_server.buffer.live import LiveStream
from activation_server.buffer.memory import window_bytes
from activation_server.buffer.rows import Stream
from activation_server.config import Config
from activation_server.prompts.answering import LocalPrompter, Prompter
from activation_server.prompts.cache import PromptCache
from activation_server.serving.schedule import Policy


@dataclass(frozen=True)
class Served:
    stream: Stream
    policy: Policy
    prompter: Prompter | None = None


Opener = Callable[[Callable[[str], None]], Served]
"""Does the slow part of starting, and tells its argument what it is doing."""


def policy_of(config: Config, stream: Stream, reach_rows: int | None = None) -> Policy:
    """`reach_rows` is by default what a seek costs a live stream."""
    return Policy(
        window_bytes=window_bytes(config, stream.description.row_bytes),
        max_passes=config.max_passes,
        min_trainers=config.min_trainers,
        stall_timeout=config.stall_timeout,
        reach_rows=reach_rows or 2 * config.capacity,
    )


def prompter_of(config: Config, stream: LiveStream) -> Prompter:
    cache = None
    if config.prompt_cache:
        made_from = (stream.harvester.plan.checkpoints, config.hook_point, config.dtype, config.center)
        cache = PromptCache(config.prompt_cache, config.prompt_cache_bytes, *made_from)
    return LocalPrompter(stream.vocabulary, stream.harvester, config.seq_len, cache)
