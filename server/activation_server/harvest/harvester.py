"""Runs every model on the same tokens."""

import contextlib
import itertools
import logging
import math

import numpy as np
import torch

from activation_client.core.host_memory import HostMemory
from activation_server.config import Config
from activation_server.harvest.plan import HarvestPlan, Placement
from activation_server.harvest.transfer import upload
from activation_server.models.attention import Lengths
from activation_server.models.bridge import BridgeModel
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.cpu_matmul import fast_matmul
from activation_server.models.huggingface import CutModel
from activation_server.models.taps import Change

log = logging.getLogger(__name__)

_CPU_TOKENS_AT_ONCE = 1024  # More than this falls out of the cache, and is slower.


class Harvester:
    """Use it from one thread."""

    def __init__(self, config: Config, plan: HarvestPlan) -> None:
        self.plan = plan
        self._config = config
        self._memory = HostMemory()
        self._sites = [(checkpoint, hook.name) for checkpoint in plan.checkpoints for hook in checkpoint.hooks]
        self._models: dict[int, tuple[CutModel | BridgeModel, torch.device]] = {}
        try:
            for placement in plan.placements:
                loaded = self._load(placement), placement.device
                self._models.update({id(checkpoint): loaded for checkpoint in placement.checkpoints})
        finally:  # A file that changed is also the likely cause of a load that failed.
            plan.local_weights.check()
        self._on_cpu = all(device.type == "cpu" for each in plan.placements for device in each.devices)

    def run(self, sequences: list[np.ndarray]) -> torch.Tensor:
        """float32 [sequences, length, width], centred if the config says so.

        Takes up to `model_batch_size` sequences. Past the end of each, the values mean nothing.
        """
        return self._run(self._pad(sequences), None)[: len(sequences)]

    def run_packed(self, groups: list[list[np.ndarray]]) -> torch.Tensor:
        """Like `run`, with a group's sequences end to end in its row. Each has the values that it would have alone.

        Takes up to `model_batch_size` groups, each of at most `seq_len` tokens in all.
        """
        lengths = [[len(sequence) for sequence in group] for group in groups]
        return self._run(self._pad([np.concatenate(group) for group in groups]), lengths)[: len(groups)]

    def run_unpadded(self, sequences: list[np.ndarray]) -> torch.Tensor:
        """Like `run`, for any number of sequences. Even a GPU pads them only to the longest, and runs them eagerly."""
        with contextlib.ExitStack() as stack:
            for model in {model for model, _ in self._models.values() if isinstance(model, CutModel)}:
                stack.enter_context(model.uncompiled())
            return self._run(_padded(sequences, len(sequences), max(map(len, sequences))), None)

    def can_splice(self, site: int) -> bool:
        return isinstance(self._models[id(self._sites[site][0])][0], CutModel)

    @torch.no_grad()
    def final_states(self, site: int, ids: np.ndarray, change: Change | None) -> torch.Tensor:
        """What the head of the site's model gets, with the site's values changed."""
        (checkpoint, hook), (model, device) = self._sites[site], self._whole(site)
        with fast_matmul(device, self.plan.dtype):
            return model.final_states(checkpoint, hook, upload(ids, device), change)

    @torch.no_grad()
    def logits(self, site: int, states: torch.Tensor) -> torch.Tensor:
        model, device = self._whole(site)
        with fast_matmul(device, self.plan.dtype):
            return model.logits(self._sites[site][0], states)

    def _whole(self, site: int) -> tuple[CutModel, torch.device]:
        model, device = self._models[id(self._sites[site][0])]
        assert isinstance(model, CutModel) and self._config.evaluation
        return model, device

    @torch.no_grad()
    def _run(self, ids: np.ndarray, lengths: Lengths | None) -> torch.Tensor:
        at_once = max(1, _CPU_TOKENS_AT_ONCE // ids.shape[1]) if self._on_cpu else len(ids)
        layout = self.plan.layout
        acts = self._empty(*ids.shape, layout.width)
        for start in range(0, len(ids), at_once):
            part = slice(start, start + at_once)
            outputs = []
            for checkpoint in self.plan.checkpoints:  # All are launched before any is read, so GPUs overlap.
                outputs += self._forward(checkpoint, ids[part], lengths and lengths[part])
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

    def _forward(self, checkpoint: Checkpoint, ids: np.ndarray, lengths: Lengths | None) -> list[torch.Tensor]:
        """[rows, length, width] for each of the checkpoint's hooks."""
        model, device = self._models[id(checkpoint)]
        if lengths is None:
            with fast_matmul(device, self.plan.dtype):
                return model.run(checkpoint, upload(ids, device))
        if isinstance(model, BridgeModel) or not model.can_pack:
            return self._forward_apart(checkpoint, ids, lengths)
        positions = np.zeros_like(ids)
        for row, span in _spans(lengths):
            positions[row, span] = np.arange(span.stop - span.start)
        with fast_matmul(device, self.plan.dtype):
            return model.run(checkpoint, upload(ids, device), upload(positions, device), lengths)

    def _forward_apart(self, checkpoint: Checkpoint, ids: np.ndarray, lengths: Lengths) -> list[torch.Tensor]:
        """Gives each sequence a row of its own, beside others of about its length. A CPU gets no padding at all."""
        spans = sorted(_spans(lengths), key=lambda each: each[1].start - each[1].stop)
        outputs: list[torch.Tensor] = []
        while spans:
            longest = len(ids[spans[0]])
            count = 1 if self._on_cpu else ids.size // longest
            together, spans = spans[:count], spans[count:]
            batch = _padded([ids[span] for span in together], len(together), longest)
            found = self._forward(checkpoint, batch, None)
            outputs = outputs or [site.new_zeros(*ids.shape, site.shape[2]) for site in found]
            for output, site in zip(outputs, found, strict=True):
                for span, values in zip(together, site, strict=True):
                    output[span] = values[: len(ids[span])]
        return outputs

    def _load(self, placement: Placement) -> CutModel | BridgeModel:
        first, device, plan = placement.checkpoints[0], placement.device, self.plan
        path = "cut at the hook" if placement.is_cut else "through TransformerLens"
        log.info("Loading %s on %s, %s", first.label, ", ".join(map(str, placement.devices)), path)
        if placement.cut:
            return CutModel(placement.checkpoints, placement.cut, placement.devices, plan.dtype, self._config.compile)
        return BridgeModel(first, device, plan.dtype)

    def _pad(self, sequences: list[np.ndarray]) -> np.ndarray:
        """On the right, where causal attention never looks. A GPU gets one shape always, so it compiles once."""
        if self._on_cpu:
            return _padded(sequences, len(sequences), max(len(sequence) for sequence in sequences))
        return _padded(sequences, self._config.groups_at_once, self._config.seq_len)


def _padded(sequences: list[np.ndarray], rows: int, length: int) -> np.ndarray:
    ids = np.full((rows, length), sequences[0][0], dtype=np.int64)
    for row, sequence in zip(ids, sequences, strict=False):
        row[: len(sequence)] = sequence
    return ids


def _spans(lengths: Lengths) -> list[tuple[int, slice]]:
    """Where each sequence lies in a packed batch."""
    return [
        (row, slice(start, stop))
        for row, each in enumerate(lengths)
        for start, stop in itertools.pairwise(itertools.accumulate(each, initial=0))
    ]
