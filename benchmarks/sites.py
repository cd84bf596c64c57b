"""The harvester at hooks inside blocks, and on an architecture with its own attention, against plain forward hooks."""

import contextlib
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers

from activation_server.config import Config
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.plan import plan_harvest
from activation_server.models.checkpoints import resolve_checkpoints
from benchmarks.harvest import DTYPE, DTYPE_NAME, MODELS
from benchmarks.measure import line, take_turns, verdict


def run(rounds: int, name: str = MODELS[0], seq_len: int = 1024) -> list[str]:
    settings = transformers.AutoConfig.from_pretrained(name)
    ids = np.random.default_rng(0).integers(3, settings.vocab_size, seq_len)
    block = settings.num_hidden_layers // 2

    def timed(work: Callable[[], object]) -> Callable[[], float]:
        def rows_per_second() -> float:
            began = time.perf_counter()
            work()
            return seq_len / (time.perf_counter() - began)

        return rows_per_second

    def ours(model: str, *hooks: str) -> Callable[[], float]:
        config = Config(models=[model], hook_point=hooks, data=["-"], seq_len=seq_len, dtype=DTYPE_NAME, device="cpu")
        harvester = Harvester(config, plan_harvest(config, resolve_checkpoints(config)))
        return timed(lambda: harvester.run([ids]))

    def hooked(folder: str, paths: list[str]) -> Callable[[], float]:
        model, kept = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE), []

        def keep(module: object, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            kept.append((inputs[0], output))
            if len(kept) == len(paths):
                raise StopIteration

        def work() -> None:
            kept.clear()
            with torch.no_grad(), contextlib.suppress(StopIteration):
                model(torch.from_numpy(ids)[None], use_cache=False)

        for path in paths:
            model.get_submodule(path).register_forward_hook(keep)
        return timed(work)

    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    with tempfile.TemporaryDirectory() as phi:
        architecture = transformers.PhiConfig(**{key: getattr(settings, key) for key in sizes})
        transformers.PhiForCausalLM(architecture).save_pretrained(phi)
        mlps = [f"model.layers.{each}.mlp" for each in range(settings.num_hidden_layers)]
        contestants = {
            "one MLP": ours(name, f"blocks.{block}.mlp.hook_in", f"blocks.{block}.hook_mlp_out"),
            "its block's hook_resid_post": ours(name, f"blocks.{block}.hook_resid_post"),
            "every MLP": ours(name, "blocks.*.mlp.hook_in", "blocks.*.hook_mlp_out"),
            "every MLP with forward hooks": hooked(name, mlps),
            "Phi": ours(phi, f"blocks.{block}.hook_resid_post"),
            "Phi stopped by a forward hook": hooked(phi, [f"model.layers.{block}"]),
        }
        rates = take_turns(contestants, rounds)
    names = list(rates)
    return [
        f"Every forward pass is in {DTYPE_NAME}.",
        *(line(label, rate, ",.0f", "rows/s") for label, rate in rates.items()),
        *(
            verdict(f"{one} against {other}", rates[one] / rates[other], at_least=least)
            for one, other, least in zip(names[::2], names[1::2], (0.9, 0.95, 0.95), strict=True)
        ),
    ]
