"""Properties of the shuffle's index arithmetic, with row numbers in place of activations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from activation_server.buffer.deal import Dealer, Geometry
from activation_server.randomness import draw, permutation, permuted
from activation_server.tokens.packing import Group
from activation_server.tokens.sequences import TokenSequence


def play(masks, capacity, forward=1, first_page=0, seed=0, epoch=0):
    """(page, offset, sequence, position) of each row that leaves, having checked that it is the row it claims to be."""
    length = len(masks[0])
    geometry = Geometry(capacity, length)
    dealer, store, served = Dealer(geometry, seed, epoch, first_page), np.full(geometry.slots, -1), []

    def carry_out(move, fresh):
        leaving = store[move.from_slots]
        leaving[move.direct_to] = fresh[move.direct_from]
        store[move.to_slots] = fresh
        assert leaving.tolist() == (move.labels["sequence"] * length + move.labels["position"]).tolist()
        assert leaving.tolist() == move.labels["token_id"].tolist()
        served.extend(move.labels[["page", "offset", "sequence", "position"]].tolist())

    for first in range(geometry.first_group(first_page) // forward * forward, len(masks), forward):
        ids = np.arange(first, min(first + forward, len(masks)))
        sequences = [TokenSequence(id * length + np.arange(length), np.array(masks[id]), "") for id in ids]
        groups = [Group([id], [sequence]) for id, sequence in zip(ids, sequences, strict=True)]
        carry_out(dealer.deal(first, groups, length), np.concatenate([s.ids for s in sequences]))
    for move in dealer.drain(len(masks), forward):
        carry_out(move, np.zeros(0, int))
    return served


def corpora(length):
    mask = st.one_of(st.just([True] * length), st.lists(st.booleans(), min_size=length, max_size=length))
    return st.lists(mask, min_size=1, max_size=40)


masks = st.integers(1, 12).flatmap(corpora)
capacities = st.integers(1, 120)
forwards = st.integers(1, 9)


@given(masks, capacities, forwards, st.integers(0, 2**64))
def test_every_kept_token_is_served_exactly_once(masks, capacity, forward, seed):
    served = play(masks, capacity, forward, seed=seed)

    assert sorted(row[2:] for row in served) == list(zip(*np.nonzero(masks), strict=True))
    assert [row[:2] for row in served] == sorted({row[:2] for row in served})
    assert all(row[0] <= Geometry(capacity, len(masks[0])).last_page(len(masks)) for row in served)


@given(masks, capacities, forwards, forwards)
def test_seeking_to_any_page_equals_reading_up_to_it(masks, capacity, forward, other_forward):
    whole = play(masks, capacity, forward)

    for page in sorted({0} | {row[0] for row in whole})[:: max(1, len(masks) // 8)]:
        assert play(masks, capacity, other_forward, page) == [row for row in whole if row[0] >= page]


@given(st.integers(1, 40), st.integers(1, 600))
def test_full_sequences_never_need_more_than_the_capacity(length, capacity):
    n_sequences = min(400, 4 * capacity // length + 3)

    assert Geometry(capacity, length).slots <= capacity
    assert len(play([[True] * length] * n_sequences, capacity, 3)) == length * n_sequences


def test_the_order_is_pinned():
    """If this fails, saved positions mean other rows: the change needs a new ORDER_VERSION."""
    served = play([[True] * 3] * 5, capacity=6, seed=49)

    assert (
        " ".join(f"{row[2]}.{row[3]}" for row in served)
        == "1.0 0.2 0.1 1.2 2.2 0.0 1.1 3.0 2.0 3.2 2.1 4.2 4.1 4.0 3.1"
    )
    assert permuted(49, 10, np.arange(10)).tolist() == [7, 6, 3, 2, 1, 8, 9, 5, 4, 0]


def test_the_generator_is_splitmix64():
    assert draw(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(st.integers(0, 2**64 - 1), st.integers(1, 300))
def test_both_kinds_of_permutation_hold_every_index(key, size):
    assert sorted(permuted(key, size, np.arange(size))) == sorted(permutation(key, size)) == list(range(size))


@pytest.mark.parametrize("other", [{"seed": 1}, {"epoch": 1}])
def test_another_seed_or_epoch_is_another_order(other):
    masks = [[True] * 16] * 16
    same = [a == b for a, b in zip(play(masks, 64), play(masks, 64, **other), strict=True)]

    assert np.mean(same) < 0.1


def test_a_batch_is_as_mixed_as_a_draw_from_the_whole_buffer_even_at_the_ends():
    served = play([[True] * 63] * 600, capacity=64 * 63, forward=8)

    batches = np.array([row[2] for row in served])[: len(served) // 256 * 256].reshape(-1, 256)
    sharing = [((counts := np.bincount(batch)) * (counts - 1)).sum() / (256 * 255) for batch in batches]
    assert max(sharing) < 1.1 / 64  # Two rows drawn from a buffer of 64 sequences share one with chance 1/64.
    assert np.median(sharing) < 1 / 128
