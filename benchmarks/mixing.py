"""What mixing a whole local source costs, at two sizes, against reading it from front to back."""

import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil

from activation_server.config import Config
from activation_server.models.checkpoints import resolve_checkpoints
from activation_server.sources.find import open_source
from activation_server.tokens.corpus import open_corpus
from activation_server.tokens.vocabulary import load_vocabulary
from benchmarks.measure import Samples, line, verdict
from benchmarks.tokenizing import MODEL, peak_bytes, write_corpus

SIZES_MB = (400, 4000)
TIMED_SEQUENCES = 1024
"""A quarter of a fill of the document buffer. The whole fill is read in that time, so its cost counts four times."""


class Start(NamedTuple):
    """What one process measured."""

    pass_seconds: float
    peak_bytes: int
    restart_bytes: int
    mixed_rate: Samples
    streamed_rate: Samples


def run(rounds: int) -> list[str]:
    """The pass is timed once for each size, from the page cache, and tokenizing in every round."""
    lines, peaks = [], []
    for megabytes in SIZES_MB:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder, "corpus.jsonl"), megabytes)
            # A new process for each, or the first one's peak would hide the second's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                start = pool.submit(_measure, path, rounds).result()
        peaks.append(start.peak_bytes)
        lines += [
            verdict(
                f"{megabytes:,} MB of JSON Lines: first pass, MB/s",
                Samples([megabytes / start.pass_seconds]),
                150,
                spec=",.0f",
            ),
            verdict("  MiB that a restart reads to open it", Samples([start.restart_bytes / 2**20]), at_most=2),
            line("  tokens/s", start.mixed_rate, ",.0f"),
            verdict("  tokens/s, against streaming = true", start.mixed_rate / start.streamed_rate, at_least=0.9),
            line("  peak memory", Samples([start.peak_bytes / 2**20]), ",.0f", "MiB"),
        ]
    return [*lines, verdict("peak memory, at ten times the size", Samples([peaks[1] / peaks[0]]), at_most=1.1)]


def _measure(path: Path, rounds: int) -> Start:
    state_dir, process = path.with_suffix(".state"), psutil.Process()
    mixed, streamed = (
        Config(models=[MODEL], hook_point="unused", data=[{"path": str(path), "streaming": each}], state_dir=state_dir)
        for each in (None, True)
    )
    vocabulary = load_vocabulary(mixed, resolve_checkpoints(mixed))
    began = time.perf_counter()
    open_source(mixed.data[0], state_dir)
    pass_seconds, before = time.perf_counter() - began, process.io_counters().read_chars
    open_source(mixed.data[0], state_dir)
    restart_bytes = process.io_counters().read_chars - before

    def rate(config: Config) -> float:
        began = time.perf_counter()
        with closing(open_corpus(config, vocabulary)) as corpus:
            tokens = sum(len(corpus.train.get(index).ids) for index in range(TIMED_SEQUENCES))
            seconds = time.perf_counter() - began
        shutil.rmtree(state_dir / "tokens")
        return tokens / seconds

    rate(streamed)  # It warms the tokenizer's cache of words.
    rates = [(rate(mixed), rate(streamed)) for _ in range(rounds)]
    mixed_rate, streamed_rate = (Samples(list(each)) for each in zip(*rates, strict=True))
    return Start(pass_seconds, peak_bytes(), restart_bytes, mixed_rate, streamed_rate)
