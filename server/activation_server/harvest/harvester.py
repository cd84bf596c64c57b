"""Runs every model on the same tokens."""

import logging

import numpy as np
import torch

from activation_server.config import Config
from activation_server.harvest.plan import HarvestPlan, Placement
from activation_server.harvest.transfer import upload
from activation_server.models.bridge import BridgeModel
from activation_server.models.cpu_matmul import fast_matmul
from activation_server.models.huggingface import CutModel

log = logging.getLogger(__name__)

_CPU_TOKENS_AT_ONCE = 1024  # More than this falls out of the cache, and is slower.


class Harvester:
    """Use it from one thread."""

    def __init__(self, config: Config, plan: HarvestPlan) -> None:
        self.plan = plan
        self._config = config
        self._models: dict[int, tuple[CutModel | BridgeModel, torch.device]] = {}
        try:
            for placement in plan.placements:
                loaded = self._load(placement), placement.device
                self._models.update({id(checkpoint): loaded for checkpoint in placement.checkpoints})
        finally:  # A file that changed is also the likely cause of a load that failed.
            plan.local_weights.check()
        self._on_cpu = all(placement.device.type == "cpu" for placement in plan.placements)

    @torch.no_grad()
    def run(self, sequences: list[np.ndarray]) -> torch.Tensor:
        """float32 [sequences, length, width], centred if the config says so.

        Takes up to `model_batch_size` sequences. Past the end of each, the values mean nothing.
        """
        ids = self._pad(sequences)
        at_once = max(1, _CPU_TOKENS_AT_ONCE // ids.shape[1]) if self._on_cpu else len(ids)
        layout = self.plan.layout
        acts = torch.empty(*ids.shape, layout.width, dtype=torch.float32, device=self.plan.device)
        for start in range(0, len(ids), at_once):
            part = slice(start, start + at_once)
            outputs = []
            for checkpoint in self.plan.checkpoints:  # All are launched before any is read, so GPUs overlap.
                model, device = self._models[id(checkpoint)]
                with fast_matmul(device, self.plan.dtype):
                    outputs += model.run(checkpoint, upload(ids[part], device))
            for site, output in zip(layout.split(acts[part]), outputs, strict=True):
                site.copy_(output)
                if self._config.center:
                    site.sub_(site.mean(-1, keepdim=True))
        return acts[: len(sequences)]

    def _load(self, placement: Placement) -> CutModel | BridgeModel:
        first, device, plan = placement.checkpoints[0], placement.device, self.plan
        path = "cut at the hook" if placement.is_cut else "through TransformerLens"
        log.info("Loading %s on %s, %s", first.label, device, path)
        if placement.is_cut:
            return CutModel(placement.checkpoints, plan.hooks, device, plan.dtype, self._config.compile)
        return BridgeModel(first, plan.hooks, device, plan.dtype)

    def _pad(self, sequences: list[np.ndarray]) -> np.ndarray:
        """On the right, where causal attention never looks. A GPU gets one shape always, so it compiles once."""
        if self._on_cpu:
            shape = (len(sequences), max(len(sequence) for sequence in sequences))
        else:
            shape = (self._config.groups_at_once, self._config.seq_len)
        ids = np.full(shape, sequences[0][0], dtype=np.int64)
        for row, sequence in zip(ids, sequences, strict=False):
            row[: len(sequence)] = sequence
        return ids
