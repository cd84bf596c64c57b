"""A local source that is larger than the document buffer is mixed as a whole, and known by all of its bytes."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet
import pytest

from activation_server.errors import InputError
from activation_server.sources import block_index, files, identity, local
from activation_server.sources.documents import START
from activation_server.sources.formats import DataFile
from activation_server.storage.local_file import LocalFile
from tests.sources.helpers import source_of, values, write_documents
from tests.tiny import BOS
from tests.tokens.helpers import ids_of, numbered, plain, served, tokens_of, write_jsonl, write_npy

NAMES = ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.csv.zst", "a.txt", "a.txt.gz", "a.parquet", "a.feather"]
TEXTS = [f'{"abcd"[number // 150]}{number} "é",\nand' + " so on" * (number % 5) for number in range(600)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(files, "BUFFER_DOCUMENTS", 200)
    monkeypatch.setattr(block_index, "BLOCK_BYTES", 64)


@pytest.fixture
def opened(tmp_path, small_blocks):
    def opened(name, texts=TEXTS, **keys):
        if not (tmp_path / name).exists():
            write_documents(tmp_path / name, texts)
        return source_of(
            tmp_path / name, tmp_path / "state", **keys, **{"sample_by": "paragraph"} if "txt" in name else {}
        )

    return opened


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_each_document_once_and_every_topic_from_the_start(opened, tmp_path, name):
    documents = opened(name)
    order = list(documents.shuffled(7, START))
    found = values(documents)

    assert sorted(found) == sorted(TEXTS) and found != values(documents, key=8)
    assert min(Counter(text[0] for text in found[:200])[topic] for topic in "abcd") > 25
    assert {text[0] for text in values(opened(name, streaming=True))[:150]} == {"a", "b"}
    for place in (0, 199, 200, 333, len(order) - 1):
        assert list(opened(name).shuffled(7, order[place][1])) == order[place + 1 :]
    [copy] = (tmp_path / "state").glob("blocks/*/copy")
    assert (copy.stat().st_size == 0) == (name in ("a.jsonl", "a.csv", "a.txt"))


@pytest.mark.parametrize("name", NAMES)
def test_a_document_in_a_block_has_its_own_line_or_row(opened, name):
    def places(documents):
        return {document.value: document.where for document, _ in documents.shuffled(0, START)}

    assert places(opened(name)) == places(opened(name, streaming=True))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
@pytest.mark.parametrize("kind", ["conversations", "ids"])
def test_blocks_keep_every_column_that_a_record_is_read_by(opened, tmp_path, name, kind):
    records = [
        {"messages": [{"role": "user", "content": text}], "system": f"s{number}", "tools": json.dumps([{"name": "f"}])}
        if kind == "conversations"
        else {"input_ids": [number, 5, 6], "attention_mask": [1, 1, 0]}
        for number, text in enumerate(TEXTS[:250])
    ]
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / name)
    else:
        write_jsonl(tmp_path / name, records)

    mixed, streamed = (
        sorted(repr(each) for each, _ in opened(name, streaming=key).shuffled(0, START)) for key in (None, True)
    )

    assert mixed == streamed and len(set(mixed)) == 250 and opened(name).resolved == {"streaming": False}


def test_compression_does_not_change_the_order(opened):
    assert values(opened("a.jsonl")) == values(opened("a.jsonl.gz"))


def test_a_sorted_corpus_gives_each_quarter_its_share_in_the_first_sequences_and_in_validation(tmp_path, corpus_of):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"text": "{"wxyz"[number // 10_000] * 995}{number:05}"}}\n' for number in range(40_000)))
    corpus = corpus_of(str(path), seq_len=256, validation_rows=1500 * 255)

    assert corpus.fingerprint["data[0].streaming"] is False
    for sequences in (corpus.train, corpus.validation):
        counts = Counter(token for index in range(1500) for token in sequences.get(index).ids.tolist())
        assert [counts[token] / counts.total() for token in ids_of("wxyz")] == pytest.approx([0.25] * 4, abs=0.06)


def test_a_source_that_fits_the_buffer_has_the_order_of_a_streamed_one(opened, tmp_path):
    whole, streamed = opened("a.jsonl", TEXTS[:200]), opened("a.jsonl", streaming=True)

    assert values(whole) == values(streamed) and whole.resolved == {}
    assert not (tmp_path / "state" / "blocks").exists()


def test_running_text_loses_no_word_between_blocks(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(files, "BUFFER_BYTES", 1000)
    text = "\r\n".join(numbered(500, "wörd ") + [""] * 3 + numbered(500))
    (tmp_path / "a.txt").write_bytes(text.encode("utf-8-sig"))

    pieces = values(source_of(tmp_path / "a.txt", tmp_path / "state"))

    assert len(pieces) > 100 and sorted("\n".join(pieces).split("\n")) == sorted(filter(None, text.split("\r\n")))


def test_a_restart_reads_no_file_whole(opened, monkeypatch):
    monkeypatch.setattr(identity, "QUICK_BYTES", 0)
    expected = values(opened("a.jsonl.gz"))
    for owner, reader in ((DataFile, "cut"), (DataFile, "read"), (LocalFile, "take_digest"), (identity, "_sample")):
        monkeypatch.delattr(owner, reader)

    assert values(opened("a.jsonl.gz")) == expected


def test_shards_that_start_together_cut_the_files_once(opened, tmp_path, monkeypatch):
    write_documents(tmp_path / "a.parquet", TEXTS)
    cuts, cut = [], DataFile.cut
    monkeypatch.setattr(DataFile, "cut", lambda *arguments: cuts.append(1) or cut(*arguments))

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: values(opened("a.parquet")), range(3))

    assert others == [first, first] and len(cuts) == 1


@pytest.mark.parametrize("part", ["index", "copy"])
def test_damaged_or_cleared_blocks_never_change_the_stream(opened, tmp_path, part):
    running = opened("a.jsonl.gz")
    expected = values(running)
    shutil.rmtree(tmp_path / "state")
    assert values(opened("a.jsonl.gz")) == values(running) == expected
    [path] = (tmp_path / "state").glob(f"blocks/*/{part}")

    os.truncate(path, 280)
    assert values(opened("a.jsonl.gz")) == expected

    with path.open("r+b") as file:
        file.seek(60)
        file.write(b"!")
    with pytest.raises(InputError, match=r"is not as it was noted.*Start again"):
        values(opened("a.jsonl.gz"))
    assert values(opened("a.jsonl.gz")) == expected


@pytest.mark.parametrize("limit", [10, 10_000], ids=["as stored", "once decompressed"])
def test_too_large_a_copy_is_refused_and_leaves_nothing(opened, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(block_index, "MAX_COPY_BYTES", limit)

    with pytest.raises(InputError, match="set streaming = true"):
        opened("a.jsonl.gz")
    assert not list(tmp_path.glob("state/blocks/*/copy"))
    assert sorted(values(opened("a.jsonl.gz", streaming=True))) == sorted(values(opened("a.jsonl"))) == sorted(TEXTS)


def test_a_copy_may_take_half_of_the_free_space(opened, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=20_480))

    with pytest.raises(InputError, match=r"10\.0 KiB, which is half of the free space.*streaming = true"):
        opened("a.parquet")


@pytest.fixture
def unsampled(monkeypatch):
    """The sample is a file's first and last 8 bytes, as in a file far over 16 MiB."""
    for name, value in {"_BLOCKS": 2, "_BLOCK_BYTES": 8, "QUICK_BYTES": 0}.items():
        monkeypatch.setattr(identity, name, value)


def edit_in_place(path, old, new):
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("streaming", [None, True])
def test_a_word_that_is_redacted_is_never_served_from_the_token_log(tmp_path, corpus_of, unsampled, streaming):
    source = {"path": write_documents(tmp_path / "a.jsonl", ["a", "secret", "b"]), "streaming": streaming}
    before = corpus_of(source)
    plain(before.train)

    edit_in_place(tmp_path / "a.jsonl", b"secret", b"XXXXXX")
    after = corpus_of(source)

    assert served(after.train) == tokens_of(["a", "XXXXXX", "b"]) and after.cache_name != before.cache_name
    changed = {name for name, value in after.fingerprint.items() if before.fingerprint[name] != value}
    assert changed == (set() if streaming else {"data[0].digest"})


def test_a_token_file_is_known_by_all_of_its_bytes_up_to_a_size(tmp_path, corpus_of, unsampled, monkeypatch):
    path = write_npy(tmp_path / "a.npy", [[BOS, 77, 5]])
    before = corpus_of(path)
    edit_in_place(tmp_path / "a.npy", bytes([77, 0, 0]), bytes([78, 0, 0]))
    after = corpus_of(path).fingerprint
    monkeypatch.setattr(local, "MAX_DIGESTED_TABLE_BYTES", 10)
    monkeypatch.delattr(LocalFile, "take_digest")

    assert after.pop("data[0].digest") != before.fingerprint["data[0].digest"]
    assert corpus_of(path).fingerprint == after


def test_only_a_changed_file_is_digested_again(tmp_path, unsampled, monkeypatch):
    for name in "abc":
        write_documents(tmp_path / f"{name}.jsonl", [name])
    before = source_of(tmp_path / "*.jsonl", tmp_path / "state").identity
    digested, take = [], LocalFile.take_digest
    monkeypatch.setattr(LocalFile, "take_digest", lambda file, bar: digested.append(file.path.name) or take(file, bar))

    (tmp_path / "b.jsonl").touch()

    assert source_of(tmp_path / "*.jsonl", tmp_path / "state").identity == before and digested == ["b.jsonl"]
