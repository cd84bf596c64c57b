"""Runs every model on the same sequences."""

import contextlib
import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from activation_client.core.host_memory import HostMemory
from activation_server.config import Config
from activation_server.harvest.plan import HarvestPlan, Placement, sites_of
from activation_server.harvest.transfer import upload
from activation_server.models.bridge import BridgeModel
from activation_server.models.cpu_matmul import fast_matmul
from activation_server.models.huggingface import CutModel
from activation_server.models.running import Model, final_states, run_batch
from activation_server.models.taps import Change
from activation_server.models.token_batch import TokenBatch, padded
from activation_server.models.weights import failure_explained
from activation_server.tokens.sequences import TokenSequence

log = logging.getLogger(__name__)

CPU_TOKENS_AT_ONCE = 1024  # More than this falls out of the cache, and is slower.


class Harvester:
    """The loaded models, which turn sequences into activations. Use it from one thread."""

    def __init__(self, config: Config, plan: HarvestPlan) -> None:
        self.plan = plan
        self._config = config
        self._memory = HostMemory()
        self._sites = sites_of(plan.checkpoints)
        self.site_models = [model for model, checkpoint in enumerate(plan.checkpoints) for _ in checkpoint.hooks]
        """For each site, its model's index in the config."""
        self._models: dict[int, Model] = {}
        try:
            for placement in plan.placements:
                loaded = self._load(placement)
                self._models.update({id(checkpoint): loaded for checkpoint in placement.checkpoints})
        finally:  # A file that changed is also the likely cause of a load that failed.
            plan.local_weights.check()
        on_cpu = all(device.type == "cpu" for each in plan.placements for device in each.devices)
        # A GPU and compiled blocks get one shape always, so that nothing compiles twice.
        self._has_one_shape = not on_cpu or any(model.is_compiled for model in self._models.values())

    @property
    def rounding_error(self) -> float:
        """How far the default `dtype` moves the worst model's values from float32's. It is 0 if the key is set."""
        return max((model.rounding_error for model in self._models.values() if isinstance(model, CutModel)), default=0)

    def run_groups(self, groups: list[list[TokenSequence]], is_packed: bool) -> torch.Tensor:
        """Like `run_packed`, or like `run` for groups of one.

        Where the models' tokenizers differ, each reads its own ids. The positions are then the first model's, and the
        other models' values are zero at those that are not kept.
        """
        models = range(len(groups[0][0].tokenizations))
        ids = [[[each.tokenizations[model].ids for each in group] for group in groups] for model in models]
        if len(ids) == 1:
            return self.run_packed(ids[0]) if is_packed else self.run([one for [one] in ids[0]])
        batches = [self._batch(own, is_packed) for own in ids]
        return self._run(batches, _partners(groups, batches[0].ids.shape))[: len(groups)]

    def run(self, sequences: list[np.ndarray]) -> torch.Tensor:
        """float32 [sequences, length, width], centred if the config says so.

        Takes up to `model_batch_size` sequences. Past the end of each, the values mean nothing.
        """
        return self._run([self._batch([[each] for each in sequences], is_packed=False)])[: len(sequences)]

    def run_packed(self, groups: list[list[np.ndarray]]) -> torch.Tensor:
        """Like `run`, with a group's sequences end to end in its row. Each has the values that it would have alone.

        Takes up to `model_batch_size` groups, each of at most `seq_len` tokens in all.
        """
        return self._run([self._batch(groups, is_packed=True)])[: len(groups)]

    def run_unpadded(self, *by_model: list[np.ndarray]) -> torch.Tensor:
        """Like `run`, for any number of sequences. Even a GPU pads them only to the longest, and runs them eagerly.

        It takes one list for all the models, or one for each. Each model's values are at its own positions.
        """
        with contextlib.ExitStack() as stack:
            for model in set(self._models.values()):
                stack.enter_context(model.uncompiled())
            shape = len(by_model[0]), max(len(ids) for own in by_model for ids in own)
            return self._run([TokenBatch(padded(own, *shape), [[len(ids)] for ids in own]) for own in by_model])

    def can_splice(self, site: int) -> bool:
        return isinstance(self._models[id(self._sites[site][0])], CutModel)

    @torch.no_grad()
    def final_states(self, site: int, ids: np.ndarray, lengths: list[int], change: Change | None) -> torch.Tensor:
        """What the head of the site's model gets, with the site's values changed. `ids` is padded on the right."""
        batch = TokenBatch(ids, [[length] for length in lengths], upload=upload)
        return final_states(self._whole(site), *self._sites[site], batch, change)

    @torch.no_grad()
    def logits(self, site: int, states: torch.Tensor) -> torch.Tensor:
        model = self._whole(site)
        with fast_matmul(model.device, model.dtype):
            return model.logits(self._sites[site][0], states)

    def _whole(self, site: int) -> CutModel:
        model = self._models[id(self._sites[site][0])]
        assert isinstance(model, CutModel) and self._config.evaluation
        return model

    @torch.no_grad()
    def _run(self, batches: list[TokenBatch], partners: Sequence[np.ndarray] = ()) -> torch.Tensor:
        """It takes one batch for all the models, or one for each."""
        ids = batches[0].ids
        at_once = len(ids) if self._has_one_shape else max(1, CPU_TOKENS_AT_ONCE // ids.shape[1])
        layout = self.plan.layout
        acts = self._empty(*ids.shape, layout.width)
        for start in range(0, len(ids), at_once):
            part, outputs = slice(start, start + at_once), []
            parts = [TokenBatch(each.ids[part], each.lengths[part], each.is_packed, upload) for each in batches]
            # All are launched before any is read, so GPUs overlap.
            for model, checkpoint in enumerate(self.plan.checkpoints):
                found = run_batch(self._models[id(checkpoint)], checkpoint, parts[model % len(parts)])
                outputs += _lined_up(found, partners[model - 1][part]) if model and partners else found
            for site, output in zip(layout.split(acts[part]), outputs, strict=True):
                site.copy_(output)
                if self._config.center:
                    site.sub_(site.mean(-1, keepdim=True))
        return acts

    def _empty(self, *shape: int) -> torch.Tensor:
        """With many sites on a CPU, faulting in new pages for each forward batch would be a large part of its time."""
        if self.plan.device.type == "cpu":
            return self._memory.allocate(4 * math.prod(shape)).view(torch.float32).view(shape)
        return torch.empty(shape, dtype=torch.float32, device=self.plan.device)

    def _load(self, placement: Placement) -> Model:
        first = placement.checkpoints[0]
        log.info("Loading %s on %s", first.label, ", ".join(map(str, placement.devices)))
        model: Model
        with failure_explained(f"model {first.label!r} was loaded, but cannot be run"):
            if placement.cut:
                model = CutModel(self._config, placement.checkpoints, placement.cut, placement.devices)
            else:
                model = BridgeModel(first, placement.device, self.plan.dtype)
        log.info("%s: %s.", " and ".join(each.label for each in placement.checkpoints), model.summary)
        return model

    def _batch(self, groups: list[list[np.ndarray]], is_packed: bool) -> TokenBatch:
        rows = [np.concatenate(group) for group in groups]
        shape = len(rows), max(map(len, rows))
        if self._has_one_shape:
            shape = self._config.groups_at_once, self._config.seq_len
        return TokenBatch(padded(rows, *shape), [list(map(len, group)) for group in groups], is_packed)


def _partners(groups: list[list[TokenSequence]], shape: tuple[int, ...]) -> list[np.ndarray]:
    """For each model after the first: its position that goes with each of the first model's, or else -1."""
    partners = [np.full(shape, -1) for _ in groups[0][0].others]
    for row, group in enumerate(groups):
        by_model = zip(*(sequence.tokenizations for sequence in group), strict=True)
        first, *others = (np.concatenate([each.keep for each in own]).nonzero()[0] for own in by_model)
        for own, kept in zip(partners, others, strict=True):
            own[row, first] = kept
    return partners


def _lined_up(sites: list[torch.Tensor], partners: np.ndarray) -> list[torch.Tensor]:
    """One model's values, moved to the first model's positions."""
    indices = (upload(partners, site.device)[..., None] for site in sites)
    return [
        site.take_along_dim(index.clamp(min=0), 1).masked_fill_(index < 0, 0)
        for site, index in zip(sites, indices, strict=True)
    ]
