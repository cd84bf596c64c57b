import fractions
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from activation_server.errors import InputError
from tests.tiny import BOS, EOS, PAD, byte_tokenizer
from tests.tokens.helpers import everything, plain, rows, save_weightless, served, write_jsonl, write_npy

KINDS = ["npy", "pt", "jsonl", "parquet", "saved"]


def write_rows(folder, kind, token_rows):
    import datasets

    path = folder / f"rows.{kind}"
    if kind == "npy":
        write_npy(path, token_rows)
    elif kind == "pt":
        torch.save(torch.tensor(token_rows), path)
    elif kind == "jsonl":
        write_jsonl(path, [{"input_ids": row} for row in token_rows])
    elif kind == "parquet":
        datasets.Dataset.from_dict({"input_ids": token_rows}).to_parquet(path)
    else:
        datasets.Dataset.from_dict({"input_ids": token_rows}).save_to_disk(path)
    return str(path)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_and_bos_are_not_served(tmp_path, corpus_of, kind):
    corpus = corpus_of(write_rows(tmp_path, kind, [[0, 0, 2, 5], [2, 6, 2, 7]]), seq_len=4)
    assert sorted(plain(corpus.train)) == [([2, 5], [False, True]), ([2, 6, 2, 7], [False, True, False, True])]
    everything(corpus.train)  # A second epoch is not counted again.
    assert corpus.counts() == {"tokens_padding": 2, "tokens_skipped_positions": 2, "tokens_bos": 1}
    assert (tmp_path / "state").exists() == (kind in ("jsonl", "parquet"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_id_survives_and_one_out_of_range_is_named(tmp_path, corpus_of, kind):
    path = write_rows(tmp_path, kind, [[BOS, 255_999]])
    large = save_weightless(tmp_path / "large", vocab_size=256_000)
    assert served(corpus_of(path, models=[large]).train) == [255_999]
    with pytest.raises(InputError, match=rf"rows.{kind}', (row 0|line 1), has token id 255999.* 0 to 49151"):
        corpus_of(path, models=[save_weightless(tmp_path / "small", vocab_size=49_152)])


@pytest.mark.parametrize("bad", [-100, 2**32 + 5])
def test_a_bad_id_in_a_later_row_fails_only_that_row(tmp_path, corpus_of, bad):
    token_rows = [[BOS, 5]] * 20
    token_rows[7] = [BOS, bad]
    corpus = corpus_of(write_npy(tmp_path / "a.npy", token_rows))
    with pytest.raises(InputError, match=f"row 7, has token id {bad}"):
        everything(corpus.train)


@pytest.mark.parametrize(
    ("row", "run"),
    [
        ([BOS, 5, EOS, 6, EOS, EOS, EOS], [BOS, 5, EOS, 6, EOS]),
        ([EOS, EOS, BOS, 5, EOS], [BOS, 5, EOS]),
        ([EOS, BOS, 5], [BOS, 5]),
        ([EOS, 5, 6], [EOS, 5, 6]),
    ],
)
def test_real_tokens_are_not_masked_when_pad_is_eos(tmp_path, corpus_of, row, run):
    model = save_weightless(tmp_path / "model", byte_tokenizer(pad_token="<eos>"))
    corpus = corpus_of(write_npy(tmp_path / "a.npy", [row]), models=[model])
    assert plain(corpus.train) == [(run, [False] + [True] * (len(run) - 1))]


def test_an_attention_mask_says_what_is_padding(tmp_path, corpus_of):
    model = save_weightless(tmp_path / "model", byte_tokenizer(pad_token="<eos>"))
    records = [
        {"input_ids": [BOS, 5, EOS, EOS, EOS], "attention_mask": [1, 1, 1, 1, 0]},
        {"input_ids": [9, 9, BOS, 6], "attention_mask": [0, 0, 1, 1]},
    ]
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", records), models=[model])
    assert rows(corpus.train) == [[BOS, 5, EOS, EOS], [BOS, 6]]
    assert corpus.counts()["tokens_padding"] == 3


@pytest.mark.parametrize("kind", KINDS)
def test_long_rows_are_split_and_each_piece_starts_with_bos(tmp_path, corpus_of, kind):
    corpus = corpus_of(write_rows(tmp_path, kind, [[BOS, 3, 4, 5, 6, 7, 8, 9], list(range(10, 18))]), seq_len=4)
    pieces = [[3, 4, 5], [6, 7, 8], [9], [10, 11, 12], [13, 14, 15], [16, 17]]
    assert rows(corpus.train) == [[BOS, *piece] for piece in pieces]


def test_options_skip_positions_and_drop_ids(tmp_path, corpus_of):
    corpus = corpus_of(write_npy(tmp_path / "a.npy", [[BOS, 5, 6, 7, 8, 7]]), skip_positions=3, drop_token_ids=[7, 5])
    assert served(corpus.train) == [8]
    assert corpus.counts() == {"tokens_skipped_positions": 3, "tokens_dropped_ids": 2}


def test_a_logged_list_has_no_sequence_without_a_kept_token(tmp_path, corpus_of):
    corpus = corpus_of(write_rows(tmp_path, "jsonl", [[BOS], [PAD, PAD], [], [BOS, 5], [BOS, BOS]]))
    assert rows(corpus.train) == [[BOS, 5]]


def has_no_other_padding(row):
    """A run of BOS or EOS at a row's end is padding too, which another test covers."""
    unpadded = np.trim_zeros(row)
    return not any(end in ([BOS] * 2, [EOS] * 2) for end in (unpadded[:2], unpadded[-2:]))


ROWS_OF_NINE = st.lists(st.integers(0, 6), min_size=9, max_size=9).filter(has_no_other_padding)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(2, 7), st.lists(ROWS_OF_NINE, max_size=5), st.booleans())
def test_every_ordinary_token_is_served_or_counted(tmp_path_factory, corpus_of, seq_len, token_rows, direct):
    token_rows = [*token_rows, [BOS] + [6] * 8]
    path = write_rows(tmp_path_factory.mktemp("rows"), "npy" if direct else "jsonl", token_rows)
    corpus = corpus_of(path, seq_len=seq_len)
    expected = []
    for row in token_rows:
        unpadded = np.trim_zeros(row)
        fits = len(unpadded) <= seq_len  # Then it runs as it is, and its first token is at position 0.
        expected += [token for token in unpadded[fits:] if token not in (PAD, BOS)]
    assert served(corpus.train) == sorted(expected)
    assert corpus.counts().get("tokens_padding", 0) == sum(row.count(PAD) for row in token_rows)
    assert all(1 <= len(sequence.ids) <= seq_len for sequence in everything(corpus.train))


def test_the_order_of_a_tensor_is_pinned(tmp_path, corpus_of):
    path = write_npy(tmp_path / "a.npy", [[BOS, 10 + row] for row in range(10)])
    order = [sequence.ids[1] - 10 for sequence in everything(corpus_of(path).train)]
    assert order == [2, 0, 4, 1, 6, 9, 5, 3, 7, 8]
    assert order != [sequence.ids[1] - 10 for sequence in everything(corpus_of(path, seed=50).train)]


def test_shards_are_read_as_one_table(tmp_path, corpus_of):
    np.save(tmp_path / "0.npy", np.array([[BOS, 5], [BOS, 6]], dtype=np.uint16))
    np.save(tmp_path / "1.npy", np.zeros((0, 2), dtype=np.uint16))
    np.save(tmp_path / "2.npy", np.array([[BOS, 7, 8]], dtype=">i4"))
    train = corpus_of(str(tmp_path / "*.npy")).train
    assert served(train) == [5, 6, 7, 8]
    for index in (-1, 3):
        with pytest.raises(IndexError):
            train.get(index)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npy", np.ones((2, 2, 2), int), r"shape \[2, 2, 2\]"),
        ("a.npy", np.ones((2, 2)), "holds float64"),
        ("a.npy", np.zeros((0, 4), dtype=int), "it is empty"),
        ("a.npy", np.zeros((3, 4), dtype=int), "no tokens to serve.*tokens_padding = 12"),
        ("a.npy", np.array([[1], "a"], dtype=object), "cannot be read"),
        ("a.pt", {"tokens": torch.ones(2, 2)}, "holds float32"),
        ("a.pt", torch.ones(2, 2, dtype=torch.bfloat16), "holds torch.bfloat16"),
        ("a.pt", fractions.Fraction(1, 2), "holds more than tensors"),
    ],
)
def test_a_bad_tensor_is_refused(tmp_path, corpus_of, name, content, cause):
    if name == "a.npy":
        np.save(tmp_path / name, content)
    else:
        torch.save(content, tmp_path / name)
    with pytest.raises(InputError, match=cause):
        corpus_of(str(tmp_path / name))


@pytest.mark.parametrize(("command", "also"), [("tokens", set()), ("parser", {"torch", "grpc"})])
def test_importing_a_command_loads_no_heavy_library(command, also):
    script = f"import sys, activation_server.commands.{command}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not ({"datasets", "transformers", "pyarrow"} | also) & set(loaded)
