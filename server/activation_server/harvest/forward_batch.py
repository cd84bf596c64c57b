"""Chooses `model_batch_size` from the config and the models' sizes alone, so that a restart gives the same values."""

import logging

from activation_server.config import Config
from activation_server.harvest.plan import HarvestPlan

log = logging.getLogger(__name__)

_LEAST_TOKENS, _MOST_TOKENS = 1 << 12, 1 << 15
_WEIGHTS_TIMES_TOKENS = 1 << 38  # For one block. It is about a millisecond on an H100, which hides the launches.
_MOST_BYTES = 256 << 20
_BATCHES_IN_A_BUFFER = 8


def with_model_batch_size(config: Config, plan: HarvestPlan) -> Config:
    """The config, with a number in place of "auto"."""
    if config.model_batch_size != "auto":
        return config
    on_gpu = all(placement.device.type != "cpu" for placement in plan.placements)
    architectures = [checkpoint.architecture.get_text_config() for checkpoint in plan.checkpoints]
    d_model = max(getattr(each, "hidden_size", max(plan.layout.widths)) for each in architectures)
    size = automatic_size(config, d_model, plan.layout.row_bytes, on_gpu)
    log.info("model_batch_size is %d, chosen from the config.", size)
    return config.model_copy(update={"model_batch_size": size})


def automatic_size(config: Config, d_model: int, row_bytes: int, on_gpu: bool) -> int:
    block_weights = 12 * d_model**2
    wanted = max(_LEAST_TOKENS, min(_MOST_TOKENS, _WEIGHTS_TIMES_TOKENS // block_weights if on_gpu else 0))
    tokens = max(1, min(wanted, _MOST_BYTES // row_bytes, config.capacity // _BATCHES_IN_A_BUFFER))
    power_of_two = 1 << (tokens.bit_length() - 1)
    return max(1, power_of_two // config.seq_len)
