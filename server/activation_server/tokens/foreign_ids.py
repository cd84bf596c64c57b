"""Tells whether token ids were made by another tokenizer than the models'.

A tokenizer's own ids come back when their text is tokenized again. Another's decode to words in no order, of which
many neighbours then join or part otherwise. Among GPT-2, Pythia and SmolLM2, the share of neighbouring pairs that came
back was 1.00 for a tokenizer's own ids, 0.96 for text that a model had sampled, and at most 0.89 for foreign ids.
"""

import itertools
import math
from collections import Counter

import numpy as np

from activation_server.tokens.vocabulary import Vocabulary

_LEAST_SHARE = 0.92
_SAMPLED_SHARE = 0.96
_SAMPLE_TOKENS = 16_384
_LEAST_PAIRS = 64
_EDGE = 3  # A row may be cut inside a word or a character, whose remains are tokenized otherwise.


def are_foreign(vocabulary: Vocabulary, rows: list[np.ndarray]) -> bool:
    """True only if it is beyond doubt. So a small sample passes, and so may the ids of a Unigram tokenizer."""
    if not rows or not vocabulary.has_tokenizer:
        return False
    runs = [run for row in rows for run in _runs_of_text(vocabulary, row[: _SAMPLE_TOKENS // len(rows)].tolist())]
    again, returned, pairs = _round_trip(vocabulary, runs)
    if pairs < _LEAST_PAIRS:
        return False
    chance = 4 * math.sqrt(_SAMPLED_SHARE * (1 - _SAMPLED_SHARE) / pairs)
    if returned / pairs >= min(_LEAST_SHARE, _SAMPLED_SHARE - chance):
        return False
    # The control: under a tokenizer that does not decode to its text, not even its own ids come back.
    _, returned, pairs = _round_trip(vocabulary, again)
    return returned > _SAMPLED_SHARE * pairs


def _runs_of_text(vocabulary: Vocabulary, ids: list[int]) -> list[list[int]]:
    """The stretches between special tokens, which also leaves out padding."""
    runs = itertools.groupby(ids, vocabulary.special_ids.__contains__)
    return [list(run) for is_special, run in runs if not is_special]


def _round_trip(vocabulary: Vocabulary, runs: list[list[int]]) -> tuple[list[list[int]], int, int]:
    """The ids that the runs' texts give, how many of the runs' pairs are among them, and how many were looked for."""
    again = vocabulary.encode_again(runs)
    # Text that was tokenized line by line differs at whitespace, and an id past the tokenizer's has no text.
    pieces = {token: vocabulary.token_text(token) for run in runs for token in run}.items()
    telling = {token: piece for token, piece in pieces if piece.strip() not in ("", f"<{token}>")}
    if all(len(piece) == 1 for piece in telling.values()):  # Single bytes or letters may come in any order.
        return again, 0, 0
    returned = pairs = 0
    for run, other in zip(runs, again, strict=True):
        wanted = Counter(pair for pair in itertools.pairwise(run[_EDGE:-_EDGE]) if telling.keys() >= set(pair))
        returned += (wanted & Counter(itertools.pairwise(other))).total()
        pairs += wanted.total()
    return again, returned, pairs
