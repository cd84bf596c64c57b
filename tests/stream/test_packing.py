"""`packing = true`: the groups, and the stream that they give."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from activation_server.errors import InputError
from activation_server.stream.rows import BEGINNING, Position
from activation_server.tokens import packing
from tests import tiny
from tests.streams import hidden_states, places, read_rows, stream_of

SEQ_LEN = 32


@given(st.lists(st.lists(st.integers(1, 20), min_size=12, max_size=12), min_size=1, max_size=3))
def test_packing_is_longest_first_and_first_fit(stretches):
    def plainly(lengths):
        totals, found = [0] * len(lengths), {}
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            found[index] = next(group for group, total in enumerate(totals) if total + lengths[index] <= 20)
            totals[found[index]] += lengths[index]
        return [found[index] for index in range(len(lengths))]

    assert packing.pack(np.array(stretches), 20).tolist() == list(map(plainly, stretches))


@pytest.fixture
def settings(settings, tmp_path):
    """300 rows of token ids, which average a quarter of seq_len."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(1.7, 0.8, 300), 1, SEQ_LEN - 1).astype(int)
    rows = [{"input_ids": [tiny.BOS, *rng.integers(3, tiny.VOCAB_SIZE, n).tolist()]} for n in lengths]
    (tmp_path / "short.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return settings | {"data": [str(tmp_path / "short.jsonl")], "seq_len": SEQ_LEN, "buffer_mult": 32, "packing": True}


def test_each_epoch_has_every_token_once_with_the_value_that_it_has_alone(settings):
    stream = stream_of(settings, epochs=2, normalize="none")
    labels, epochs, acts = read_rows(stream)
    sequences = [stream.trace(id).token_ids for id in range(300)]
    alone = hidden_states(settings["models"][1], sequences, 2)

    for epoch in (0, 1):
        assert sorted(places(labels[epochs == epoch])) == [
            (id, position) for id, ids in enumerate(sequences) for position in range(1, len(ids))
        ]
    assert places(labels[epochs == 0]) != places(labels[epochs == 1])
    assert labels["token_id"].tolist() == [sequences[id][position] for id, position in places(labels)]
    expected = torch.stack([alone[id][position] for id, position in places(labels)])
    torch.testing.assert_close(acts[:, 1].float(), expected, rtol=2**-7, atol=1e-3)


def test_a_restart_anywhere_continues_bit_for_bit_and_the_forward_batch_moves_no_row(settings, tmp_path):
    labels, epochs, acts = read_rows(stream_of(settings, epochs=2))
    for row in (len(labels) // 3, len(labels) // 2, len(labels) - 40):
        start = Position(int(epochs[row]), int(labels["page"][row]), int(labels["offset"][row]), row)
        found = read_rows(stream_of(settings, epochs=2, state_dir=tmp_path / f"fresh-{row}"), start)

        assert found[0].tolist() == labels[row:].tolist() and torch.equal(found[2], acts[row:])
    assert read_rows(stream_of(settings, epochs=2, model_batch_size=3))[0].tolist() == labels.tolist()


def test_the_order_is_pinned_and_has_a_fingerprint_of_its_own(settings):
    stream, plain = stream_of(settings), stream_of(settings, packing=False)

    assert stream.description.fingerprint == plain.description.fingerprint | {"packing": True}
    assert places(read_rows(stream, at_least=4)[0][:4]) == [(87, 28), (124, 16), (1, 15), (29, 15)]


@pytest.mark.parametrize(("is_packed", "least", "most"), [(False, 0.15, 0.35), (True, 0.8, 1.0)])
def test_the_buffers_fill_is_its_true_share_of_rows(settings, caplog, is_packed, least, most):
    fills = [step.buffer_fill for step in stream_of(settings, packing=is_packed).read(BEGINNING) if step.rows]

    assert least < np.median(fills) < most
    assert caplog.text.count("set packing = true") == (not is_packed)


def test_a_damaged_length_in_the_token_log_is_noticed_and_moves_no_row(settings, tmp_path):
    read_rows(stream_of(settings))
    [index] = (tmp_path / "state").glob("tokens/*/index*")
    data = bytearray(index.read_bytes())
    data[20 * 70 + 8] ^= 1
    index.write_bytes(data)

    with pytest.raises(InputError, match="damaged at sequence 70"):
        read_rows(stream_of(settings, norm_batches=100), Position(0, 60, 0, 1500))
