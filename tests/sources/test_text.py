import bz2
import gzip
import json
import lzma
import sys

import pytest
import zstandard

from activation_server.errors import InputError
from activation_server.sources.demo import demo_sources
from tests.tiny import BOS, EOS, byte_tokenizer
from tests.tokens.helpers import (
    ids_of,
    numbered,
    plain,
    rows,
    save_weightless,
    served,
    tokens_of,
    write_jsonl,
    write_texts,
)

TEXTS = ["NA", "007", "2020-01-01", "one, two; three"]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
CSV = 'id,text\n1,NA\n2,007\n3,2020-01-01\n4,"one, two; three"\n'
LINES = "\n".join(TEXTS)
ZSTD = zstandard.ZstdCompressor().compress


def test_empty_documents_are_skipped_and_counted(tmp_path, corpus_of):
    corpus = corpus_of(write_texts(tmp_path / "a.jsonl", ["", "a", None, "a normal one"]))
    assert served(corpus.train) == tokens_of(["a", "a normal one"])
    assert corpus.counts()["documents_empty"] == 2
    with pytest.raises(InputError, match=r"no tokens to serve \(documents_empty = 3\)"):
        corpus_of(write_texts(tmp_path / "b.jsonl", ["", None, " "]))


def test_half_a_surrogate_pair_is_skipped_and_counted(tmp_path, corpus_of):
    corpus = corpus_of(write_texts(tmp_path / "a.jsonl", ["\ud83d", "fine"]))
    assert served(corpus.train) == tokens_of(["fine"])
    assert corpus.counts()["documents_not_unicode"] == 1


def test_a_document_of_a_million_tokens_is_served_whole(tmp_path, corpus_of):
    text = "0123456789" * 100_000
    train = corpus_of(write_texts(tmp_path / "a.jsonl", [text]), seq_len=128).train
    assert train.count(10**9) == 7875  # 1,000,001 / 127, rounded up
    assert served(train) == tokens_of([text])


def test_packing_fills_every_sequence_but_one_and_loses_nothing(tmp_path, corpus_of, small_steps):
    texts = numbered(200)
    train = corpus_of(write_texts(tmp_path / "a.jsonl", texts)).train
    assert served(train) == tokens_of(texts)
    assert sum(len(row) < 16 for row in rows(train)) <= 1
    assert all(row[0] == BOS and row.count(BOS) == 1 for row in rows(train))


def test_a_separator_that_is_bos_is_not_served_or_doubled(tmp_path, corpus_of):
    model = save_weightless(tmp_path / "model", byte_tokenizer(eos_token="<bos>"))
    texts = numbered(50)
    train = corpus_of(write_texts(tmp_path / "a.jsonl", texts), models=[model], seq_len=5).train
    assert served(train) == sorted(ids_of("".join(texts)))
    assert all(row[:2] != [BOS, BOS] for row in rows(train))


def test_the_order_of_streamed_text_is_pinned(tmp_path, corpus_of):
    for name, letters in {"a": "abcd", "b": "efgh", "c": "ijkl"}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(letters))
    train = corpus_of({"path": str(tmp_path / "*.txt"), "sample_by": "line"}, seq_len=7).train
    assert [ids[1::2] for ids, _ in plain(train)] == [ids_of(letters) for letters in ["gch", "kbl", "efj", "aid"]]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + JSONL.replace("\n", "\r\n\r\n").encode(), {}),
        ("a.jsonl", JSONL.replace("text", "Text").encode() + b'{"id": 5}', {}),
        ("a[1].jsonl", JSONL.replace("text", "body").encode(), {"column": "body"}),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode(), {}),
        ("a.json.gz", gzip.compress(JSONL.encode(), mtime=0), {}),
        ("a.jsonl.zst", ZSTD(JSONL[:20].encode()) + ZSTD(JSONL[20:].encode()), {}),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode()), {}),
        ("a.jsonl.xz", lzma.compress(JSONL.encode()), {}),
        ("a.csv", CSV.encode(), {}),
        ("A.CSV", ("\n" + CSV.replace("text", " TEXT") + ",\n\n").replace("\n", "\r\n").encode("utf-8-sig"), {}),
        ("a.csv", b'id;text\n1;NA\n2;007\n3;2020-01-01\n4;"one, two; three"', {"separator": ";"}),
        ("a.csv", b'id, text\n1, NA\n2, 007\n3, 2020-01-01\n4, "one, two; three"', {}),
        ("a.tsv", ("text\n" + LINES).encode(), {}),
        ("a.txt", LINES.replace("\n", "\r\n \r\n").encode("utf-8-sig"), {"sample_by": "line"}),
        ("a.list", LINES.encode(), {"format": "text", "sample_by": "line"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_clean_files_sequences(tmp_path, corpus_of, name, content, keys):
    (tmp_path / name).write_bytes(content)
    train = corpus_of({"path": str(tmp_path / name), **keys}).train
    assert served(train) == tokens_of(TEXTS)
    assert plain(train) == plain(corpus_of(write_texts(tmp_path / "clean.jsonl", TEXTS)).train)


def test_blank_lines_do_not_change_the_order_of_a_long_file(tmp_path, corpus_of, small_steps):
    (tmp_path / "a.txt").write_text("\n".join(numbered(68)))
    (tmp_path / "b.txt").write_text("\n\n".join(numbered(68)) + "\n\n\n")
    keys = {"sample_by": "line", "streaming": True}
    clean, spaced = (corpus_of({"path": str(tmp_path / name), **keys}) for name in ("a.txt", "b.txt"))
    assert plain(clean.train) == plain(spaced.train)


@pytest.mark.parametrize(
    ("sample_by", "documents"), [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("document", ["a\nb\n\nc"])]
)
def test_sample_by_says_what_a_document_is(tmp_path, base, vocabulary_of, corpus_of, sample_by, documents):
    (tmp_path / "a.txt").write_bytes(b"a\r\nb\r\n\r\nc\r\n")
    [row] = rows(corpus_of({"path": str(tmp_path / "a.txt"), "sample_by": sample_by}).train)
    assert sorted(vocabulary_of(base).decode(row[1:-1]).split("<eos>")) == documents


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "it is empty"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.docx", b"x", "set format"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2, is not valid JSON"),
        ("a.jsonl", b'"a"', "line 1, is 'a', not an object"),
        ("a.jsonl", b'{"body": "a", "id": 1}', r"\['body', 'id'\], and none has a usual name"),
        ("a.jsonl", b'{"text": "a", "input_ids": [5]}', r"any of \['text', 'input_ids'\]"),
        ("a.jsonl", b'{"text": 7}', "has 7 in column 'text'"),
        ("a.jsonl", b'{"tokens": ["a", "b"]}', "not text, a list of whole token ids"),
        ("a.jsonl", b'{"tokens": [2, 5.5]}', "not text, a list of whole token ids"),
        ("a.jsonl", b'{"tokens": [2, 5], "attention_mask": [1]}', "attention_mask is not as many"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "ended before"),
        ("a.jsonl.zst", ZSTD(JSONL.encode()) + ZSTD(JSONL.encode())[:-9], "Truncated"),
        ("a.csv", b"id;text\n1;a\n", r"\['id;text'\].*separator"),
        ("a.csv", b"My export\nid,text\n1,a\n", r"\['My export'\].*no title above"),
        ("a.csv", b"text\none, two\n", "line 2, has 2 fields, but the header has 1"),
        ("a.csv", b'text\n"never closed\nmore\n', "not valid CSV"),
        ("a.csv", b'input_ids\n"[2, 5]"\n', "where a list belongs"),
        ("a.parquet", b"not parquet", "cannot be read as parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, corpus_of, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        corpus_of(str(tmp_path / name))
    assert name in str(caught.value)
    assert str(caught.value).isprintable()


def test_conversations_are_not_packed_and_their_template_tokens_are_served(tmp_path, base, chat, corpus_of):
    turns = [("user", "hi"), ("system", "no"), ("user", "a long question")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": r, "content": c}]} for r, c in turns])
    corpus = corpus_of(path, models=[base, chat])
    expected = [[*ids_of("[user]hi"), EOS], ids_of("[user]a long qu"), [*ids_of("estion"), EOS]]
    assert sorted(plain(corpus.train)) == sorted(([BOS, *ids], [False] + [True] * len(ids)) for ids in expected)
    assert corpus.counts()["documents_rejected_by_template"] == 1
    with pytest.raises(InputError, match="none of the models has a chat template"):
        corpus_of(path)


def test_bos_and_pad_are_served_where_the_template_marks_turns_with_them(tmp_path, corpus_of):
    template = "{% for message in messages %}<bos>{{ message.content }}<pad>{% endfor %}"
    model = save_weightless(tmp_path / "model", byte_tokenizer(chat_template=template))
    ids = [BOS, *ids_of("a"), 0, BOS, *ids_of("b"), 0]
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for record in ({"messages": turns}, {"input_ids": [*ids, 0, 0]}):
        corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", [record]), models=[model])
        assert plain(corpus.train) == [(ids, [False] + [True] * 5)]


def test_a_source_of_only_rejected_conversations_says_why(tmp_path, chat, corpus_of):
    path = write_jsonl(tmp_path / "a.jsonl", [{"conversations": [{"who": "human", "said": "hi"}]}])
    with pytest.raises(InputError, match=r"no tokens to serve.*'role' and 'content'"):
        corpus_of(path, models=[chat])


def test_the_demo_mixes_prose_and_code_without_datasets(base, vocabulary_of, corpus_of, monkeypatch, small_steps):
    monkeypatch.setitem(sys.modules, "datasets", None)
    train = corpus_of(*demo_sources(), seq_len=256).train
    texts = {"python:docs": "", "python:stdlib": ""}
    for sequence in map(train.get, range(100)):
        texts[sequence.source] += vocabulary_of(base).decode(sequence.ids)
    assert " the " in texts["python:docs"]
    assert "def " in texts["python:stdlib"]
