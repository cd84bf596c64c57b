"""Runs single prompts through the stream's models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.prompts.cache import Prompt, PromptCache
from activation_server.stream.live import LiveStream
from activation_server.tokens.sources.conversations import Conversation, read_conversation

Given = str | list[dict[str, str]] | np.ndarray
"""Text gets one BOS, and a conversation exactly its template's ids. Token ids run as they are."""
RunOnModels = Callable[[Callable[[], torch.Tensor]], torch.Tensor]
"""Runs a job on the models' thread, so that the harvest waits only for that job."""


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    tokens: list[str]
    activations: bytes
    """float32 [positions, width], not scaled."""


class Prompter(Protocol):
    def answer(self, given: Given, run: RunOnModels) -> Answer:
        """Raises `InputError` for a prompt that cannot be run."""


class LocalPrompter:
    def __init__(self, config: Config, live: LiveStream) -> None:
        self._vocabulary, self._harvester, self._seq_len = live.vocabulary, live.harvester, config.seq_len
        self._cache = None
        if config.prompt_cache:
            made_from = (live.harvester.plan.checkpoints, config.hook_point, config.dtype, config.center)
            self._cache = PromptCache(config.prompt_cache, config.prompt_cache_bytes, *made_from)

    def answer(self, given: Given, run: RunOnModels) -> Answer:
        def compute(ids: np.ndarray) -> torch.Tensor:
            return self._harvester.plan.layout.stack(run(lambda: self._harvester.run([ids])[0, : len(ids)].cpu()))

        prompt = self._encode(given)
        acts = self._cache.get(prompt, compute) if self._cache else compute(prompt.token_ids)
        return Answer(prompt.token_ids.tolist(), prompt.tokens, acts.numpy().tobytes())

    def _encode(self, given: Given) -> Prompt:
        if isinstance(given, np.ndarray):
            text, ids = None, given
        elif isinstance(given, str):
            text, ids = given, self._vocabulary.encode_text(given)
        else:
            text = self._vocabulary.template().render(read_conversation(given, {}) or Conversation([]))
            ids = self._vocabulary.encode_rendered(text)
        if not 1 <= len(ids) <= self._seq_len:
            raise InputError(f"The prompt has {len(ids):,} tokens, and must have 1 to seq_len = {self._seq_len}.")
        if ids.max() >= self._vocabulary.size:
            raise InputError(
                f"The prompt has id {ids.max()}, but the models' ids are 0 to {self._vocabulary.size - 1}."
            )
        pieces = self._vocabulary.pieces(ids, is_conversation=isinstance(given, list))
        return Prompt(self._vocabulary.decode(ids) if text is None else text, ids, pieces)
