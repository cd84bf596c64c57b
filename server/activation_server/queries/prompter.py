"""Runs single prompts through the stream's models."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from activation_server.errors import InputError
from activation_server.queries.cache import EncodedPrompt, PromptCache
from activation_server.queries.sequence_runner import RunOnModels, SequenceRunner
from activation_server.sources.conversations import Conversation, read_conversation
from activation_server.stream.live import LiveStream

Given = str | list[dict[str, str]] | np.ndarray
"""Text gets one BOS, and a conversation exactly its template's ids. Token ids run as they are."""

_TOKENS_AT_ONCE = 2048


class Prompter:
    """Runs trainers' prompts through the stream's models. Its `sequences` runs the data's own sequences."""

    def __init__(self, live: LiveStream, shard: int = 0) -> None:
        config, self.sequences = live.config, SequenceRunner(live, shard)
        self._vocabulary, self._harvester, self._seq_len = live.vocabulary, live.harvester, config.seq_len
        self._cache = None
        if config.prompt_cache and not shard:
            plan = live.harvester.plan
            made_from = (plan.checkpoints, plan.layout, config.dtype, config.center)
            self._cache = PromptCache(config.prompt_cache, config.prompt_cache_bytes, *made_from)

    def answer(self, prompts: list[EncodedPrompt], run: RunOnModels) -> Iterator[bytes]:
        """float32 [positions, width] for each, not scaled. A prompt that is not cached runs with those after it."""
        computed: dict[int, torch.Tensor] = {}

        def compute(index: int, ids: np.ndarray) -> torch.Tensor:
            if index not in computed:
                batch = _next_batch([prompt.token_ids for prompt in prompts[index:]])
                acts = run(lambda: self._harvester.run_unpadded(batch).cpu())
                computed.update(enumerate(acts, index))
            return computed.pop(index)[: len(ids)]

        for index, prompt in enumerate(prompts):
            acts = self._cache.get(prompt, partial(compute, index)) if self._cache else compute(index, prompt.token_ids)
            yield acts.numpy().tobytes()

    def encode(self, given: Given, add_generation_prompt: bool = False) -> EncodedPrompt:
        """Raises `InputError` for a prompt that cannot be run."""
        if add_generation_prompt and not isinstance(given, list):
            raise InputError("add_generation_prompt is for conversations, and this prompt is not one.")
        if isinstance(given, np.ndarray):
            text, ids = None, given
        elif isinstance(given, str):
            text, ids = given, self._vocabulary.encode_text(given)
        else:
            text = self._vocabulary.template().render(
                read_conversation(given, {}) or Conversation([]), add_generation_prompt
            )
            ids = self._vocabulary.encode_rendered(text)
        if not 1 <= len(ids) <= self._seq_len:
            raise InputError(f"The prompt has {len(ids):,} tokens, and must have 1 to seq_len = {self._seq_len}.")
        if ids.max() >= self._vocabulary.size:
            raise InputError(
                f"The prompt has id {ids.max()}, but the models' ids are 0 to {self._vocabulary.size - 1}."
            )
        pieces = self._vocabulary.pieces(ids, is_conversation=isinstance(given, list))
        return EncodedPrompt(self._vocabulary.decode(ids) if text is None else text, ids, pieces)


def _next_batch(waiting: list[np.ndarray]) -> list[np.ndarray]:
    """The first, and as many more as keep the padded batch small."""
    sizes = np.maximum.accumulate(list(map(len, waiting))) * np.arange(1, len(waiting) + 1)
    return waiting[: max(1, int(np.count_nonzero(sizes <= _TOKENS_AT_ONCE)))]
