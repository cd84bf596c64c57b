"""Rows a second from the demo pair on the CPU, against the ways that trainers feed themselves."""

import contextlib
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

from activation_client import BufferClient
from activation_server.models.cpu_matmul import has_fast_products
from benchmarks.arithmetic import flops_per_row, matmul_flops_per_second
from benchmarks.measure import Samples, line, take_turns, verdict
from benchmarks.processes import Server, Turns, running

MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
BLOCK = 15
HOOK = f"blocks.{BLOCK}.hook_resid_pre"
SEQ_LEN = 1024
ROWS = SEQ_LEN - 1
TIMED_SEQUENCES = 3
OURS = "activation-server, one trainer"
CPU = torch.device("cpu")
# Without the instructions for it, bfloat16 would slow the peers several times over, and the server hardly at all.
DTYPE_NAME = "bfloat16" if has_fast_products(CPU, torch.bfloat16) else "float32"
DTYPE = getattr(torch, DTYPE_NAME)


def random_tokens() -> np.ndarray:
    """Whole words, because the server refuses ids that its tokenizer could not have made."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[0])
    words = [id for word, id in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]+", word)]
    tokens = np.random.default_rng(0).choice(sorted(words), (1024, SEQ_LEN))
    tokens[:, 0] = tokenizer.bos_token_id
    return tokens


def server_arguments(folder: str, dtype: str = DTYPE_NAME) -> list[object]:
    """A batch is one sequence's worth of rows, so that a turn is timed between like moments of the harvest."""
    return [
        *("serve", "--port", 0, "--state-dir", folder, "--data", Path(folder, "tokens.npy")),
        *("--models", *MODELS, "--hook-point", HOOK, "--device", "cpu", "--seq-len", SEQ_LEN),
        *("--batch-size", ROWS, "--buffer-mult", 2, "--norm-batches", 1, "--model-batch-size", 1),
        *("--window-bytes", "64MiB", "--epochs", "forever", "--dtype", dtype),
    ]


@contextlib.contextmanager
def serving(tokens: np.ndarray, dtype: str, sequences: int) -> Iterator[tuple[Server, Turns]]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "tokens.npy"), tokens)
        with running("activation_server", *server_arguments(folder, dtype)) as server:
            with BufferClient(server.address, device="cpu") as client:
                client.next()
            yield server, Turns(server, client.state_dict(), settle=2, timed=sequences)


def run(rounds: int) -> list[str]:
    tokens = random_tokens()
    row_flops = len(MODELS) * flops_per_row(transformers.AutoConfig.from_pretrained(MODELS[0]), BLOCK, SEQ_LEN)
    with serving(tokens, DTYPE_NAME, TIMED_SEQUENCES) as (server, turns):
        contestants = {
            OURS: lambda: turns.rows_per_second(1),
            "activation-server, sequences() in order": lambda: in_order(server),
            **sae_lens_both_ways(tokens, DTYPE_NAME, TIMED_SEQUENCES),
            "whole models": whole_models(tokens),
            "activation-server, eight trainers in all": lambda: turns.rows_per_second(8),
            "the matmul rate over a row's arithmetic": lambda: matmul_flops_per_second(2048, CPU, DTYPE, 1) / row_flops,
        }
        rates = take_turns(contestants, rounds)
    ours, sequences, *_, eight, ceiling = rates.values()
    return [
        f"Every forward pass is in {DTYPE_NAME}.",
        *(line(name, rate, ",.0f", "rows/s") for name, rate in rates.items()),
        against_sae_lens(rates, DTYPE_NAME),
        verdict("against the whole models", ours / rates["whole models"], at_least=3),
        line("share of the matmul rate", ours / ceiling, ".2f"),
        verdict("sequences() against the shuffled stream", sequences / ours, at_least=0.9),
        verdict("eight trainers against one", eight / ours, at_least=6.5),
    ]


def against_sae_lens(rates: dict[str, Samples], dtype: str) -> str:
    """SAELens runs with one sequence at a time and with several, and its faster way counts."""
    theirs = max((rate for name, rate in rates.items() if name.startswith("SAELens")), key=lambda rate: rate.median)
    return verdict(f"against SAELens, in {dtype}", rates[OURS] / theirs, at_least=1)


def sae_lens_both_ways(tokens: np.ndarray, dtype: str, sequences: int) -> dict[str, Callable[[], float]]:
    return {f"SAELens, {n} at a time": sae_lens(tokens, n, dtype, sequences) for n in (1, sequences)}


def timed(work: Callable[[], int]) -> Callable[[], float]:
    """`work` returns how many rows it made."""

    def rows_per_second() -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    return rows_per_second


def in_order(server: Server) -> float:
    with server.turn(), BufferClient(server.address, device="cpu") as client:
        blocks = client.sequences(2 + TIMED_SEQUENCES)
        next(blocks), next(blocks)  # As for the stream, which may meanwhile fill its window.
        return timed(lambda: sum(int(block.served.sum()) for block in blocks))()


def sae_lens(tokens: np.ndarray, at_once: int, dtype: str, sequences: int) -> Callable[[], float]:
    """An `ActivationsStore` for each Hugging Face model, which stops at the hook and uses SDPA."""
    import datasets
    from sae_lens import ActivationsStore
    from sae_lens.load_model import load_model

    hook, stores = f"model.layers.{BLOCK - 1}", []
    for name in MODELS:
        model = load_model(
            "AutoModelForCausalLM", name, "cpu", {"dtype": getattr(torch, dtype), "use_cache": False}, [hook]
        )
        with warnings.catch_warnings(action="ignore"):
            store = ActivationsStore(
                model,
                datasets.Dataset.from_dict({"tokens": tokens}),
                streaming=False,
                hook_name=hook,
                hook_head_index=None,
                context_size=SEQ_LEN,
                d_in=model.model.config.hidden_size,
                n_sequences_in_buffer=sequences,
                total_training_tokens=1,
                store_batch_size_prompts=at_once,
                train_batch_size_tokens=SEQ_LEN,
                prepend_bos=False,
                normalize_activations="none",
                device=CPU,
                dtype=dtype,
                activations_mixing_fraction=0,  # So that a turn harvests exactly the rows that it returns.
            )
        stores.append(store)
    return timed(lambda: sum(len(torch.stack([next(store) for store in stores], 1)) for _ in range(sequences)))


def whole_models(tokens: np.ndarray) -> Callable[[], float]:
    """`run_with_cache` as an in-process buffer calls it: only the hook is kept, and no logits are asked for."""
    from transformer_lens.model_bridge import TransformerBridge

    bridges = [TransformerBridge.boot_transformers(name, device="cpu", dtype=DTYPE) for name in MODELS]

    @torch.no_grad()
    def harvest() -> int:
        ids = torch.from_numpy(tokens[:1])  # Several at a time are slower on a CPU.
        caches = [bridge.run_with_cache(ids, names_filter=HOOK, return_type=None)[1] for bridge in bridges]
        return len(torch.stack([cache[HOOK][:, 1:] for cache in caches], 2).flatten(0, 1))

    return timed(harvest)
