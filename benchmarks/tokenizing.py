"""How fast text becomes sequences, and whether the start grows with a streamed corpus."""

import itertools
import json
import multiprocessing
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from activation_server.config import Config
from activation_server.models.checkpoints import resolve_checkpoints
from activation_server.sources.demo import PythonTexts, demo_sources
from activation_server.tokens.corpus import open_corpus
from activation_server.tokens.vocabulary import load_vocabulary
from benchmarks.measure import Samples, line, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHAT_MODEL = MODEL + "-Instruct"
SIZES_MB = (40, 400)  # Both are past the shuffle buffer's 16 MiB, below which a corpus is simply read whole.
TIMED_SEQUENCES = 8192  # Far enough to refill the shuffle buffer.
TARGET_TOKENS_PER_SECOND = 300_000


def run(rounds: int) -> list[str]:
    lines, results = [], {}
    with tempfile.TemporaryDirectory() as folder:
        paths = {megabytes: Path(folder, f"{megabytes}.jsonl") for megabytes in SIZES_MB}
        for megabytes, path in paths.items():
            write_corpus(path, megabytes)
        for _, megabytes in itertools.product(range(rounds), SIZES_MB):
            # A new process for each, or the first one's peak would hide the second's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.setdefault(megabytes, []).append(pool.submit(_measure, paths[megabytes]).result())
            shutil.rmtree(paths[megabytes].with_suffix(".state"))
    for megabytes, measured in results.items():
        first, rate, peak = (Samples(list(values)) for values in zip(*measured, strict=True))
        lines += [
            verdict(
                f"tokens/s from {megabytes} MB of JSON Lines", rate, at_least=TARGET_TOKENS_PER_SECOND, spec=",.0f"
            ),
            line("  first sequence after", first, ".2f", "s"),
            line("  peak memory", peak / 2**20, ",.0f", "MiB"),
        ]
    (small_first, _, small_peak), (first, _, peak) = (
        map(Samples, map(list, zip(*r, strict=True))) for r in results.values()
    )
    return [
        *lines,
        verdict("time to the first sequence, at ten times the size", first / small_first, at_most=1.5),
        verdict("peak memory, at ten times the size", peak / small_peak, at_most=1.1),
        measure_conversations(rounds),
    ]


def measure_conversations(rounds: int, sequences: int = TIMED_SEQUENCES) -> str:
    """Four turns of 250 characters each, with their roles found."""
    table = PythonTexts("python:stdlib")
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "conversations.jsonl")
        with path.open("w") as file:
            for index in range(sequences):
                text = str(table.row(index % table.size).value)
                turns = [
                    {"role": role, "content": text[250 * turn : 250 * (turn + 1)]}
                    for turn, role in enumerate(["user", "assistant"] * 2)
                ]
                file.write(json.dumps({"messages": turns}) + "\n")
        for _ in range(rounds):
            rates.append(_measure(path, sequences)[1])
            shutil.rmtree(path.with_suffix(".state"))
    return verdict("tokens/s from conversations", Samples(rates), at_least=TARGET_TOKENS_PER_SECOND, spec=",.0f")


def write_corpus(path: Path, megabytes: int) -> None:
    """The demo's prose and code, over and over."""
    tables = [PythonTexts(source["path"]) for source in demo_sources()]
    records = (json.dumps({"text": table.row(index).value}) + "\n" for table in tables for index in range(table.size))
    once = "".join(records).encode()
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(once)


def _measure(path: Path, sequences: int = TIMED_SEQUENCES) -> tuple[float, float, int]:
    """Seconds to the first sequence, tokens a second from a cold start, and the process's peak bytes."""
    models = [MODEL, CHAT_MODEL] if path.stem == "conversations" else [MODEL]
    config = Config(
        models=models,
        hook_point="unused",
        data=[{"path": str(path), "streaming": True}],
        state_dir=path.with_suffix(".state"),
    )
    vocabulary = load_vocabulary(config, resolve_checkpoints(config))
    start = time.perf_counter()
    with closing(open_corpus(config, vocabulary)) as corpus:
        tokens = len(corpus.train.get(0).ids)
        first = time.perf_counter() - start
        tokens += sum(len(corpus.train.get(index).ids) for index in range(1, sequences))
        return first, tokens / (time.perf_counter() - start), peak_bytes()


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
