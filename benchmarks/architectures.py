"""OLMo 3 and gpt-oss at their real widths, against the Hugging Face model stopped at the hook."""

import tempfile

import numpy as np
import torch
import transformers

from benchmarks.harvest import DTYPE, SEQ_LEN, timed
from benchmarks.measure import take_turns
from benchmarks.sites import harvester_of, harvesting, hooked, report

# Two blocks, one of each kind. Each token takes 4 experts, as it does of the real model's 32.
SMALL = {"vocab_size": 1024, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
IDS = {"pad_token_id": 0, "eos_token_id": 1}
ARCHITECTURES = {
    "OLMo 3": transformers.Olmo3Config(**SMALL, **IDS),
    "gpt-oss": transformers.GptOssConfig(**SMALL, **IDS, num_local_experts=8),
}
PACKED_LENGTHS = [420, 250, 160, 110, 60]


def save_random(architecture: transformers.PreTrainedConfig, folder: str) -> None:
    """Its weights repeat one stretch of random numbers, which is much quicker than drawing them all."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(architecture, dtype=DTYPE)
    stretch = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).to(DTYPE)
    for name, weight in model.to_empty(device="cpu").named_parameters():
        values = stretch.repeat(weight.numel() // len(stretch) + 1)[: weight.numel()].view_as(weight)
        weight.data.copy_(values + ("norm" in name))
    model.save_pretrained(folder)


def run(rounds: int) -> list[str]:
    ids = np.random.default_rng(0).integers(3, SMALL["vocab_size"], SEQ_LEN)
    group = np.split(ids, np.cumsum(PACKED_LENGTHS))[:-1]
    rates = {}
    for name, architecture in ARCHITECTURES.items():
        with tempfile.TemporaryDirectory() as folder:
            save_random(architecture, folder)
            harvester = harvester_of([folder], ["blocks.1.hook_resid_post"], SEQ_LEN)
            contestants = {name: harvesting(harvester, ids), f"plain {name}": hooked(folder, ["model.layers.1"], ids)}
            if name == "OLMo 3":
                contestants["packed OLMo 3"] = timed(lambda each=harvester: each.run_packed([group]).shape[1])
            rates |= take_turns(contestants, rounds)
    return report(
        rates, [*((name, f"plain {name}", 0.95) for name in ARCHITECTURES), ("packed OLMo 3", "OLMo 3", 0.85)]
    )
