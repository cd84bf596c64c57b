"""Files that are not what they seem, or that hold records which would be lost or merged."""

import gzip
import json

import pytest

from activation_server.errors import InputError
from tests.tokens.helpers import ids_of, served, tokens_of, write_jsonl

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n"
PAGE = "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
WRAPPED = {"version": 1, "data": [{"text": "a"}]}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *((f"a.{end}", POINTER, "git lfs pull") for end in ("txt", "parquet", "jsonl.zst", "npy", "bin")),
        *((f"a.{end}", PAGE, "an HTML page") for end in ("txt", "csv", "arrow", "pt")),
        ("a.txt", "Entry not found", "a server's refusal"),
        ("a.txt", '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "error message"),
        ("a.jsonl", gzip.compress(b"{}"), r"Add \.gz"),
        ("a.json", json.dumps(WRAPPED), "wraps its records in the field 'data'"),
        ("a.json", json.dumps(WRAPPED, indent=2), "wraps its records in the field 'data'"),
        ("a.jsonl", json.dumps({"text": "a"}, indent=2) * 2, "spread over several lines"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "pandas"),
        ("a.json", '{"x": {"text": "a"}, "y": {"text": "b"}}', "a record under each key"),
        ("a.jsonl", '[{"text": "a"}]', r"needs the ending \.json"),
        ("a.jsonl", '{"body": "a"}\n' * 1000 + "never read", r"line 1, has the columns \['body'\].*Set column"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_the_message_names_the_true_cause(tmp_path, corpus_of, caplog, name, content, cause):
    with pytest.raises(InputError, match=cause):
        corpus_of(write(tmp_path / name, content))
    assert "skipped" not in caplog.text


def test_a_page_is_served_when_that_is_asked_for(tmp_path, corpus_of):
    with pytest.raises(InputError, match=r'end its name in \.html and set format = "text"'):
        corpus_of(write(tmp_path / "a.txt", "<html>"))
    corpus = corpus_of({"path": write(tmp_path / "a.html", "<html>"), "format": "text"})
    assert served(corpus.train) == tokens_of(["<html>"])
    assert corpus.fingerprint["data[0].content"] == "text:46d45a60146994c8cf2bde06"  # As in release 0.1.0.


@pytest.mark.parametrize("first", [0, 1])
def test_records_without_the_column_are_counted_and_the_first_is_named(tmp_path, corpus_of, caplog, first):
    records = [{"text": "a"}] * first + [{"id": 1, "body": "x"}] * 3 + [{"text": None}, {"text": "b"}]
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", records))

    assert served(corpus.train) == tokens_of("a" * first + "b")
    assert (corpus.counts()["documents_without_column"], corpus.counts()["documents_empty"]) == (3, 1)
    assert caplog.text.count("has the columns") == 1
    assert f"line {first + 1}, has the columns ['id', 'body']" in caplog.text


def test_a_long_run_of_empty_documents_is_reported_before_the_end(tmp_path, corpus_of, caplog):
    with pytest.raises(InputError, match="not valid JSON"):
        corpus_of(write(tmp_path / "a.jsonl", '{"text": ""}\n' * 10_000 + "the end"))
    assert "10000 empty documents and no other" in caplog.text


@pytest.mark.parametrize("texts", [['"Stop," she said.', "plain"], ['"Never closed', "plain"]])
def test_a_stray_quote_is_refused_until_quoting_is_off(tmp_path, corpus_of, texts):
    path = write(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))

    with pytest.raises(InputError, match=r"line 2,.*quoting = false"):
        corpus_of(path)
    assert served(corpus_of({"path": path, "quoting": False}).train) == tokens_of(texts)


def test_rows_that_a_quotation_merges_are_warned_of_and_real_line_breaks_are_not(tmp_path, corpus_of, caplog):
    corpus_of(write(tmp_path / "b.tsv", 'id\ttext\n1\t"two\nlines"\n'))
    assert "quoting" not in caplog.text

    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n')
    merged, apart = corpus_of(path), corpus_of({"path": path, "quoting": False})

    assert "line 2, opens a quotation that closes on line 4" in caplog.text and "quoting = false" in caplog.text
    assert merged.fingerprint["data[0].content"] == "csv\t:88d85384cebd44ebae9a3259"  # As in release 0.1.0.
    assert ids_of("2")[0] in served(merged.train)
    assert served(apart.train) == tokens_of(['"a', "b", 'c"'])
    assert apart.fingerprint == merged.fingerprint | {"data[0].quoting": False} != merged.fingerprint
