"""The most rows a second that the host can take from a GPU: the whole harvest, with models that cost nothing.

Token rows come from a file, narrow rows go through the buffer into a window, and a cursor takes them. Today's code and
the release's each run in a process of their own, `ceiling_server.py`, and take turns.
"""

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

from benchmarks.measure import line, take_turns, verdict

RELEASE = "92aa616"
TODAY = Path(__file__).parents[1]
SEQ_LENS = (1024, 128)
BUFFER_MULT = 128
TOKENS = 1 << 25  # Enough for two of the larger buffers and several rounds, in one epoch.
D_MODEL, VOCAB_SIZE, BOS = 8, 256, 1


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
    sizes = {"hidden_size": D_MODEL, "intermediate_size": D_MODEL, "num_attention_heads": 1, "num_hidden_layers": 1}
    architecture = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, bos_token_id=BOS, **sizes)
    transformers.LlamaForCausalLM(architecture).save_pretrained(folder / "model")
    for seq_len in SEQ_LENS:
        tokens = np.random.default_rng(0).integers(3, VOCAB_SIZE, (TOKENS // seq_len, seq_len), np.uint8)
        tokens[:, 0] = BOS
        np.save(folder / f"{seq_len}.npy", tokens)


def settings(folder: Path, seq_len: int, buffer_mult: int) -> dict[str, Any]:
    return {
        "models": [str(folder / "model")],
        "hook_point": ["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"],
        "data": [str(folder / f"{seq_len}.npy")],
        "seq_len": seq_len,
        "buffer_mult": buffer_mult,
        "model_batch_size": 4,
        "norm_batches": 1,
        "epochs": "forever",
        "device": "cpu",
        "max_passes": 1,
    }


@contextlib.contextmanager
def serving(root: Path, state_dir: Path) -> Iterator[Callable[[dict[str, Any]], float]]:
    """Gives a function from a config's keys to the rows a second of one more turn."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "client"), str(root / "server")])}
    command = [sys.executable, "-m", "benchmarks.ceiling_server", str(root)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=TODAY, env=environment, **pipes) as process:

        def turn(keys: dict[str, Any]) -> float:
            assert process.stdin and process.stdout
            print(json.dumps(keys | {"state_dir": str(state_dir)}), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"The harvest of {root} has failed.")
            return float(answer)

        try:
            yield turn
        finally:
            process.kill()


def run(rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        today = stack.enter_context(serving(TODAY, folder / "state"))
        entrants = {"today": (today, BUFFER_MULT), "today, ten times the buffer": (today, 10 * BUFFER_MULT)}
        if root := released_tree(folder):
            entrants[RELEASE] = stack.enter_context(serving(root, root / "state")), BUFFER_MULT
        write_inputs(folder)
        lines = [] if root else [f"Release {RELEASE} is not in this checkout's git history, so it is left out."]
        for seq_len in SEQ_LENS:
            contestants = {
                name: functools.partial(turn, settings(folder, seq_len, buffer_mult))
                for name, (turn, buffer_mult) in entrants.items()
            }
            rates, at = take_turns(contestants, rounds), f"seq_len {seq_len}"
            lines += [line(f"{at}, {name}", rate, ",.0f", "rows/s") for name, rate in rates.items()]
            if root:
                lines.append(verdict(f"{at}, against {RELEASE}", rates["today"] / rates[RELEASE], at_least=3))
            growth = rates["today"] / rates["today, ten times the buffer"]
            lines.append(verdict(f"{at}, a row's cost at ten times the buffer", growth, at_most=1.3))
    return lines
