"""`activation-server tokens`: what the data gives, without loading any weights."""

import argparse
import json
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

from activation_server.commands.settings import config_from
from activation_server.config import Config
from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import resolve_checkpoints
from activation_server.tokens.corpus import open_corpus
from activation_server.tokens.mixing import shares
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.vocabulary import Vocabulary, load_vocabulary

_SAMPLE_TOKENS = 64


def run(arguments: argparse.Namespace) -> None:
    report_tokens(config_from(arguments), arguments.out, arguments.min_count, arguments.max_sequences)


def report_tokens(config: Config, out: Path, min_count: int, max_sequences: int | None) -> None:
    """Reads one epoch, or each shard's first `max_sequences`, and saves how often each id is served."""
    if out.is_dir() or not out.parent.is_dir():  # Found now, and not after hours of reading.
        raise InputError(f"the counts cannot be saved as {str(out)!r}. Name a file in a folder that exists.")
    vocabulary = load_vocabulary(config, resolve_checkpoints(config))
    frequencies = np.zeros(vocabulary.size, dtype=np.int64)
    kept: Counter[str] = Counter()
    samples: dict[str, TokenSequence] = {}
    counts: Counter[str] = Counter()
    lengths = []
    for shard in range(config.shards):
        read = 0
        with (
            closing(open_corpus(config, vocabulary, shard)) as corpus,
            tqdm(total=max_sequences, desc="Reading", unit=" sequences", disable=None) as progress,
        ):
            while read != max_sequences and corpus.train.count(read + 1) > read:
                sequence = corpus.train.get(read)
                served = sequence.ids[sequence.keep]
                np.add.at(frequencies, served, 1)
                if len(served):
                    kept[sequence.source] += len(served)
                    samples.setdefault(sequence.source, sequence)
                read += 1
                progress.update()
            counts.update(corpus.counts())
        lengths.append(read)

    print(f"{sum(lengths):,} sequences, {kept.total():,} tokens served")
    _print_mix(config, kept)
    print("\nSamples")
    for path, sequence in samples.items():
        _show(f"  {path!r}: {vocabulary.decode(sequence.ids[:_SAMPLE_TOKENS])!r}")
    print("\nLeft out" + (" (in all the data read so far, which may be more)" if max_sequences in lengths else ""))
    for cause, count in sorted(counts.items()):
        print(f"  {cause}: {count:,}")
    saved = _save(out, vocabulary, frequencies, min_count)
    _show(f"\nSaved the counts of {saved:,} ids, each served at least {min_count:,} times, to {str(out)!r}")


def _show(line: str) -> None:
    """Prints the user's text, even where standard output cannot encode it."""
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def _print_mix(config: Config, kept: Counter[str]) -> None:
    asked: dict[str, float] = {}  # Tables that share a path are one line, as a sequence names only the path.
    for source, share in zip(config.data, shares([source.weight for source in config.data]), strict=True):
        asked[source.path] = asked.get(source.path, 0) + share
    print("\nMix")
    for path, share in asked.items():
        _show(f"  {path!r}: {kept[path] / max(1, kept.total()):.1%} (asked {share:.1%}), {kept[path]:,} tokens")


def _save(out: Path, vocabulary: Vocabulary, frequencies: np.ndarray, min_count: int) -> int:
    ids = np.argsort(-frequencies, kind="stable")
    ids = ids[frequencies[ids] >= min_count]
    entries = [
        json.dumps({"id": int(token), "count": int(frequencies[token]), "text": text})
        for token, text in zip(ids, vocabulary.pieces(ids), strict=True)
    ]
    try:
        out.write_text("[\n" + ",\n".join(entries) + "\n]\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"the counts cannot be saved: {one_line(error)}") from error
    return len(ids)
