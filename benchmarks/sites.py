"""The harvester at hooks inside blocks, and on Phi, against plain forward hooks."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from activation_server.config import Config
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.plan import plan_harvest
from activation_server.models.checkpoints import resolve_checkpoints
from benchmarks.harvest import DTYPE, DTYPE_NAME, MODELS, timed
from benchmarks.measure import Samples, line, take_turns, verdict


def harvester_of(models: list[Any], hooks: list[str], seq_len: int) -> Harvester:
    config = Config(models=models, hook_point=hooks, data=["-"], seq_len=seq_len, dtype=DTYPE_NAME, device="cpu")
    return Harvester(config, plan_harvest(config, resolve_checkpoints(config)))


def harvesting(harvester: Harvester, ids: np.ndarray) -> Callable[[], float]:
    return timed(lambda: harvester.run([ids]).shape[1])


def hooked(folder: str, paths: list[str], ids: np.ndarray) -> Callable[[], float]:
    """The Hugging Face model as it loads by default, stopped once these modules have run."""
    model, kept = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE), []

    def keep(module: object, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        kept.append((inputs[0], output))
        if len(kept) == len(paths):
            raise StopIteration

    def work() -> int:
        kept.clear()
        with torch.no_grad(), contextlib.suppress(StopIteration):
            model(torch.from_numpy(ids)[None], use_cache=False)
        return len(ids)

    for path in paths:
        model.get_submodule(path).register_forward_hook(keep)
    return timed(work)


def report(rates: dict[str, Samples], aims: list[tuple[str, str, float]]) -> list[str]:
    return [
        f"Every forward pass is in {DTYPE_NAME}.",
        *(line(label, rate, ",.0f", "rows/s") for label, rate in rates.items()),
        *(verdict(f"{one} against {other}", rates[one] / rates[other], at_least=least) for one, other, least in aims),
    ]


def run(rounds: int, name: str = MODELS[0], seq_len: int = 1024) -> list[str]:
    settings = transformers.AutoConfig.from_pretrained(name)
    ids = np.random.default_rng(0).integers(3, settings.vocab_size, seq_len)
    block = settings.num_hidden_layers // 2

    def ours(model: str, *hooks: str) -> Callable[[], float]:
        return harvesting(harvester_of([model], list(hooks), seq_len), ids)

    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    with tempfile.TemporaryDirectory() as phi:
        architecture = transformers.PhiConfig(**{key: getattr(settings, key) for key in sizes})
        transformers.PhiForCausalLM(architecture).save_pretrained(phi)
        mlps = [f"model.layers.{each}.mlp" for each in range(settings.num_hidden_layers)]
        contestants = {
            "one MLP": ours(name, f"blocks.{block}.mlp.hook_in", f"blocks.{block}.hook_mlp_out"),
            "its block's hook_resid_post": ours(name, f"blocks.{block}.hook_resid_post"),
            "every MLP": ours(name, "blocks.*.mlp.hook_in", "blocks.*.hook_mlp_out"),
            "every MLP with forward hooks": hooked(name, mlps, ids),
            "Phi": ours(phi, f"blocks.{block}.hook_resid_post"),
            "Phi stopped by a forward hook": hooked(phi, [f"model.layers.{block}"], ids),
        }
        rates = take_turns(contestants, rounds)
    names = list(rates)
    return report(rates, list(zip(names[::2], names[1::2], (0.9, 0.95, 0.95), strict=True)))
