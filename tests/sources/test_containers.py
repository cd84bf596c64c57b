"""Token ids give the same sequences in whatever they were saved."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
import safetensors.numpy
import torch

from activation_server.config.loading import validate
from activation_server.errors import InputError
from activation_server.sources import tensor_files
from activation_server.tokens.token_rows import TokenRows
from tests.tiny import BOS
from tests.tokens.helpers import other_tokenizer, plain, rows, sae_lens_json, save_weightless, served, write_npy

FLAT = np.arange(10, 20)
ROWS = [[BOS, 5, 6, 7], [BOS, 8], [BOS, 9, 10]]
IDS = np.array([[BOS, 5, 6, 7], [99, 99, BOS, 8], [BOS, 9, 10, 99]])
MASK = (IDS != 99).astype(np.int64)
PADDED = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS + 1}


def save(path, content):
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".npz":
        (np.savez_compressed if path.stem == "compressed" else np.savez)(path, **content)
    elif path.suffix == ".safetensors":
        safetensors.numpy.save_file(content, path)
    else:
        torch.save(content, path)
    return str(path)


def llmc(magic, version, ids):
    return np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + ids.tobytes()


def name_only(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.npy", FLAT, {}),
        ("a.npy", np.array([BOS, *FLAT], np.uint64), {}),
        ("a.pt", torch.tensor(FLAT).repeat_interleave(2)[::2], {}),
        ("a.pth", {"tokens": FLAT.tolist()}, {}),
        ("torch.bin", torch.tensor(FLAT), {}),
        ("a.npz", {"arr_0": FLAT}, {}),
        ("a.safetensors", {"ids": FLAT.astype(np.uint16)}, {}),
        ("a.bin", FLAT.astype("<u2").tobytes(), {"dtype": "uint16"}),
        ("memmap.npy", FLAT.astype("<u4").tobytes(), {"dtype": "uint32"}),
        ("a.tokens", FLAT.astype("<i8").tobytes(), {"dtype": "int64"}),
        ("gpt2.bin", llmc(20240520, 1, FLAT.astype("<u2")), {}),
        ("llama.bin", llmc(20240801, 7, FLAT.astype("<u4")), {"dtype": "uint32"}),
    ],
    ids=name_only,
)
def test_a_flat_corpus_is_divided_like_one_long_row(tmp_path, corpus_of, name, content, keys):
    train = corpus_of({"path": save(tmp_path / name, content), **keys}, seq_len=5).train

    assert rows(train) == [[BOS, 10, 11, 12, 13], [BOS, 14, 15, 16, 17], [BOS, 18, 19]]
    assert served(train) == FLAT.tolist() and isinstance(train, TokenRows)


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.pt", {name: torch.tensor(array) for name, array in PADDED.items()}, {}),
        ("a.pt", {"input_ids": IDS.tolist(), "attention_mask": MASK.tolist()}, {}),
        ("a.pt", [torch.tensor(row) for row in ROWS], {}),
        ("a.pt", [torch.tensor([row]) for row in ROWS], {}),
        ("a.pt", [{"input_ids": torch.tensor(row), "attention_mask": torch.tensor(row != 99)} for row in IDS], {}),
        ("a.pt", ROWS, {}),
        ("a.npz", PADDED | {"input_ids": np.asfortranarray(IDS)}, {}),
        ("compressed.npz", PADDED, {}),
        ("a.npz", {"x": IDS, "y": IDS + 1, "attention_mask": MASK}, {"column": "x"}),
        ("a.safetensors", PADDED | {"attention_mask": MASK == 1, "scores": np.ones(3, np.float16)}, {}),
    ],
    ids=name_only,
)
def test_rows_in_any_container_come_in_the_order_of_a_plain_array(tmp_path, corpus_of, name, content, keys):
    train = corpus_of({"path": save(tmp_path / name, content), **keys}).train

    assert rows(train) == ROWS
    assert plain(train) == plain(corpus_of(write_npy(tmp_path / "b.npy", [[*r, 0, 0][:4] for r in ROWS])).train)


@pytest.mark.parametrize(
    ("name", "content", "keys", "cause"),
    [
        ("a.bin", FLAT.astype("<u2").tobytes(), {}, 'no header.*dtype = "uint16"'),
        ("a.bin", FLAT.astype("<u2").tobytes(), {"format": "text"}, "for bare ids set dtype"),
        ("a.bin", FLAT.astype("<u4").tobytes(), {"dtype": "uint16"}, "wider type"),
        ("a.bin", b"abc", {"dtype": "uint16"}, "no whole number"),
        ("a.bin", b"", {"dtype": "uint16"}, "no tokens to serve"),
        ("a.bin", llmc(20240520, 1, FLAT.astype("<u2"))[:-2], {}, "the 10 ids that its header says"),
        ("a.bin.gz", gzip.compress(b"abcd"), {"dtype": "uint16"}, "Decompress"),
        ("a.npy", FLAT, {"dtype": "uint16"}, "dtype would have no effect"),
        ("a.npy", FLAT, {"column": "ids"}, "column would have no effect"),
        ("a.npz", {"x": IDS, "y": IDS}, {}, r"\['x', 'y'\].*Set column"),
        ("a.npz", PADDED | {"attention_mask": MASK[:2]}, {}, r"attention_mask of shape \[2, 4\]"),
        ("compressed.npz", {"x": np.arange(1000)}, {}, "held in memory.*numpy.savez"),
        ("a.npz", b"PK\x03\x04 and no more", {}, "cannot be read"),
        ("a.safetensors", safetensors.numpy.save(PADDED)[:-1], {}, "cannot be read"),
        ("a.pt", (torch.tensor(IDS), torch.tensor(MASK)), {}, "ids and their mask"),
        ("a.pt", ["some", "text"], {}, "holds a str"),
    ],
    ids=name_only,
)
def test_a_container_that_would_be_misread_is_refused(tmp_path, corpus_of, monkeypatch, name, content, keys, cause):
    monkeypatch.setattr(tensor_files, "UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match=cause):
        corpus_of({"path": save(tmp_path / name, content), **keys})


def test_an_array_that_may_mark_padding_is_not_ignored_unless_column_says_so(tmp_path, corpus_of):
    path = save(tmp_path / "a.npz", {"tokens": IDS, "lengths": MASK.sum(1)})

    with pytest.raises(InputError, match=r'\[.lengths.\] beside.*set column = "tokens"'):
        corpus_of(path)
    assert rows(corpus_of({"path": path, "column": "tokens"}).train) == sorted(IDS.tolist())


def test_dtype_is_in_the_fingerprint_and_is_not_the_models(tmp_path, corpus_of):
    path = save(tmp_path / "a.bin", FLAT.astype("<u2").tobytes())

    assert corpus_of({"path": path, "dtype": "uint16"}).fingerprint["data[0].dtype"] == "uint16"
    with pytest.raises(InputError, match="above the first"):
        validate({"models": ["a"], "hook_point": "b", "data": [{"path": path, "dtype": "bfloat16"}]})


@pytest.mark.parametrize("name", ["a.arrow", "a.feather", "stream.arrow", "stream.arrow.zst"])
def test_arrow_files_and_streams_are_read(tmp_path, corpus_of, name):
    table = pa.table({"input_ids": ROWS})
    if name.startswith("stream"):
        with pa.output_stream(tmp_path / name) as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
    else:
        pyarrow.feather.write_feather(table, tmp_path / name, chunksize=2)

    assert rows(corpus_of(str(tmp_path / name)).train) == ROWS


@pytest.mark.parametrize("pattern", ["", "*.arrow"])
def test_the_tokenizer_that_saelens_names_is_checked(tmp_path, base, chat, corpus_of, pattern):
    import datasets

    datasets.Dataset.from_dict({"input_ids": ROWS}).save_to_disk(folder := tmp_path / "ids")
    path = str(folder / pattern)
    unnamed = corpus_of(path).fingerprint

    (folder / "sae_lens.json").write_text(sae_lens_json(chat))
    assert corpus_of(path).fingerprint == unnamed
    (folder / "sae_lens.json").write_text(sae_lens_json(save_weightless(tmp_path / "other", other_tokenizer())))
    with pytest.raises(InputError, match=r"sae_lens\.json.*whose vocabulary is not.*set tokenizer"):
        corpus_of(path)
    assert corpus_of({"path": path, "tokenizer": base}).fingerprint == unnamed
