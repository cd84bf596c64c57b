"""The sharded stream is all the shards' rows in order of position, however they are offered or sought."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from activation_client.stream.shard_order import ShardOrder, place_of
from activation_client.v1 import activations_pb2 as pb
from activation_server.stream.rows import Position
from tests.cluster.support import merged, ragged, shares_of


@st.composite
def shards_places(draw):
    """For each shard, its rows' (epoch, page, offset). Rows and pages are missing, and shards end unevenly."""
    count = draw(st.integers(2, 4))
    own = st.sets(st.tuples(st.integers(0, 1), st.integers(0, 3), st.integers(0, 4)), max_size=25)
    return [sorted((epoch, page * count + n, offset) for epoch, page, offset in draw(own)) for n in range(count)]


def walk(places, random, lost=()):
    """The places that a trainer reads, and the rotation at the end. A shard never offers its `lost` rows."""
    rotation, read = ShardOrder([0] * len(places)), []
    unoffered = [collections.deque(enumerate(own)) for own in places]
    offered = [collections.deque() for _ in places]
    while (span := rotation.next(random.randint(1, 6))) or rotation.lacking:
        if span:
            taken = [offered[span.shard].popleft() for _ in range(span.rows)]
            read += [] if span.is_skipped else taken
            assert place_of(rotation.position) == (*taken[-1][:2], taken[-1][2] + 1)
            continue
        shard, runs, skipped = random.choice(sorted(rotation.lacking)), [], 0
        while unoffered[shard] and (not runs or skipped or random.random() < 0.7):
            row, (epoch, page, offset) = unoffered[shard].popleft()
            if (epoch, page, offset) in lost and unoffered[shard]:
                skipped += 1
                continue
            if runs and offered[shard][-1] == (epoch, page, offset - 1):
                runs[-1].rows += 1
            else:
                start = pb.Position(epoch=epoch, page=page, offset=offset, row=row)
                runs.append(pb.Offer.Run(start=start, rows=1, skipped_rows=skipped))
            offered[shard].append((epoch, page, offset))
            skipped = 0
        rotation.add(shard, pb.Offer(runs=runs, last=not unoffered[shard]))
    return read, rotation


@given(shards_places(), st.randoms(use_true_random=False))
def test_the_order_does_not_depend_on_how_rows_are_offered_or_taken(places, random):
    read, rotation = walk(places, random)

    assert read == sorted(place for own in places for place in own)
    assert rotation.shard_rows == [len(own) for own in places] and not rotation.skipped_rows


@given(shards_places(), st.randoms(use_true_random=False))
def test_a_trainer_that_skips_keeps_the_order_and_counts_all_that_it_missed(places, random):
    everything = sorted(place for own in places for place in own)

    read, rotation = walk(places, random, lost={place for place in everything if random.random() < 0.2})

    assert read == sorted(set(read)) and len(read) + rotation.skipped_rows == len(everything) == rotation.position.row


@pytest.fixture
def shares(settings, tmp_path):
    return shares_of(settings | ragged(tmp_path) | {"shards": 3, "epochs": 2, "outlier_ratio": 1.3})


def test_shards_serve_each_kept_token_once_an_epoch(settings, tmp_path):
    changes = ragged(tmp_path)
    shares = shares_of(settings | changes | {"shards": 3, "epochs": 2})
    labels, epochs, _ = merged(shares)
    lone, lone_epochs, _ = merged(shares_of(settings | changes))

    for epoch in (0, 1):
        own = labels[epochs == epoch]
        assert len(set(zip(own["sequence"], own["position"], strict=True))) == len(own)
        assert sorted(own["token_id"]) == sorted(lone["token_id"][lone_epochs == 0])
    for label in labels[::17]:
        trace = shares[label["sequence"] % 3].trace(int(label["sequence"]))
        assert trace.token_ids[label["position"]] == label["token_id"]


def test_one_position_continues_every_shard_bit_for_bit(shares):
    labels, epochs, acts = merged(shares)
    last_of_epoch = int(np.flatnonzero(np.diff(epochs))[0]) + 1

    assert any(share.dropped()["outlier rows"] for share in shares)
    for row in [*range(1, len(labels), 61), last_of_epoch - 1, last_of_epoch, len(labels)]:
        start = Position(int(epochs[row - 1]), int(labels["page"][row - 1]), int(labels["offset"][row - 1]) + 1, 0)
        found_labels, _, found_acts = merged(shares, start)
        assert found_labels.tolist() == labels[row:].tolist() and torch.equal(found_acts, acts[row:])
