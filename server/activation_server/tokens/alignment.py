"""Finds the places in a text where every one of several tokenizations has just finished a token.

Each such place can give a row, because all the models have then read exactly the same text. A place is named by a
number above 0 that means the same to all of them: in a text, it is the count of characters before it.
"""

import functools
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from activation_server.tokens.sequences import Tokenization

ALIGNMENT_VERSION = 1
"""Raise it with any change to which places are shared, or to how sequences are divided at them."""
NO_PLACE = 0

_LAST_ACCENT = 0x1FFFF  # No later character combines with the one before it.


def finished_places(text: str, offsets: np.ndarray, is_normalized: bool) -> np.ndarray:
    """For each token, the place where it ends, if the model has by then read all before that place and nothing after.

    `offsets` is [tokens, 2], in characters and untrimmed. A token's end is not enough to go by. The tokens of one
    character all have its offsets, and a normalizer that composes "e" and an accent gives "é" the offsets of the "e".
    """
    starts, ends = offsets.T
    following = np.append(starts, len(text))[1:]
    read, unread = np.maximum.accumulate(ends), np.minimum.accumulate(following[::-1])[::-1]
    is_place = (starts < ends) & (ends == following) & (read == unread)
    if is_normalized and not text.isascii():  # Accents may have been moved among themselves, without their offsets.
        characters = np.frombuffer((text + " ").encode("utf-32-le"), "<i4")
        is_place &= ~_accents().take(characters[ends], mode="clip")
    return np.where(is_place, ends, NO_PLACE)


def shared_masks(places: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each tokenization, which of its tokens end at a place that all have. The nth of each is the same place.

    A place is left out if some model reads it after a later one, as when a template moves the system prompt.
    """
    tokens = np.full((len(places), 1 + max(own.max(initial=0) for own in places)), -1, np.int32)
    for row, own in zip(tokens, places, strict=True):
        row[own] = np.arange(len(own))
    tokens[:, NO_PLACE] = -1
    tokens = tokens.compress(tokens.min(axis=0) >= 0, axis=1)
    is_in_order = (tokens == np.minimum.accumulate(tokens[:, ::-1], axis=1)[:, ::-1]).all(axis=0)
    masks = [np.zeros(len(own), bool) for own in places]
    for mask, own in zip(masks, tokens, strict=True):
        mask[own[is_in_order]] = True
    return masks


def message_places(text: str, is_content: np.ndarray, contents: Sequence[tuple[str, int]]) -> np.ndarray:
    """Names the places in a rendered conversation by how far into the messages' `contents` they are.

    The result is indexed by a place in `text`, and `is_content` by a character. A content has places only as far as the
    template has written it letter for letter from its start, and markup has none.
    """
    names, before = np.full(len(text) + 1, NO_PLACE), 0
    for content, start in contents:
        if start >= 0:
            length = _common_length(content, text[start : start + len(content)])
            names[start + 1 : start + 1 + length] = np.arange(before + 1, before + 1 + length)
        before += len(content)
    names[1:][~is_content] = NO_PLACE
    return names


def stretches(
    tokenizations: Sequence[Tokenization], first_rooms: Sequence[int], rooms: Sequence[int]
) -> Iterator[tuple[list[slice], bool]]:
    """Divides tokenizations of one text, whose `keep` marks the shared places, into the longest stretches that fit.

    It yields each stretch as a slice for each model, and whether it fits. A model has room for `first_rooms` tokens in
    the first stretch and `rooms` in the others. One that does not fit runs to the next shared place, or to the end.
    """
    cuts = np.array([np.concatenate([[0], keep.nonzero()[0] + 1, [len(keep)]]) for _, keep in tokenizations])
    if (cuts[:, -1] == cuts[:, -2]).all():
        cuts = cuts[:, :-1]
    start = 0
    while start < cuts.shape[1] - 1:
        limits = zip(cuts, rooms if start else first_rooms, strict=True)
        furthest = min(int(own.searchsorted(own[start] + room, "right")) - 1 for own, room in limits)
        stop = max(furthest, start + 1)
        yield [slice(int(own[start]), int(own[stop])) for own in cuts], furthest > start
        start = stop


def _common_length(one: str, other: str) -> int:
    if one == other:
        return len(one)
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


@functools.cache
def _accents() -> np.ndarray:
    """bool, for each code point: whether Unicode's normal forms may move it past its neighbour."""
    return np.array([unicodedata.combining(chr(code)) > 0 for code in range(_LAST_ACCENT + 1)])
