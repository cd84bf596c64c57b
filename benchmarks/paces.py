"""Two trainers beside one that is five times slower, on a real server whose tiny model leaves the harvester idle."""

import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from activation_client import BufferClient
from benchmarks.measure import line, take_turns, verdict
from benchmarks.processes import running

FAST, SLOW = 0.04, 0.2
"""Seconds for a training step."""
STEPS = 200
BATCH_ROWS = 64
TARGET = 0.85


def write_inputs(folder: Path) -> list[object]:
    """Returns the server's flags. The window is a twelfth of the rows that are timed."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("llama", vocab_size=100, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id:02}": id for id in range(100)}, "w00"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()  # Or the ids could not be its own.
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w01").save_pretrained(folder / "model")
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(2, 100, (1000, 32)))
    return [
        *("--models", folder / "model", "--hook-point", "blocks.1.hook_resid_pre", "--data", folder / "tokens.npy"),
        *("--seq-len", 33, "--batch-size", BATCH_ROWS, "--buffer-mult", 16, "--norm-batches", 2, "--dtype", "float32"),
        *("--device", "cpu", "--state-dir", folder / "state"),
    ]


def steps_per_second(address: str, paces: list[float]) -> float:
    """Of the slowest of the fast trainers, from the sweep's start."""
    together, is_over = threading.Barrier(len(paces)), threading.Event()

    def train(pace: float) -> float:
        with BufferClient(address, device="cpu") as client:
            client.next()
            together.wait()
            began = time.perf_counter()
            for _ in range(STEPS):
                if pace == SLOW and is_over.is_set():
                    break
                client.next()
                time.sleep(pace)
            return STEPS / (time.perf_counter() - began)

    with ThreadPoolExecutor(len(paces)) as pool:
        training = [pool.submit(train, pace) for pace in paces]
        rate = min(each.result() for each, pace in zip(training, paces, strict=True) if pace == FAST)
        is_over.set()
    return rate


def run(rounds: int) -> list[str]:
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags, small = write_inputs(folder), ["--max-file-bytes", "64KiB"]
        record = [sys.executable, "-m", "activation_server", "record", *flags, *small, "--out", folder / "done"]
        subprocess.run(list(map(str, record)), check=True, capture_output=True)
        modes = {
            "live": flags,
            "--record": [*flags, *small, "--record", folder / "growing", "--window-bytes", "64KiB"],
            "--replay": ["--replay", folder / "done", "--window-bytes", "64KiB"],
        }
        for mode, arguments in modes.items():
            with running("activation_server", "serve", "--port", 0, *arguments) as server:
                sweeps = {"alone": [FAST], "beside": [FAST, FAST, SLOW]}
                turns = {name: partial(steps_per_second, server.address, paces) for name, paces in sweeps.items()}
                rates = take_turns(turns, min(rounds, 3))
            lines.append(line(f"{mode}: beside the slow trainer", rates["beside"], ".1f", "steps/s"))
            lines.append(verdict(f"{mode}: against a trainer alone", rates["beside"] / rates["alone"], TARGET))
    return lines
