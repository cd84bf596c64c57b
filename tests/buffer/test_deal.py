"""Properties of the shuffle's index arithmetic, with row numbers in place of activations."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from activation_client.core.layout import UNKNOWN_ROLE
from activation_server.buffer.deal import Dealer, Geometry
from activation_server.randomness import derive_key, draw, order_within, permutation, permuted, permuted_from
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
        carry_out(*dealer.deal(first, groups, length, forward), np.concatenate([s.ids for s in sequences]))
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


def plain_deal(groups, geometry, seed):
    """The shuffle as deal.py states it, a row at a time: (page, offset, the other labels, place in its group)."""
    width, (low, high), dealt = geometry.span, geometry.tail(len(groups)), []
    for number, group in enumerate(groups):
        rows, start = [], 0
        for id, sequence in zip(group.ids, group.sequences, strict=True):
            positions = np.flatnonzero(sequence.keep)
            draws = (draw(draw(derive_key(seed, use, 0), np.array([id])), positions) for use in ("deal", "page"))
            for at, in_deal, in_page in zip(positions, *draws, strict=True):
                role = UNKNOWN_ROLE if sequence.roles is None else sequence.roles[at]
                rows.append(
                    (in_deal, in_page, id, at, sequence.ids[at], sequence.source_index, role, number, start + at)
                )
            start += len(sequence.ids)
        for index, (_, *row) in enumerate(sorted(rows)):
            page = number + index * width // len(rows)
            page = max(page, width - 1 - page)
            dealt.append((min(page, low + high - page) if page >= low else page, *row))
    pages = itertools.groupby(sorted(dealt), key=lambda row: row[0])
    return [(page, offset, *row[2:]) for page, rows in pages for offset, row in enumerate(rows)]


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 120), st.integers(1, 900), forwards, st.integers(0, 100))
def test_the_dealer_equals_a_plain_deal_of_packed_groups(seed, n_groups, capacity, forward, first_page):
    """Up to 299 pages wide, so that the page index looks ahead."""
    rng, ids, geometry = np.random.default_rng(seed), itertools.count(), Geometry(capacity, 6)

    def sequence(length):
        roles = rng.integers(0, 6, length, np.uint8) if rng.random() < 0.5 else None
        return TokenSequence(rng.integers(0, 999, length), rng.random(length) < 0.9, "", rng.integers(3), roles)

    shapes = [[[6], [3, 3], [1, 2, 2], [2]][kind] for kind in rng.integers(0, 4, n_groups)]
    groups = [Group([next(ids) for _ in shape], [sequence(length) for length in shape]) for shape in shapes]
    dealer, store, served = Dealer(geometry, seed, 0, first_page), np.zeros(geometry.slots, int), []

    def carry_out(move, first):
        leaving = store[move.from_slots]
        leaving[move.direct_to] = first * 6 + move.direct_from
        store[move.to_slots] = first * 6 + np.arange(len(move.to_slots))
        labels = move.labels[["page", "offset", "sequence", "position", "token_id", "source_index", "role"]].tolist()
        served.extend((*row, *divmod(place, 6)) for row, place in zip(labels, leaving, strict=True))

    first = 0
    while first < n_groups:
        for move in dealer.deal(first, groups[first : first + forward * rng.integers(1, 5)], 6, forward):
            carry_out(move, first)
            first += forward
    for move in dealer.drain(n_groups, forward):
        carry_out(move, 0)

    assert served == [row for row in plain_deal(groups, geometry, seed) if row[0] >= first_page]


@pytest.mark.parametrize("most", [2**64, 2**9], ids=["any draws", "draws that differ only in their low bits"])
def test_the_quick_sort_by_class_and_draw_is_exact(most):
    rng = np.random.default_rng(0)
    classes, draws = rng.integers(0, 300, 2000), rng.integers(0, most, 2000, np.uint64)

    assert order_within(classes, draws).tolist() == np.lexsort((draws, classes)).tolist()


def test_a_permutation_read_from_any_index_is_the_same():
    assert list(permuted_from(49, 2500, 7)) == permuted(49, 2500, np.arange(7, 2500)).tolist()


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
