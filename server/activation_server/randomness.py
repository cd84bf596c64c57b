"""Seeded orders that no library version can change: all of it is BLAKE2 and 64-bit integer arithmetic.

Saved positions and recordings depend on these outputs. A change here needs a new `ORDER_VERSION`.
"""

import hashlib

import numpy as np

ORDER_VERSION = 1

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 8


def derive_key(*parts: int | str) -> int:
    """A 64-bit key for one use of the seed. Hashed, because sums such as seed + epoch collide across runs."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def draw(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """The outputs of SplitMix64 seeded with `key` at each counter, as uint64. Distinct counters never tie."""
    state = np.asarray(key, dtype=np.uint64) + (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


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
