"""Paths, the fingerprint, and look-alikes of the data sets that people bring."""

import json
import os
import shutil
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from activation_server.errors import InputError
from activation_server.sources import identity
from tests.tiny import BOS, EOS
from tests.tokens.helpers import ids_of, numbered, plain, rows, served, tokens_of, write_npy, write_texts


def write_parquet(path, columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=4)
    return str(path)


@pytest.mark.parametrize("saved", [False, True], ids=["parquet", "save_to_disk"])
@pytest.mark.parametrize(
    ("column", "dtype", "width", "first", "between"),
    [
        pytest.param("input_ids", np.int32, 1024, BOS, 9, id="pile-lmsys-mix"),
        pytest.param("tokens", np.int64, 1024, BOS, EOS, id="c4-tokenized"),
        pytest.param("input_ids", np.int32, 1024, 9, EOS, id="apollo"),
        pytest.param("input_ids", np.int32, 8192, BOS, BOS, id="openwebtext-gemma"),
    ],
)
def test_tokenized_sets_give_all_but_position_0_and_bos(
    tmp_path, corpus_of, saved, column, dtype, width, first, between
):
    import datasets

    table = np.random.default_rng(0).integers(3, 259, (10, width)).astype(dtype)
    table[:, 0], table[:, 300::300] = first, between
    if saved:
        path = str(tmp_path / "saved")
        datasets.Dataset.from_dict({column: table}).with_format("torch").save_to_disk(path, num_shards=2)
    else:
        path = write_parquet(tmp_path / "a.parquet", {column: list(table)})
    train = corpus_of(path, seq_len=1024).train
    assert served(train) == sorted(table[:, 1:][table[:, 1:] != BOS].tolist())
    assert train.count(1000) == (10 if width == 1024 else 90)
    assert {row[0] for row in rows(train)} == {first}


@pytest.mark.parametrize("column", ["conversation", "messages"], ids=["lmsys", "tulu"])
@pytest.mark.parametrize("saved", [False, True], ids=["parquet", "save_to_disk"])
def test_chat_sets_go_through_the_template(tmp_path, chat, corpus_of, column, saved):
    import datasets

    turns = [[{"content": str(row), "role": "user"}, {"content": "ok", "role": "assistant"}] for row in range(9)]
    columns = {"conversation_id": list("abcdefghi"), column: turns, "turn": [1] * 9}
    path = write_parquet(tmp_path / "a.parquet", columns)
    if saved:
        datasets.DatasetDict(train=datasets.Dataset.from_dict(columns)).save_to_disk(path := str(tmp_path / "saved"))
    expected = [[BOS, *ids_of(f"[user]{row}"), EOS, *ids_of("[assistant]ok"), EOS] for row in range(9)]
    assert rows(corpus_of(path, models=[chat], seq_len=64).train) == expected


@pytest.mark.parametrize("like", ["fineweb", "pile"])
def test_sharded_web_text_is_served_once(tmp_path, corpus_of, small_steps, like):
    texts = numbered(90)
    (folder := tmp_path / "web" / "data").mkdir(parents=True)
    (folder.parent / "README.md").write_text("not data")
    for shard in range(3):
        part = texts[shard::3]
        if like == "fineweb":
            write_parquet(folder / f"{shard}.parquet", {"text": part, "url": part, "token_count": [1] * 30})
        else:
            lines = "".join(json.dumps({"text": text, "meta": {"pile_set_name": "x"}}) + "\n" for text in part)
            (folder / f"{shard}.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
    assert served(corpus_of(str(folder.parent)).train) == tokens_of(texts)


def test_ragged_saved_rows_and_loose_arrow_files_are_read(tmp_path, corpus_of):
    import datasets

    datasets.Dataset.from_dict({"tokens": [[BOS, 5], None, [BOS, 6, 7, 8, 9]]}).save_to_disk(tmp_path / "saved")
    for path in ("saved", "saved/*.arrow"):
        assert rows(corpus_of(str(tmp_path / path), seq_len=4).train) == [[BOS, 5], [BOS, 6, 7, 8], [BOS, 9]]


def test_a_folder_with_splits_trains_only_on_train(tmp_path, corpus_of):
    (folder := tmp_path / "set").mkdir()
    for name, text in {"train-0": "a", "train-1": "b", "test": "c", "validation": "d"}.items():
        write_texts(folder / f"{name}.jsonl", [text])
    assert served(corpus_of(str(folder)).train) == tokens_of("ab")
    assert served(corpus_of({"path": str(folder), "split": "test"}).train) == tokens_of("c")
    assert served(corpus_of(str(folder / "*")).train) == tokens_of("abcd")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("missing.jsonl", "does not exist"),
        ("./missing", "does not exist"),
        ("none/*.txt", "has no data files"),
        ("empty", "has no data files"),
        ("mixed", "several formats"),
        ("pipe.txt", "cannot be read twice"),
        ("python:poems", "is not built in"),
        ({"path": "mixed/a.txt", "separator": ";"}, "separator would have no effect"),
        ({"path": "mixed/a.txt", "revision": "v1"}, "revision would have no effect"),
        ({"path": "mixed/b.jsonl", "column": "body"}, r"columns \['text'\], but no column 'body'"),
        ({"path": "mixed", "split": "test"}, "no files for split 'test'"),
        ({"path": "mixed/a.txt", "repeat": True}, 'epochs = "forever"'),
    ],
)
def test_a_bad_source_is_refused(tmp_path, monkeypatch, corpus_of, source, cause):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    os.mkdir("mixed")
    os.mkfifo("pipe.txt")
    (tmp_path / "mixed/a.txt").write_text("a")
    write_texts(tmp_path / "mixed/b.jsonl", ["b"])
    with pytest.raises(InputError, match=cause):
        corpus_of(source)


def test_a_dropped_id_must_exist(tmp_path, corpus_of):
    with pytest.raises(InputError, match="drop_token_ids lists 259"):
        corpus_of(write_texts(tmp_path / "a.jsonl", ["a"]), drop_token_ids=[259])


def test_without_datasets_a_hub_set_says_what_to_install(corpus_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        corpus_of("someone/corpus")


def test_the_fingerprint_ignores_paths_and_what_later_stages_decide(tmp_path, corpus_of):
    first = corpus_of(write_texts(tmp_path / "a.jsonl", numbered(9)))
    moved = str(shutil.copyfile(tmp_path / "a.jsonl", tmp_path / "moved.jsonl"))
    second = corpus_of(moved, batch_size=7, buffer_mult=3, epochs="forever", model_batch_size=9, device="cpu")
    assert second.fingerprint == first.fingerprint == json.loads(json.dumps(first.fingerprint))
    assert plain(second.train) == plain(first.train)
    assert second.train.get(0).source == moved


def test_the_fingerprint_names_what_changed(tmp_path, base, chat, corpus_of):
    path = write_texts(tmp_path / "a.jsonl", numbered(9))
    before = corpus_of(path).fingerprint

    def changed(source=path, **keys):
        after = corpus_of(source, **keys).fingerprint
        return [name for name in after if after[name] != before.get(name)]

    for name, value in {
        "seq_len": 9,
        "seed": 1,
        "skip_positions": 2,
        "drop_token_ids": [5],
        "validation_rows": 3,
    }.items():
        assert changed(**{name: value}) == [name]
    assert changed(models=[base, chat]) == ["chat_template"]
    assert changed({"path": path, "weight": 2}) == ["data[0].weight"]
    assert changed({"path": path, "column": "text"}) == ["data[0].column"]
    assert changed(write_texts(tmp_path / "a.jsonl", numbered(9, "Doc"))) == ["data[0].content", "data[0].digest"]


def test_a_change_to_any_shard_of_a_large_corpus_is_noticed(tmp_path, corpus_of, monkeypatch):
    monkeypatch.setattr(identity, "_WHOLLY_SAMPLED_BYTES", 0)
    for shard in range(9):
        write_npy(tmp_path / f"{shard}.npy", [[BOS, 5]])
    contents = set()
    for shard in range(9):
        write_npy(tmp_path / f"{shard}.npy", [[BOS, 6]])
        contents.add(corpus_of(str(tmp_path / "*.npy")).fingerprint["data[0].content"])
    assert len(contents) == 9
