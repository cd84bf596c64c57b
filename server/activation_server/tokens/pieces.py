"""Cuts a text into a piece for each of its tokens, so that the pieces join to the text."""

import itertools
import re
from collections.abc import Callable

import numpy as np

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def whole_characters(ids: list[int], decode: Callable[[tuple[int, ...]], str]) -> list[str]:
    """The tokens' pieces. Those that hold only some of a character's bytes are decoded together."""
    pieces = [decode((token,)) for token in ids]
    is_partial = [_PART_OF_A_CHARACTER in piece for piece in pieces] + [False]
    first, taken = 0, 0  # The first token that is decoded along with this one, and how much of their text is used.
    for index in itertools.compress(range(len(ids)), is_partial):
        if not (index and is_partial[index - 1]):
            first, taken = index, 0
        text = decode(tuple(ids[first : index + 1]))
        whole = text.rstrip(_PART_OF_A_CHARACTER) if is_partial[index + 1] else text
        pieces[index] = whole[taken:]
        first, taken = (index + 1, 0) if whole == text else (first, len(whole))
    return pieces


def cut_at(text: str, offsets: np.ndarray) -> list[str]:
    """The pieces, from offsets that may overlap and have gaps. A character goes to the last token that has it."""
    if not len(offsets):
        return []
    # Of a gap, the spaces open the next token. What comes before them, such as an accent, was merged into this one.
    gaps = zip(offsets[:-1, 1], offsets[1:, 0], strict=True)
    ends = itertools.accumulate(
        (min(end + len(re.split(r"\s", text[end:start])[0]), start) for end, start in gaps), max
    )
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]


def find_offsets(text: str, pieces: list[str]) -> np.ndarray:
    """For a tokenizer that gives none. A token that is only a part of a character is put at the next character."""
    offsets, end = [], 0
    for piece in map(str.strip, pieces):
        start = text.find(piece, end, end + len(piece) + 64)
        offsets.append((end, end + 1) if start < 0 else (start, start + max(1, len(piece))))
        end = end if start < 0 else start + len(piece)
    return np.minimum(np.array(offsets, dtype=np.int64).reshape(-1, 2), len(text))
