"""Packed short sequences against full ones: rows a second, padding, and how many sequences a batch draws on."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from activation_server.buffer.deal import Dealer, Geometry
from activation_server.config.loading import validate
from activation_server.stream.live_setup import set_up_live
from activation_server.stream.rows import BEGINNING
from activation_server.tokens.packing import PACKED_TOGETHER, Group, pack
from activation_server.tokens.sequences import TokenSequence
from benchmarks.harvest import DTYPE_NAME, HOOK, MODELS, SEQ_LEN
from benchmarks.measure import Samples, line, take_turns, verdict

BATCH_ROWS, BUFFER_ROWS = 4096, 4096 * 128
SIGMA = 0.8


def short_lengths(count: int, seed: int = 0) -> np.ndarray:
    """Log-normal, with a mean of a quarter of `SEQ_LEN`."""
    lengths = np.random.default_rng(seed).lognormal(np.log(SEQ_LEN / 4) - SIGMA**2 / 2, SIGMA, count)
    return np.clip(lengths, 2, SEQ_LEN).astype(np.int32)


def harvest_rate(folder: Path, name: str, lengths: np.ndarray, packing: bool) -> Callable[[], float]:
    """The live stream of one model of the demo pair, with nobody to send it to."""
    rng = np.random.default_rng(0)
    rows = ({"input_ids": [0, *rng.integers(100, 40_000, length - 1).tolist()]} for length in lengths)
    (path := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = {"seq_len": SEQ_LEN, "batch_size": 1024, "buffer_mult": 2, "norm_batches": 1, "epochs": "forever"}
    place = {"device": "cpu", "dtype": DTYPE_NAME, "state_dir": folder, "packing": packing}
    data = [{"path": str(path), "tokenizer": MODELS[0]}]  # Random ids would be taken for another tokenizer's.
    config = validate({"models": MODELS[:1], "hook_point": HOOK, "data": data} | sizes | place)
    steps = set_up_live(config).read(BEGINNING)

    def rows_per_second() -> float:
        began, harvested = time.perf_counter(), 0
        while harvested < 4 * (SEQ_LEN - 1):
            harvested += next(steps).harvested_rows
        return harvested / (time.perf_counter() - began)

    return rows_per_second


def padding_and_mixing(seed: int) -> tuple[float, float]:
    """At the default buffer's size. Mixing is a batch's sequences, over those of a random draw from a full buffer."""
    lengths = short_lengths(64 * PACKED_TOGETHER, seed)
    sequences = [TokenSequence(np.zeros(length, np.int32), np.arange(length) > 0, "") for length in lengths]
    groups = []
    for stretch, places in enumerate(pack(lengths.reshape(-1, PACKED_TOGETHER), SEQ_LEN)):
        members = [stretch * PACKED_TOGETHER + np.flatnonzero(places == place) for place in range(places.max() + 1)]
        groups += [Group(ids.tolist(), [sequences[id] for id in ids]) for ids in members]
    dealer = Dealer(Geometry(BUFFER_ROWS, SEQ_LEN - 1), seed, 0, 0)
    moves = dealer.deal(0, groups, SEQ_LEN, 16)
    served = np.concatenate([move.labels["sequence"] for move in moves])
    ours = [len(set(served[first : first + BATCH_ROWS])) for first in range(0, len(served) - BATCH_ROWS, BATCH_ROWS)]
    full_buffer = np.repeat(np.arange(len(lengths)), lengths - 1)[:BUFFER_ROWS]
    drawn = [len(set(np.random.default_rng(n).choice(full_buffer, BATCH_ROWS, replace=False))) for n in range(20)]
    return 1 - lengths.sum() / (len(groups) * SEQ_LEN), float(np.mean(ours) / np.mean(drawn))


def run(rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        full = harvest_rate(Path(name), "full", np.full(64, SEQ_LEN), packing=False)
        packed = harvest_rate(Path(name), "short", short_lengths(2 * PACKED_TOGETHER), packing=True)
        rates = take_turns({"full sequences": full, "short sequences, packed": packed}, rounds)
    padding, mixing = (Samples(list(each)) for each in zip(*map(padding_and_mixing, range(rounds)), strict=True))
    return [
        *(line(f"{name}, in {DTYPE_NAME}", rate, ",.0f", "rows/s") for name, rate in rates.items()),
        verdict("packed against full", rates["short sequences, packed"] / rates["full sequences"], at_least=0.85),
        verdict("padding's share of the forward batch", padding, at_most=0.1, spec=".3f"),
        verdict("sequences in a batch, against a full buffer", mixing, at_least=0.9),
    ]
