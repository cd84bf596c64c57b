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

Given = str | list[dict[str, str]] | np.ndarray
"""Text and conversations get one BOS. Token ids run as they are."""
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
            plan = live.harvester.plan
            made_from = (plan.checkpoints, plan.layout, config.dtype, config.center)
            self._cache = PromptCache(config.prompt_cache, config.prompt_cache_bytes, *made_from)

    def answer(self, given: Given, run: RunOnModels) -> Answer:
        def compute(ids: np.ndarray) -> torch.Tensor:
            return run(lambda: self._harvester.run([ids])[0, : len(ids)].cpu())

        prompt = self._encode(given)
        acts = self._cache.get(prompt, compute) if self._cache else compute(prompt.token_ids)
        return Answer(prompt.token_ids.tolist(), prompt.tokens, acts.numpy().tobytes())

    def _encode(self, given: Given) -> Prompt:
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
