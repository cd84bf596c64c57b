"""Data files that change under a reader, are very many, or hold a very long line."""

import gzip
import json
import os
import resource
import shutil
import time
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.torch
import torch

from activation_client import ServerError
from activation_server.errors import InputError
from activation_server.sources.documents import MAX_CHARACTERS
from activation_server.storage.local_file import LocalFile
from tests import tiny
from tests.rpc.calls import status
from tests.servers import eventually
from tests.sources.helpers import source_of
from tests.streams import batches
from tests.tokens.helpers import ids_of, plain, rows, write_jsonl, write_npy

STREAMED = ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.arrow", "a.txt.gz"]
INDEXED = ["a.npy", "a.pt", "a.safetensors", "saved_text", "saved_ids"]


def write(path, letters):
    """Rows of random `letters`, in the format that the name says. Returns the file that holds them."""
    texts = ["".join(row) for row in np.random.default_rng(0).choice(list(letters), (3000, 15))]
    ids = [[tiny.BOS, *ids_of(text)] for text in texts]
    table = pa.table({"text": texts})
    if path.name.startswith("saved"):
        datasets.Dataset.from_dict({"text": texts} if "text" in path.name else {"tokens": ids}).save_to_disk(path)
        return next(path.glob("*.arrow"))
    if path.suffix == ".npy":
        write_npy(path, ids)
    elif path.suffix == ".pt":
        torch.save(torch.tensor(ids), path)
    elif path.suffix == ".safetensors":
        safetensors.torch.save_file({"ids": torch.tensor(ids)}, path)
    elif path.suffix == ".jsonl":
        write_jsonl(path, table.to_pylist())
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=50)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, 50)
    else:
        lines = ["text", *texts] if path.suffix == ".csv" else texts
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)("\n".join(lines).encode()))
    return path


def overwrite(path, content):
    """In place, and with the old modification time, as `cp -p` may leave it."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "change", "streaming"),
    [
        *((name, change, True) for name in STREAMED for change in ("rewritten", "shortened")),
        *((name, change, None) for name in ["a.txt", "a.csv", *INDEXED] for change in ("rewritten", "shortened")),
    ],
)
def test_a_changed_file_gives_no_foreign_row_and_the_true_stream_once_put_back(
    name, change, streaming, tmp_path, corpus_of, small_steps, monkeypatch
):
    monkeypatch.setattr(LocalFile.open, "__defaults__", (512,))
    (tmp_path / "other").mkdir()
    file, foreign = write(tmp_path / name, "abcdefgh"), write(tmp_path / "other" / name, "ABCDEFGH").read_bytes()
    content = file.read_bytes()
    source = {"path": str(tmp_path / name), "streaming": streaming} | ({"sample_by": "line"} if "txt" in name else {})
    corpus = corpus_of(source)
    seen = [corpus.train.get(0).ids.tolist()]

    overwrite(file, foreign if change == "rewritten" else content[:100])
    with pytest.raises(InputError, match=rf"{file.name}' has changed since the server started"):
        while True:
            seen.append(corpus.train.get(len(seen)).ids.tolist())
    corpus.close()
    overwrite(file, content)

    true, again = (corpus_of(source, state_dir=tmp_path / state).train for state in ("fresh", "state"))
    expected = [true.get(index).ids.tolist() for index in range(len(seen) + 100)]
    assert seen == expected[: len(seen)]
    assert [again.get(index).ids.tolist() for index in range(len(expected))] == expected


def test_trainers_are_told_which_file_was_shortened_under_the_server(serve, connect, tmp_path):
    def harvest_rests():
        before = status(server.address).harvested_rows
        time.sleep(0.5)
        return status(server.address).harvested_rows == before

    path = write(tmp_path / "a.npy", "abc")
    server = serve(data=[str(path)], seq_len=16, norm_batches=1, window_bytes=1 << 16).ready()
    client = connect(server.address)
    client.next()
    eventually(harvest_rests)  # A file that is cut short in the middle of a read kills the server.

    os.truncate(path, 128)

    with pytest.raises(ServerError, match=r"a\.npy' has changed"):
        batches(client)
    assert server.wait() == 1 and "a.npy' has changed" in server.stderr


@pytest.mark.parametrize("digested", [False, True])
def test_a_write_right_after_the_first_sight_is_noticed(digested, tmp_path):
    path = tmp_path / "a"
    for _ in range(20):
        path.write_bytes(b"old")
        file = LocalFile(path, "data file")
        if digested:
            file.take_digest()
        overwrite(path, b"new")
        with pytest.raises(InputError, match="has changed"):
            file.read(0, 3)


def test_a_write_during_a_read_is_noticed(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    file = LocalFile(path, "data file")

    with pytest.raises(InputError, match="has changed"):
        file.unchanged(lambda: overwrite(path, b"new") or path.read_bytes())


def test_what_was_read_while_the_same_content_was_copied_over_a_file_is_not_used(tmp_path):
    path, contents = tmp_path / "a", [b"old", b"o"]
    path.write_bytes(b"old")
    file = LocalFile(path, "data file")
    file.take_digest()

    def read():
        if len(contents) == 2:
            overwrite(path, b"old")
        return contents.pop()

    with file.open() as stream:
        assert file.unchanged(read) == b"old"
        with pytest.raises(InputError, match="has changed"):
            stream.read()


def test_a_source_outlives_a_touch_or_an_identical_copy_but_not_its_removal(tmp_path, corpus_of):
    path = write(tmp_path / "a.npy", "abc")
    train = corpus_of(str(path)).train
    before = plain(train)

    path.touch()
    assert plain(train) == before
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    assert plain(train) == before
    path.unlink()
    with pytest.raises(InputError, match=r"a\.npy' has changed.*it is gone"):
        train.get(0)


def test_there_may_be_more_files_than_can_be_open(tmp_path, corpus_of):
    expected = [[tiny.BOS, 3 + number // 100, 3 + number % 100] for number in range(2000)]
    for number, row in enumerate(expected):
        write_npy(tmp_path / f"{number}.npy", [row])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert rows(corpus_of(str(tmp_path / "*.npy")).train) == expected
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[2:, 1::2], lambda t: t[:1].expand(3, 7)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16])
def test_rows_are_found_in_any_layout_of_a_tensor(view, dtype, tmp_path):
    tensor = view(torch.arange(35).reshape(5, 7).to(dtype))
    torch.save(tensor, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", tensor.numpy())
    np.save(tmp_path / "swapped.npy", tensor.numpy().astype(">i4"))

    for path in tmp_path.iterdir():
        table = source_of(path, tmp_path)
        assert [table.row(index).value.tolist() for index in range(table.size)] == tensor.tolist()


def _turns(number):
    turn = {"role": "user", "content": "é" * number or None, "flags": [True, None, False][: number % 4], "none": None}
    return [turn | {"score": number / 2}] * (number % 3)


_IDS = [None if number % 5 == 0 else list(range(number % 7)) for number in range(45)]
_TEXTS = [None if number % 4 == 0 else "ü" * (number % 6) for number in range(45)]
_COLUMNS = {
    "text": (_TEXTS, None),
    "large text": (_TEXTS, datasets.Value("large_string")),
    "text views": (_TEXTS, datasets.Value("string_view")),
    "ids": (_IDS, datasets.List(datasets.Value("uint16"))),
    "large ids": (_IDS, datasets.LargeList(datasets.Value("int32"))),
    "fixed ids": ([[number] * 3 for number in range(45)], datasets.List(datasets.Value("int64"), length=3)),
    "turns": ([_turns(number) for number in range(45)], None),
    "json turns": ([_turns(number) for number in range(45)], datasets.List(datasets.Json())),
}


@pytest.mark.parametrize("kind", _COLUMNS)
def test_saved_rows_are_those_that_datasets_reads(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "DEFAULT_MAX_BATCH_SIZE", 11)
    values, feature = _COLUMNS[kind]
    features = feature and datasets.Features({"id": datasets.Value("int8"), "content": feature})
    datasets.Dataset.from_dict({"id": range(45), "content": values}, features).save_to_disk(tmp_path, num_shards=2)

    table = source_of(tmp_path, tmp_path)

    found = [table.row(index).value for index in range(table.size)]
    expected = [row["content"] or None for row in datasets.load_from_disk(tmp_path)]
    if "turns" in kind:  # A null field of a message is an absent one.
        expected = [
            row and [{key: cell for key, cell in turn.items() if cell is not None} for turn in row] for row in expected
        ]
    assert [value.tolist() if isinstance(value, np.ndarray) else value for value in found] == expected


@pytest.mark.parametrize(
    ("name", "start", "keys"),
    [
        *(("a.txt.gz", b"short\n", {"sample_by": each}) for each in ("line", "paragraph", "document")),
        ("a.jsonl.gz", b'{"text": "a"}\n{"text": "', {}),
        ("a.json.gz", b'[{"text": "a"}, {"text": "', {}),
        ("a.csv.gz", b"text\n", {}),
    ],
    ids=str,
)
def test_a_huge_record_is_refused_before_it_is_read_whole(name, start, keys, tmp_path, corpus_of):
    path = tmp_path / name
    path.write_bytes(gzip.compress(start) + gzip.compress(b"word " * 200_000) * 400)
    corpus_of("python:docs").close()  # Whatever is imported on first use is not the line's doing.

    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"\.gz', (line 2|row 1|read with).* 32,000,000 characters"):
            corpus_of({"path": str(path), **keys})
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "chat.jsonl"])
def test_the_limit_on_a_document_holds_in_every_format(name, tmp_path, chat, corpus_of):
    path, text = tmp_path / name, "x" * (MAX_CHARACTERS + 1)
    if name == "a.parquet":
        pyarrow.parquet.write_table(pa.table({"text": [text]}), path)
    elif name == "a.csv":
        path.write_text(f"text\n{text}")
    else:
        write_jsonl(path, [{"text": text} if name == "a.jsonl" else {"messages": [{"role": "user", "content": text}]}])

    with pytest.raises(InputError, match=rf"{name}', (line|row) \d, has a document of more than 32,000,000"):
        corpus_of(str(path), models=(chat,))


def test_the_limit_is_on_a_document_and_not_on_a_line_of_json(tmp_path, corpus_of):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"text": "a", "other": "x" * MAX_CHARACTERS}]))

    assert rows(corpus_of(str(path)).train) == [[tiny.BOS, *ids_of("a"), tiny.EOS]]
