"""A base with its LoRA against two plain models, so small that launching their operations is all the work."""

import tempfile

import numpy as np
import peft
import torch
import transformers

from benchmarks.harvest import timed
from benchmarks.measure import take_turns
from benchmarks.sites import harvester_of, report

BLOCKS, SEQ_LEN, BATCHES = 26, 8, 20
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def run(rounds: int) -> list[str]:
    torch.set_num_threads(1)
    architecture = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=BLOCKS, **SIZES)
    ids, hooks = [np.arange(SEQ_LEN)], [f"blocks.{BLOCKS - 1}.hook_resid_post"]
    with tempfile.TemporaryDirectory() as folder:
        other, base, lora = (f"{folder}/{name}" for name in ("other", "base", "lora"))
        for path in (other, base):
            (model := transformers.LlamaForCausalLM(architecture)).save_pretrained(path)
        settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(model, settings).save_pretrained(lora)
        harvesters = {
            "a base with its LoRA": harvester_of([base, {"name": base, "adapter": lora}], hooks, SEQ_LEN),
            "two plain models": harvester_of([base, other], hooks, SEQ_LEN),
        }
    contestants = {
        name: timed(lambda harvester=harvester: sum(harvester.run(ids).shape[1] for _ in range(BATCHES)))
        for name, harvester in harvesters.items()
    }
    return report(take_turns(contestants, rounds), [(*contestants, 0.6)])
