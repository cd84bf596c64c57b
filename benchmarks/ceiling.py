"""The host's work beside a GPU, at real sizes: from token rows in a file to a trainer on shared memory.

The GPU's own work takes no time here, so the rates are the most that the host could take from one. Today's code and the
release's each run in a process of their own, `ceiling_side.py`, and take turns.
"""

import collections
import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.measure import Samples, line, take_turns, verdict

RELEASE = "f55faf5"
TODAY = Path(__file__).parents[1]
SEQ_LEN, SEQUENCES = 1024, 1 << 16  # Enough for all the rounds, in one epoch.
VOCAB_SIZE, PAD, BOS = 256, 0, 1

_GEMMA = {"models": ["2304", "2304"], "hook_point": "blocks.0.hook_resid_pre", "model_batch_size": 4}
_GPT2 = {"models": ["768"], "hook_point": "blocks.0.hook_resid_pre", "model_batch_size": 32}
CASES: dict[str, dict[str, Any]] = {
    "the Gemma pair": _GEMMA,
    "the Gemma pair, packed": _GEMMA | {"packing": True},
    "the Gemma pair, outlier_ratio": _GEMMA | {"outlier_ratio": 10},
    "GPT-2, one site": _GPT2,
    "GPT-2, twelve sites": _GPT2 | {"hook_point": "blocks.*.hook_resid_pre", "model_batch_size": 8},
}
"""A model is named by its width. Each `model_batch_size` is what "auto" gives on a GPU."""


def released_tree(folder: Path) -> Path | None:
    if not shutil.which("git"):
        return None
    archive = subprocess.run(["git", "archive", RELEASE, "client", "server"], cwd=TODAY, capture_output=True)
    if archive.returncode:
        return None
    (root := folder / "released").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=root, check=True)
    return root


def write_inputs(folder: Path) -> None:
    """Models with real widths and next to nothing inside, full token rows, and rows of a quarter of that length."""
    inside = {"intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8, "num_hidden_layers": 12}
    for width in (2304, 768):
        ids = {"vocab_size": VOCAB_SIZE, "pad_token_id": PAD, "bos_token_id": BOS}
        architecture = transformers.LlamaConfig(hidden_size=width, **ids, **inside)
        transformers.LlamaForCausalLM(architecture).save_pretrained(folder / str(width))
    random = np.random.default_rng(0)
    tokens = random.integers(3, VOCAB_SIZE, (SEQUENCES, SEQ_LEN), np.uint8)
    tokens[:, 0] = BOS
    np.save(folder / "full.npy", tokens)
    tokens[np.arange(SEQ_LEN) >= random.integers(16, SEQ_LEN // 2, (SEQUENCES, 1))] = PAD
    np.save(folder / "short.npy", tokens)


def write_config(folder: Path, state_dir: Path, keys: dict[str, Any]) -> Path:
    keys = {"packing": False, "norm_batches": 1, "window_bytes": "512MiB", "max_passes": 1, "device": "cpu"} | keys
    keys |= {
        "models": [str(folder / name) for name in keys["models"]],
        "data": [str(folder / ("short.npy" if keys["packing"] else "full.npy"))],
        "epochs": "forever",
        "state_dir": str(state_dir),
    }
    with tempfile.NamedTemporaryFile("w", suffix=".toml", dir=folder, delete=False) as file:
        file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    return Path(file.name)


@contextlib.contextmanager
def side(root: Path) -> Iterator[Callable[[Path], list[float]]]:
    """Gives a function from a config to one more turn's rows a second, and its launching thread's ms for a step."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "client"), str(root / "server")])}
    command = [sys.executable, "-m", "benchmarks.ceiling_side", str(root)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=TODAY, env=environment, stderr=log, **pipes) as process,
    ):

        def turn(config: Path) -> list[float]:
            assert process.stdin and process.stdout
            print(config, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"The harvest of {root} has failed:\n{log.read()[-4000:]}")
            return json.loads(answer)

        yield turn


def compare(case: str, turns: dict[str, Callable[[], list[float]]], rounds: int) -> Iterator[str]:
    times: dict[str, list[float]] = collections.defaultdict(list)

    def rate(name: str) -> float:
        rows_per_second, milliseconds = turns[name]()
        times[name].append(milliseconds)
        return rows_per_second

    rates = take_turns({name: functools.partial(rate, name) for name in turns}, rounds)
    costs = {name: Samples(values[1:]) for name, values in times.items()}
    yield case
    for name in turns:
        yield line(f"  {name}: the launching thread's CPU time for a step", costs[name], ".2f", "ms")
        yield line(f"  {name}: to a trainer on shared memory", rates[name], ",.0f", "rows/s")
    if RELEASE in turns:
        yield verdict(f"  that thread's time against {RELEASE}", costs["today"] / costs[RELEASE], at_most=1 / 3)
        yield verdict(f"  the rate against {RELEASE}", rates["today"] / rates[RELEASE], at_least=1)


def run(rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        roots = {"today": TODAY} | ({RELEASE: root} if (root := released_tree(folder)) else {})
        sides = {name: stack.enter_context(side(root)) for name, root in roots.items()}
        write_inputs(folder)
        lines = [] if root else [f"Release {RELEASE} is not in this checkout's git history, so it is left out."]
        for case, keys in CASES.items():
            configs = {name: write_config(folder, folder / name, keys) for name in sides}
            lines += compare(case, {name: functools.partial(sides[name], configs[name]) for name in sides}, rounds)
    return lines
