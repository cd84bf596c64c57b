"""Runs a batch through one model so that every sequence gets the values that it would have alone."""

import torch
import torch.nn.functional as F

from activation_server.models.bridge import BridgeModel
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.cpu_matmul import fast_matmul
from activation_server.models.huggingface import CutModel
from activation_server.models.taps import Change
from activation_server.models.token_batch import TokenBatch, padded

Model = CutModel | BridgeModel


def run_batch(model: Model, checkpoint: Checkpoint, batch: TokenBatch) -> list[torch.Tensor]:
    """[rows, length, width] for each of the checkpoint's hooks. At padding, the values mean nothing."""
    lengths = [length for row in batch.lengths for length in row]
    if batch.is_packed and not model.can_pack and len(lengths) == len(batch.lengths):
        batch = TokenBatch(batch.ids, batch.lengths, False, batch.upload)
    # LongRoPE encodes every position by the greatest in the batch.
    switch, positions = checkpoint.rope_switch or 0, max(lengths) if batch.is_packed else batch.length
    with fast_matmul(model.device, model.dtype):
        if (model.can_pack or not batch.is_packed) and not min(lengths) <= switch < positions:
            return model.run(checkpoint, batch)
        with model.uncompiled():
            return _run_apart(model, checkpoint, batch, switch)


def final_states(
    model: CutModel, checkpoint: Checkpoint, hook: str, batch: TokenBatch, change: Change | None
) -> torch.Tensor:
    """[rows, length, d_model]: what the head gets, with that hook's values changed. Each row has one sequence."""
    switch = checkpoint.rope_switch or 0
    short = [row for row, (length,) in enumerate(batch.lengths) if length <= switch < batch.length]

    def change_the_start(values: torch.Tensor) -> torch.Tensor:
        assert change is not None
        return change(F.pad(values, (0, 0, 0, batch.length - switch)))[:, :switch]

    with fast_matmul(model.device, model.dtype):
        states = model.final_states(checkpoint, hook, batch, change)
        if short:  # With LongRoPE, they got the long ones' position encoding.
            start = TokenBatch(batch.ids[:, :switch].copy(), upload=batch.upload)
            states[short, :switch] = model.final_states(checkpoint, hook, start, change and change_the_start)[short]
    return states


def _run_apart(model: Model, checkpoint: Checkpoint, batch: TokenBatch, switch: int) -> list[torch.Tensor]:
    """Gives each sequence a row of its own, beside others of about its length. A CPU gets no padding at all."""
    ids = batch.ids
    spans = sorted(batch.spans, key=lambda span: -len(ids[span]))
    outputs: list[torch.Tensor] = []
    while spans:
        longest = len(ids[spans[0]])
        count = 1 if model.device.type == "cpu" else ids.size // longest
        together = [span for span in spans[:count] if not len(ids[span]) <= switch < longest]
        spans = spans[len(together) :]
        rows = padded([ids[span] for span in together], len(together), longest)
        found = model.run(checkpoint, TokenBatch(rows, upload=batch.upload))
        outputs = outputs or [site.new_zeros(*ids.shape, site.shape[2]) for site in found]
        for output, site in zip(outputs, found, strict=True):
            for span, values in zip(together, site, strict=True):
                output[span] = values[: len(ids[span])]
    return outputs
