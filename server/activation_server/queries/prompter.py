"""Runs single prompts through the stream's models."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from activation_server.queries.cache import PromptCache
from activation_server.queries.prompt_reader import EncodedPrompt, PromptReader
from activation_server.queries.sequence_runner import RunOnModels, SequenceRunner
from activation_server.stream.live import LiveStream
from activation_server.tokens.sequences import TokenSequence

_TOKENS_AT_ONCE = 2048


class Prompter:
    """Runs the prompts that its `reader` has encoded, or finds them in the cache. `sequences` runs the data's own."""

    def __init__(self, live: LiveStream, shard: int = 0) -> None:
        config, self.sequences = live.config, SequenceRunner(live, shard)
        self.reader, self._harvester = PromptReader(config, live.vocabulary), live.harvester
        self._cache = None
        if config.prompt_cache and not shard:
            plan = live.harvester.plan
            made_from = (plan.checkpoints, plan.layout, config.dtype, config.center)
            self._cache = PromptCache(config.prompt_cache, config.prompt_cache_bytes, *made_from)

    def answer(self, prompts: list[EncodedPrompt], run: RunOnModels) -> Iterator[bytes]:
        """float32 [positions, width] for each, not scaled. A prompt that is not cached runs with those after it."""
        computed: dict[int, torch.Tensor] = {}

        def compute(index: int) -> torch.Tensor:
            if index not in computed:
                batch = _next_batch([prompt.sequence for prompt in prompts[index:]])
                by_model = [
                    [ids for ids, _ in own] for own in zip(*(each.tokenizations for each in batch), strict=True)
                ]
                acts = run(lambda: self._harvester.run_unpadded(*by_model).cpu())
                computed.update(enumerate(acts, index))
            return computed.pop(index)[: prompts[index].sequence.length]

        for index, prompt in enumerate(prompts):
            acts = self._cache.get(prompt, partial(compute, index)) if self._cache else compute(index)
            yield (self._lined_up(prompt.sequence, acts.numpy()) if prompt.others else acts.numpy()).tobytes()

    def _lined_up(self, sequence: TokenSequence, acts: np.ndarray) -> np.ndarray:
        """Moves each model's values from its own positions to the first model's, as `Harvester.run_groups` does."""
        layout, rows = self._harvester.plan.layout, acts[: len(sequence.ids)].copy()
        for model, new, old in zip(self._harvester.site_models, layout.split(rows), layout.split(acts), strict=True):
            if model:
                new[:] = 0
                new[sequence.keep] = old[sequence.others[model - 1].keep.nonzero()]
        return rows


def _next_batch(waiting: list[TokenSequence]) -> list[TokenSequence]:
    """The first, and as many more as keep the padded batch small."""
    sizes = np.maximum.accumulate([each.length for each in waiting]) * np.arange(1, len(waiting) + 1)
    return waiting[: max(1, int(np.count_nonzero(sizes <= _TOKENS_AT_ONCE)))]
