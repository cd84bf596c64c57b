"""Seeded orders that no library version can change: all of it is BLAKE2 and 64-bit integer arithmetic.

Saved positions and recordings depend on these outputs. A change here needs a new `ORDER_VERSION`.
"""

import functools
import hashlib
from collections.abc import Iterator

import numpy as np

ORDER_VERSION = 1

_constant = functools.partial(np.array, dtype=np.uint64)  # A scalar would be made into an array at each use.
_ONE, _GOLDEN_GAMMA, _LAST_SHIFT = _constant(1), _constant(0x9E3779B97F4A7C15), _constant(31)
_MIXES = (_constant(30), _constant(0xBF58476D1CE4E5B9)), (_constant(27), _constant(0x94D049BB133111EB))
_FEISTEL_ROUNDS = 8
_ENTRIES_AT_ONCE = 1024


def derive_key(*parts: int | str) -> int:
    """A 64-bit key for one use of the seed. Hashed, because sums such as seed + epoch collide across runs."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def draw(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """The outputs of SplitMix64 seeded with `key` at each counter, as uint64. Distinct counters never tie."""
    state = np.asarray(key, dtype=np.uint64) + (counters.astype(np.uint64) + _ONE) * _GOLDEN_GAMMA
    for shift, multiplier in _MIXES:
        state ^= state >> shift
        state *= multiplier
    state ^= state >> _LAST_SHIFT
    return state


def order_within(classes: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """`np.lexsort((draws, classes))`, several times as fast, for classes that are small int64 and not negative.

    Each item becomes one integer: its class, the high bits of its draw, and its index. Those are sorted.
    """
    class_bits, index_bits = int(classes.max(initial=1)).bit_length(), len(draws).bit_length()
    index_mask = (1 << index_bits) - 1
    items = (classes.view(np.uint64) << (64 - class_bits) | draws >> class_bits).view(np.int64)
    items &= ~index_mask
    items |= np.arange(len(draws))
    items.view(np.uint64).sort()
    high = items >> index_bits
    is_tied = np.count_nonzero(high[1:] == high[:-1])  # Then the bits that were left out decide.
    return np.lexsort((draws, classes)) if is_tied else items & index_mask


def permutation(key: int, size: int) -> np.ndarray:
    """A whole permutation of `range(size)`."""
    return np.argsort(draw(key, np.arange(size)))


def permuted(key: int, size: int, indices: np.ndarray) -> np.ndarray:
    """Some entries of a permutation of `range(size)`, in time and memory that do not depend on `size`.

    A Feistel network permutes the next power of four, and values outside the range go through it again.
    """
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = draw(key, np.arange(_FEISTEL_ROUNDS))
    values = indices.astype(np.uint64)
    if (values >= size).any():
        raise IndexError(f"a permutation of {size} items has no entry {values.max()}")
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half_bits, values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (draw(round_key, right) & mask)
        values[outside] = (left << half_bits) | right
        outside = values >= size
    return values.astype(np.int64)


def permuted_from(key: int, size: int, start: int) -> Iterator[int]:
    """The entries of `permuted` from `start` on."""
    return map(Order(key, size, cached_blocks=1).__getitem__, range(start, size))


class Order:
    """The entries of `permuted`, by index. They are computed in blocks, because one costs nearly as much as many."""

    def __init__(self, key: int, size: int, cached_blocks: int = 8192) -> None:
        self._block = functools.lru_cache(cached_blocks)(
            lambda first: permuted(key, size, np.arange(first, min(size, first + _ENTRIES_AT_ONCE)))
        )

    def __getitem__(self, index: int) -> int:
        place = index % _ENTRIES_AT_ONCE
        return int(self._block(index - place)[place])
