"""The live stream on tiny real models."""

import logging
import math
import re

import numpy as np
import pytest
import torch

from activation_server.errors import InputError
from activation_server.stream.rows import BEGINNING, Position, PositionError
from tests import tiny
from tests.streams import hidden_states, places, read_rows, stream_of

EMBEDDING = "blocks.0.hook_resid_pre"


def with_embedding(folder, change):
    model = tiny.random_model()
    change(model.model.embed_tokens.weight.data)
    return tiny.save_model(folder, model)


def npy(path, rows):
    np.save(path, np.array(rows))
    return [str(path)]


def test_a_buffer_an_eighth_the_size_of_the_corpus_serves_every_row_once(settings):
    labels, _, acts = read_rows(stream_of(settings))

    assert sorted(places(labels)) == [(sequence, position) for sequence in range(64) for position in range(1, 9)]
    assert len(acts.float().unique(dim=0)) > 500  # A few sequences begin with the same token.


def test_model_batch_size_changes_neither_rows_nor_order_over_a_thousand_batches(settings):
    one, eight = (
        read_rows(stream_of(settings, epochs=16, model_batch_size=size, hook_point=EMBEDDING)) for size in (1, 8)
    )

    assert len(one[0]) == 1024 * 8
    assert one[0].tolist() == eight[0].tolist() and torch.equal(one[2], eight[2])


def test_forward_batches_that_are_dealt_together_give_the_same_ragged_rows(settings, tmp_path):
    tokens = np.random.default_rng(1).integers(3, tiny.VOCAB_SIZE, (150, 9))
    tokens[::2, 5:] = tokens[::3, 7:] = tiny.PAD
    keys = {"data": npy(tmp_path / "ragged.npy", tokens), "buffer_mult": 64, "epochs": 2, "hook_point": EMBEDDING}

    together, apart = (read_rows(stream_of(settings, model_batch_size=size, **keys)) for size in (2, 8))

    assert together[0].tolist() == apart[0].tolist() and torch.equal(together[2], apart[2])


def test_the_sites_of_a_row_and_its_token_id_stay_together_over_many_refills(settings, tmp_path):
    numbers = torch.arange(tiny.VOCAB_SIZE)[:, None] - 128.0  # Exact in bfloat16.
    models = [with_embedding(tmp_path / str(n), lambda weight, n=n: weight.copy_(numbers + n)) for n in (0, 1)]

    labels, _, acts = read_rows(stream_of(settings, models=models, hook_point=EMBEDDING, normalize="none", epochs=2))

    assert len(acts) == 16 * 64 and (acts[:, 1] - acts[:, 0] == 1).all()
    assert (acts[:, 0, 0].float() + 128).tolist() == labels["token_id"].tolist()


def test_a_corpus_smaller_than_the_buffer_is_served_whole_in_a_new_order_each_epoch(settings):
    labels, epochs, _ = read_rows(stream_of(settings, buffer_mult=1000, epochs=3))

    orders = [places(labels[start : start + 512]) for start in (0, 512, 1024)]
    assert epochs.tolist() == [0] * 512 + [1] * 512 + [2] * 512
    assert all(len(set(order)) == 512 for order in orders) and len(set(map(tuple, orders))) == 3


def test_each_epoch_takes_the_sequences_in_a_new_order(settings):
    labels, epochs, _ = read_rows(stream_of(settings, epochs=2, buffer_mult=1))

    first, second = (labels["sequence"][epochs == epoch][::8].tolist() for epoch in (0, 1))
    assert first != second and sorted(first) == sorted(second) == list(range(64))


def test_a_buffer_too_small_to_mix_sequences_is_warned_of(settings, caplog):
    stream_of(settings, buffer_mult=2)
    assert "not mixed" not in caplog.text
    stream_of(settings, buffer_mult=1)
    assert "sequences are not mixed" in caplog.text


def test_a_corpus_smaller_than_a_batch_is_refused(settings):
    with pytest.raises(InputError, match=r"512 rows .* less than one batch of 513"):
        stream_of(settings, batch_size=513)


def test_a_seek_to_any_row_continues_bit_for_bit(settings, tmp_path):
    tokens = np.random.default_rng(1).integers(3, tiny.VOCAB_SIZE, (20, 9))
    tokens[::3, 5:] = tiny.PAD
    stream = stream_of(settings, data=npy(tmp_path / "ragged.npy", tokens), epochs=2, buffer_mult=3, dtype="bfloat16")
    labels, epochs, acts = read_rows(stream)

    for row in [*range(1, len(labels), 11), len(labels) // 2]:
        start = Position(int(epochs[row - 1]), int(labels["page"][row - 1]), int(labels["offset"][row - 1]) + 1, row)
        resumed_labels, _, resumed_acts = read_rows(stream, start)
        assert resumed_labels.tolist() == labels[row:].tolist() and torch.equal(resumed_acts, acts[row:])


def test_a_page_that_the_epoch_does_not_have_is_refused(settings):
    with pytest.raises(PositionError, match="no page 500"):
        read_rows(stream_of(settings, epochs=2), Position(0, 500, 0, 4000))


def test_padding_and_bos_are_not_served_and_do_not_change_the_values(settings, pair, tmp_path):
    data = npy(tmp_path / "padded.npy", [[0, 0, 2, 5], [2, 6, 2, 7]])

    labels, _, acts = read_rows(stream_of(settings, data=data, seq_len=4, batch_size=1, normalize="none"))

    short, full = hidden_states(pair[0], [[2, 5], [2, 6, 2, 7]], 2)
    order = np.argsort(labels["token_id"])
    assert labels["token_id"][order].tolist() == [5, 6, 7]
    torch.testing.assert_close(acts[order, 0].float(), torch.stack([short[1], full[1], full[3]]), rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(
    ("value", "changes", "cause"),
    [(math.nan, {}, "non-finite rows"), (50.0, {"outlier_ratio": 10}, "outlier rows")],
)
def test_a_row_that_is_unfit_at_one_site_is_dropped_and_counted_and_moves_no_other(
    value, changes, cause, settings, pair, token_file, tmp_path, caplog
):
    tokens = np.load(token_file)
    token = int(tokens[0, 1])
    damaged = with_embedding(tmp_path / "damaged", lambda weight: weight[token].fill_(value))
    clean = read_rows(stream_of(settings, hook_point=EMBEDDING))[0]

    stream = stream_of(settings, models=[pair[0], damaged], hook_point=EMBEDDING, **changes)
    labels, _, acts = read_rows(stream)

    assert labels.tolist() == clean[clean["token_id"] != token].tolist()
    assert ("dropped as NaN or infinite, the latest at site 1" in caplog.text) == (cause == "non-finite rows")
    assert stream.dropped()[cause] == (tokens == token).sum()
    assert acts.float().norm(dim=-1).mean(0).tolist() == pytest.approx([32**0.5] * 2, rel=1e-3)


def test_a_site_that_is_nan_everywhere_stops_the_server_with_its_name(settings, pair, tmp_path):
    damaged = with_embedding(tmp_path / "damaged", lambda weight: weight.fill_(math.nan))

    with pytest.raises(InputError, match=r"site 1 \(.*damaged at blocks.2.hook_resid_pre\) gives NaN"):
        stream_of(settings, models=[pair[0], damaged])


def test_a_site_that_is_mostly_nan_stops_the_stream_with_its_name(settings, pair, tmp_path):
    damaged = with_embedding(tmp_path / "damaged", lambda weight: weight[40:].fill_(math.nan))
    stream = stream_of(settings, models=[pair[0], damaged], hook_point=EMBEDDING, epochs=20)

    with pytest.raises(InputError, match=r"site 1 .* gives NaN"):
        read_rows(stream)


def test_the_largest_id_of_a_large_vocabulary_is_labelled_intact(settings, tmp_path):
    tiny.random_model(vocab_size=256_000, hidden_size=8).save_pretrained(tmp_path / "large")
    data = npy(tmp_path / "large.npy", [[2, 255_999, 65_536]])

    labels = read_rows(stream_of(settings, models=[str(tmp_path / "large")], data=data, seq_len=3, batch_size=2))[0]

    assert sorted(labels["token_id"]) == [65_536, 255_999]


def test_the_fingerprint_follows_what_decides_rows_and_nothing_else(settings, pair, token_file, tmp_path):
    def fingerprint(**changes):
        return stream_of(settings, norm_batches=1, **changes).description.fingerprint

    moved = {
        "models": [tiny.save_model(tmp_path / "moved"), pair[1]],
        "data": npy(tmp_path / "moved.npy", np.load(token_file)),
    }
    usual = fingerprint()

    assert (
        fingerprint(**moved, epochs=3, model_batch_size=1, batch_size=16, buffer_mult=4, buffer_device="cpu") == usual
    )
    for change in [
        {"models": pair[::-1]},
        {"hook_point": EMBEDDING},
        {"data": npy(tmp_path / "other.npy", np.load(token_file)[1:])},
        {"seed": 1},
        {"buffer_mult": 9},
        {"skip_positions": 2},
        {"drop_token_ids": [5]},
        {"center": True},
        {"outlier_ratio": 9},
        {"dtype": "bfloat16"},
    ]:
        assert fingerprint(**change) != usual, change


def test_passes_over_the_same_rows_count_the_dropped_ones_once_and_name_them(
    settings, pair, token_file, tmp_path, caplog
):
    counts = np.bincount(np.load(token_file)[:, 1:].ravel())
    massive = np.argsort(-counts, kind="stable")[:2].tolist()
    damaged = with_embedding(tmp_path / "damaged", lambda weight: weight.index_fill_(0, torch.tensor(massive), 50.0))
    stream = stream_of(settings, models=[pair[0], damaged], hook_point=EMBEDDING, outlier_ratio=10, epochs=3)

    with caplog.at_level(logging.INFO):
        read_rows(stream, Position(1, 30, 2, 700), at_least=300)
        read_rows(stream, at_least=200)
        for start in (Position(0, 10, 3, 30), BEGINNING, Position(2, 5, 0, 1030)):
            read_rows(stream, start)

    assert stream.dropped()["outlier rows"] == 3 * counts[massive].sum()
    texts = tiny.byte_tokenizer().batch_decode([[token] for token in massive])
    [logged] = re.findall(r"outlier_ratio has dropped \d+ rows\. The commonest: (.*)", caplog.text)
    assert all(f"of {text!r} at site 1 (" in logged for text in texts)
