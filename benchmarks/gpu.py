"""The GPU's tests and benchmark, on a Gemma-2-2B pair with random weights. It downloads nothing.

`python -m benchmarks.gpu`. With `--tiny` it runs small models on the CPU, to show only that the script works.
"""

import argparse
import contextlib
import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from activation_client import BufferClient
from benchmarks.arithmetic import calls_per_second, flops_per_row, matmul_flops_per_second
from benchmarks.measure import Samples, line, take_turns, verdict
from benchmarks.processes import Turns, running


@dataclass(frozen=True)
class Scale:
    device: str
    architecture: dict[str, Any]
    """What differs from Gemma2Config's defaults, which are Gemma-2-2B's."""
    block: int
    seq_len: int
    batch_size: int
    matmul_size: int
    seconds: float
    batches: int
    rounds: int


FULL = Scale("cuda", {}, block=14, seq_len=1024, batch_size=4096, matmul_size=8192, seconds=1.5, batches=60, rounds=3)
_SMALL = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
TINY = Scale("cpu", _SMALL, block=1, seq_len=32, batch_size=8, matmul_size=64, seconds=0.01, batches=4, rounds=1)
_SEQUENCES_AT_ONCE = 4
_WINDOW_BATCHES = 24


def build_models(scale: Scale, folder: Path) -> list[Any]:
    models = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        with torch.device(scale.device):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.Gemma2Config(**scale.architecture), dtype=torch.bfloat16, attn_implementation="eager"
            )
        model.save_pretrained(folder / f"model-{seed}")
        models.append(model.eval().requires_grad_(False))
    return models


def whole_models(models: list[Any], ids: torch.Tensor, block: int) -> torch.Tensor:
    """What `run_with_cache` computes: every block with eager attention, and the logits."""
    outputs = [model(ids, use_cache=False, output_hidden_states=True).hidden_states[block] for model in models]
    return torch.stack(outputs, dim=2)


def cut_eager_models(models: list[Any], ids: torch.Tensor, block: int) -> None:
    def stop(module: torch.nn.Module, inputs: object) -> None:
        raise StopIteration

    for model in models:
        with model.model.layers[block].register_forward_pre_hook(stop), contextlib.suppress(StopIteration):
            model.model(ids, use_cache=False)


def check_values(client: BufferClient, models: list[Any], block: int) -> str:
    """Served rows must be about as near to the float32 model's as the whole eager model's are in bfloat16."""
    batch = client.next_batch()
    sequence = batch.sequence.mode().values
    chosen = batch.sequence == sequence
    ids = torch.tensor([client.sequence(sequence).token_ids], device=batch.acts.device)
    exact, eager = (
        whole_models(each, ids, block)[0, batch.position[chosen]].float()
        for each in ([copy.deepcopy(model).float() for model in models], models)
    )
    served_error, eager_error = (float((rows - exact).norm() / exact.norm()) for rows in (batch.acts[chosen], eager))
    report = f"error against float32: served {served_error:.4f}, whole eager model in bfloat16 {eager_error:.4f}"
    if not served_error < 2 * eager_error + 2**-8:
        raise AssertionError(report)
    return report


def server_arguments(scale: Scale, folder: Path, row_bytes: int) -> list[object]:
    return [
        *("serve", "--port", 0, "--state-dir", folder, "--data", folder / "tokens.npy", "--epochs", "forever"),
        *("--models", folder / "model-0", folder / "model-1", "--hook-point", f"blocks.{scale.block}.hook_resid_pre"),
        *("--device", scale.device, "--seq-len", scale.seq_len, "--batch-size", scale.batch_size),
        *("--window-bytes", _WINDOW_BATCHES * scale.batch_size * row_bytes),
    ]


@torch.no_grad()
def benchmark(scale: Scale, folder: Path, server_flags: list[str]) -> list[str]:
    device, models = torch.device(scale.device), build_models(scale, folder)
    architecture = models[0].config
    tokens = np.random.default_rng(0).integers(3, architecture.vocab_size, (16 * scale.seq_len, scale.seq_len))
    tokens[:, 0] = architecture.bos_token_id
    np.save(folder / "tokens.npy", tokens)
    ids = torch.from_numpy(tokens[:_SEQUENCES_AT_ONCE]).to(device)
    row_flops = 2 * flops_per_row(architecture, scale.block, scale.seq_len)

    def in_process(method: Callable[[list[Any], torch.Tensor, int], object]) -> float:
        return ids[:, 1:].numel() * calls_per_second(lambda: method(models, ids, scale.block), device, scale.seconds)

    def ceiling() -> float:
        return matmul_flops_per_second(scale.matmul_size, device, torch.bfloat16, scale.seconds) / row_flops

    began = time.perf_counter()
    arguments = server_arguments(scale, folder, row_bytes=4 * architecture.hidden_size)
    with running("activation_server", *arguments, *server_flags) as server:
        with BufferClient(server.address, device=device, normalize=False) as client:
            client.next()
            notes = [
                f"first batch after {time.perf_counter() - began:.0f} s",
                check_values(client, models, scale.block),
            ]
        turns = Turns(server, client.state_dict(), settle=_WINDOW_BATCHES * 3 // 4, timed=scale.batches)
        contestants = {
            "activation-server, one trainer": lambda: turns.rows_per_second(1),
            "activation-server, one trainer on the same device": lambda: turns.rows_per_second(1, device=device),
            "activation-server, one trainer over gRPC": lambda: turns.rows_per_second(1, shared_memory=False),
            "activation-server, eight trainers in all": lambda: turns.rows_per_second(8),
            "whole models, eager": lambda: in_process(whole_models),
            "cut models, eager": lambda: in_process(cut_eager_models),
            "the matmul rate over a row's arithmetic": ceiling,
        }
        rates = take_turns(contestants, scale.rounds)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    return [
        f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}",
        *report(rates, row_flops),
        *notes,
    ]


def report(rates: dict[str, Samples], row_flops: float) -> list[str]:
    ours, _, _, eight, whole, cut, ceiling = rates.values()
    return [
        *(line(name, rate, ",.0f", "rows/s") for name, rate in rates.items()),
        line(f"matmul rate (a row needs {row_flops / 1e9:.2f} GFLOP)", ceiling / (1e12 / row_flops), ".0f", "TFLOP/s"),
        verdict("against the whole models", ours / whole, at_least=4),
        line("against the cut eager models", ours / cut, ".2f"),
        verdict("share of the matmul rate", ours / ceiling, at_least=0.6),
        verdict("eight trainers against one", eight / ours, at_least=6.5),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--tiny", action="store_true", help="small models on the CPU")
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    arguments, server_flags = parser.parse_known_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU; --tiny runs on the CPU")
    if not arguments.tiny and not arguments.no_tests:
        tests = Path(__file__).parents[1] / "tests" / "test_cuda.py"
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "8", str(tests)], check=True)
    with tempfile.TemporaryDirectory() as folder:
        print(*benchmark(TINY if arguments.tiny else FULL, Path(folder), server_flags), sep="\n")


if __name__ == "__main__":
    main()
