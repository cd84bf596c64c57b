"""Runs single prompts through the stream's models."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from activation_server.errors import InputError
from activation_server.harvest.harvester import Harvester
from activation_server.prompts.cache import Prompt, PromptCache
from activation_server.tokens.vocabulary import Vocabulary

Conversation = list[dict[str, str]]
Job = Callable[[], torch.Tensor]


class Prompter(Protocol):
    def encode(self, given: str | Conversation | np.ndarray) -> Prompt:
        """Text and conversations get one BOS. Token ids run as they are."""

    def answer(self, prompt: Prompt, on_harvest_thread: Callable[[Job], torch.Tensor]) -> torch.Tensor:
        """float32 [positions, sites, d_model], not scaled. The harvest waits only for the forward pass."""


class LocalPrompter:
    def __init__(self, vocabulary: Vocabulary, harvester: Harvester, seq_len: int, cache: PromptCache | None) -> None:
        self._vocabulary = vocabulary
        self._harvester = harvester
        self._seq_len = seq_len
        self._cache = cache

    def encode(self, given: str | Conversation | np.ndarray) -> Prompt:
        if isinstance(given, np.ndarray):
            text, ids = None, given
        else:
            text = given if isinstance(given, str) else self._vocabulary.render(given)
            ids = self._vocabulary.encode_text(text)
        if not 1 <= len(ids) <= self._seq_len:
            raise InputError(f"The prompt has {len(ids):,} tokens, and must have 1 to seq_len = {self._seq_len}.")
        if ids.max() >= self._vocabulary.size:
            raise InputError(
                f"The prompt has id {ids.max()}, but the models' ids are 0 to {self._vocabulary.size - 1}."
            )
        return Prompt(self._vocabulary.decode(ids) if text is None else text, ids, self._vocabulary.pieces(ids))

    def answer(self, prompt: Prompt, on_harvest_thread: Callable[[Job], torch.Tensor]) -> torch.Tensor:
        def compute(ids: np.ndarray) -> torch.Tensor:
            return on_harvest_thread(lambda: self._harvester.run([ids])[0, : len(ids)].cpu())

        return self._cache.get(prompt, compute) if self._cache else compute(prompt.token_ids)
