"""`activation-server tokens`: what the data gives, without loading any weights."""

import argparse
import functools
import itertools
import json
import math
import operator
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

from activation_client.core.layout import ROLES
from activation_server.commands.settings import config_from
from activation_server.config import Config, Source
from activation_server.errors import InputError, one_line, printable
from activation_server.harvest.plan import plan_harvest
from activation_server.models.checkpoints import Checkpoint, resolve_checkpoints
from activation_server.tokens.corpus import open_corpus
from activation_server.tokens.mixing import shares
from activation_server.tokens.packing import count_groups, sparse_buffer_remedy
from activation_server.tokens.roles import TEMPLATE_ROLE
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.tally import LARGE_SHARE, REMEDIES, Tally, unread_shares
from activation_server.tokens.vocabulary import Vocabulary, load_vocabulary

_SAMPLE_TOKENS = 64
_SAMPLE_ROWS = 24
_ROW_MARK, _TOKEN_MARK = "\N{BOX DRAWINGS LIGHT VERTICAL}", "\N{MIDDLE DOT}"
_NEARLY_FULL = 0.9
_LARGE_BOILERPLATE = 0.2


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    # The data may well be checked on a machine without the config's GPUs.
    models = [model.model_copy(update={"device": None}) for model in config.models]
    on_cpu = config.model_copy(update={"models": models, "device": "cpu"})
    checkpoints = resolve_checkpoints(on_cpu)
    plan_harvest(on_cpu, checkpoints)
    report_tokens(config, arguments.out, arguments.min_count, arguments.max_sequences, checkpoints)


def report_tokens(
    config: Config, out: Path, min_count: int, max_sequences: int | None, checkpoints: list[Checkpoint] | None = None
) -> None:
    """Reads one epoch, or each shard's first `max_sequences`, and saves how often each id is served."""
    if out.is_dir() or not out.parent.is_dir():  # Found now, and not after hours of reading.
        raise InputError(f"the counts cannot be saved as {str(out)!r}. Name a file in a folder that exists.")
    vocabulary = load_vocabulary(config, checkpoints or resolve_checkpoints(config))
    frequencies = np.zeros(vocabulary.size, dtype=np.int64)
    kept = np.zeros((len(config.data), len(ROLES)), dtype=np.int64)
    samples: dict[int, TokenSequence] = {}
    tallies = []
    lengths, sizes = [], []
    read_by_model = np.zeros(len(vocabulary.by_model), np.int64)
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
                    source, roles = sequence.source_index, np.asarray(sequence.roles)
                    kept[source] += np.bincount(roles[sequence.keep], minlength=len(ROLES))
                    samples[source] = max(
                        samples.get(source, sequence), sequence, key=lambda each: _merit(config, each)
                    )
                sizes.append(sequence.length)
                read_by_model += [len(ids) for ids, _ in sequence.tokenizations]
                read += 1
                progress.update()
            tallies.append(corpus.train.tallies())
        lengths.append(read)

    print(f"{sum(lengths):,} sequences, {kept.sum():,} tokens served")
    totals = [functools.reduce(operator.add, parts) for parts in zip(*tallies, strict=True)]
    _print_mix(config, kept, corpus.shuffles, totals)
    if vocabulary.others:
        print("\nDifferent tokenizers: a row is a place where every model has just finished a token")
        for own, count in zip(vocabulary.by_model, read_by_model, strict=True):
            _show(f"  {own.model!r}: {kept.sum() / count:.1%} of its {count:,} tokens are served")
    _print_fill(config, corpus.packing, bool(vocabulary.others), int(kept.sum()), sizes)
    print("\nSamples")
    for _, sequence in sorted(samples.items()):
        _print_sample(vocabulary, sequence)
        if vocabulary.others:
            _print_shared_places(vocabulary, sequence)
    print("\nLeft out" + (" (in all the data read so far, which may be more)" if max_sequences in lengths else ""))
    for table, tally in zip(config.data, totals, strict=True):
        _print_tally(table.path, tally)
    saved = _save(out, vocabulary, frequencies, min_count)
    _show(f"\nSaved the counts of {saved:,} ids, each served at least {min_count:,} times, to {str(out)!r}")


def _show(line: str) -> None:
    """Prints the user's text, even where standard output cannot encode it."""
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def _print_mix(config: Config, kept: np.ndarray, shuffles: list[str], tallies: list[Tally]) -> None:
    """`kept` has the served tokens of each source and role."""
    print("\nMix")
    is_weighted = bool(config.weights and len(config.data) > 1)
    unread = unread_shares(config.data, tallies)
    for index, (source, roles, tally) in enumerate(zip(config.data, kept, tallies, strict=True)):
        asked = f" (asked {shares(config.weights or [])[index]:.1%})" if is_weighted else ""
        _show(f"  {source.path!r}: {roles.sum() / max(1, kept.sum()):.1%}{asked}, {roles.sum():,} tokens")
        print(f"    Shuffle: {shuffles[index]}")
        if size := tally.longest[0]:
            _show(f"    Longest document: about {size:,} bytes, in {printable(tally.longest[1].rstrip(','))}")
        print(f"    Roles: {_role_shares(roles)}")
        _print_boilerplate(source, roles)
        if is_weighted and (share := unread[index] or 0) >= 0.005:
            print(f"    About {share:.0%} of it will not be read. Raise its weight, or leave all weights out.")
    print(f"\nRoles\n  {_role_shares(kept.sum(axis=0))}")


def _print_boilerplate(source: Source, roles: np.ndarray) -> None:
    share = (roles[ROLES.index("system")] + roles[TEMPLATE_ROLE]) / max(1, roles.sum())
    if share >= _LARGE_BOILERPLATE and source.roles is None:
        print(
            f"    {share:.0%} of its rows are system prompts and markup, which may be alike in every conversation.\n"
            '    To leave them out, set roles = ["user", "assistant", "tool"].'
        )


def _role_shares(counts: np.ndarray) -> str:
    return ", ".join(f"{role} {count / counts.sum():.1%}" for role, count in zip(ROLES, counts, strict=True) if count)


def _print_fill(config: Config, is_packed: bool, is_aligned: bool, rows: int, sizes: list[int]) -> None:
    """`sizes` are the sequences' lengths."""
    groups = count_groups(sizes, config.seq_len) if is_packed else len(sizes)
    mean, unit = rows / max(1, groups), "a packed group" if is_packed else "a sequence"
    most = config.rows_per_sequence
    print(f"\nBuffer\n  {mean / most:.1%} full: {mean:,.1f} of {most:,} rows {unit}")
    if is_aligned and mean / most < _NEARLY_FULL:
        needed = math.ceil(config.buffer_mult * most / mean)
        print(f"  To mix {config.capacity:,} rows, as a full buffer of this size would, set buffer_mult = {needed}.")
    elif remedy := sparse_buffer_remedy(mean / most, is_packed):
        print(f"  So batches are less well mixed than buffer_mult says. {remedy}.")


def _merit(config: Config, sequence: TokenSequence) -> tuple[bool, bool]:
    """The best sample is a whole conversation: a user speaks in it, and it ends before `seq_len`."""
    roles = np.asarray(sequence.roles)
    has_user = ROLES.index("user") in roles
    opens = has_user and len(roles) > 1 and roles[1] == TEMPLATE_ROLE
    return has_user, bool(opens and len(roles) < config.seq_len)


def _print_sample(vocabulary: Vocabulary, sequence: TokenSequence) -> None:
    if not sequence.is_conversation:
        _show(f"  {sequence.source!r}: {vocabulary.decode(sequence.ids[:_SAMPLE_TOKENS])!r}")
        return
    _show(f"  {sequence.source!r}:")
    tokens = zip(np.asarray(sequence.roles).tolist(), sequence.ids.tolist(), strict=True)
    for role, run in itertools.groupby(tokens, operator.itemgetter(0)):
        _show(f"    {ROLES[role]:<9}  {vocabulary.decode([token for _, token in run], is_conversation=True)!r}")


def _print_shared_places(vocabulary: Vocabulary, sequence: TokenSequence) -> None:
    _show(f"    {_ROW_MARK} is a row, and {_TOKEN_MARK} is the end of a token that gives none:")
    width = max(len(repr(own.model)) for own in vocabulary.by_model)
    for own, (ids, keep) in zip(vocabulary.by_model, sequence.tokenizations, strict=True):
        stop = keep.nonzero()[0][:_SAMPLE_ROWS][-1] + 1
        pieces = zip(own.pieces(ids[:stop], sequence.is_conversation), keep[:stop], strict=True)
        marked = "".join(piece + (_ROW_MARK if is_row else _TOKEN_MARK) for piece, is_row in pieces)
        _show(f"    {own.model!r:<{width}}  {marked!r}")


def _print_tally(path: str, tally: Tally) -> None:
    _show(f"  {path!r}" + ("" if tally.counts else ": nothing"))
    for cause, count in sorted(tally.counts.items()):
        share = tally.share(cause)
        print(f"    {cause}: {count:,}" + ("" if share is None else f" ({share:.1%} of its {cause.split('_')[0]})"))
        if (share or 0) >= LARGE_SHARE and cause in REMEDIES:
            print(f"      {REMEDIES[cause]}")


def _save(out: Path, vocabulary: Vocabulary, frequencies: np.ndarray, min_count: int) -> int:
    ids = np.argsort(-frequencies, kind="stable")
    ids = ids[frequencies[ids] >= min_count]
    entries = [
        json.dumps({"id": int(token), "count": int(frequencies[token]), "text": vocabulary.token_text(token)})
        for token in ids
    ]
    try:
        out.write_text("[\n" + ",\n".join(entries) + "\n]\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"the counts cannot be saved: {one_line(error)}") from error
    return len(ids)
