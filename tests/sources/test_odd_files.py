"""Files that are not what they seem, or that hold records which would be lost or merged."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from activation_server.errors import InputError
from activation_server.sources import json_files
from tests.sources.helpers import source_of, values, write_documents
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
        ("a.jsonl", '{"body": "a"}\n' * 1000, r"line 1, was skipped.* columns \['body'\].*Set column"),
        ("a.json", '[{"text": "a"},\n{"text": "b"},\n]', "line 3, is not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2, is not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', r"line 2, is not valid JSON \(Extra data"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_the_message_names_the_true_cause(tmp_path, corpus_of, name, content, cause):
    with pytest.raises(InputError, match=cause):
        corpus_of(write(tmp_path / name, content))


def test_a_page_is_served_when_that_is_asked_for(tmp_path, corpus_of):
    with pytest.raises(InputError, match=r"end its name in \.html"):
        corpus_of(write(tmp_path / "a.txt", "<html>"))
    corpus = corpus_of(write(tmp_path / "a.html", "<html>"))
    assert served(corpus.train) == tokens_of(["<html>"])
    assert corpus.fingerprint["data[0].content"] == "text:46d45a60146994c8cf2bde06"  # As in release 0.1.0.


@pytest.mark.parametrize("first", [0, 1])
def test_records_without_the_column_are_counted_and_the_first_is_named(tmp_path, corpus_of, caplog, first):
    records = [{"text": "a"}] * first + [{"id": 1, "body": "x"}] * 3 + [{"text": None}, {"text": "b"}]
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", records))

    assert served(corpus.train) == tokens_of("a" * first + "b")
    assert (corpus.counts()["documents_without_column"], corpus.counts()["documents_empty"]) == (3, 1)
    assert caplog.text.count("has the columns") == 1
    assert f"line {first + 1}, was skipped: it has the columns ['id', 'body']" in caplog.text


@pytest.mark.parametrize("texts", [['"Stop," she said.', "plain"], ['"Never closed', "plain"]])
def test_a_stray_quote_is_refused_until_quoting_is_off(tmp_path, corpus_of, texts):
    path = write(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))

    with pytest.raises(InputError, match=r"line 2,.*quoting = false"):
        corpus_of(path)
    assert served(corpus_of({"path": path, "quoting": False}).train) == tokens_of(texts)


def test_rows_that_a_quotation_merges_are_refused_until_quoting_says_what_they_are(tmp_path, corpus_of):
    assert values(source_of(write(tmp_path / "b.tsv", 'id\ttext\n1\t"two\nlines"\n'), tmp_path)) == ["two\nlines"]
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n')

    with pytest.raises(InputError, match=r"line 2, opens a quotation that closes on line 4.*false.*quoting = true"):
        corpus_of(path)
    merged, apart = (corpus_of({"path": path, "quoting": quoting}) for quoting in (True, False))

    assert merged.fingerprint["data[0].content"] == "csv\t:88d85384cebd44ebae9a3259"  # As in release 0.1.0.
    assert ids_of("2")[0] in served(merged.train)
    assert served(apart.train) == tokens_of(['"a', "b", 'c"'])
    assert apart.fingerprint == merged.fingerprint | {"data[0].quoting": False} != merged.fingerprint


@pytest.mark.parametrize("first", [0, 50, 900])
def test_a_stray_quote_in_a_file_of_one_column_is_refused(tmp_path, first):
    lines = [f"row {number}" for number in range(1000)]
    lines[first], lines[first + 99] = '"' + lines[first], lines[first + 99] + '"'
    path = write(tmp_path / "a.csv", "\n".join(["text", *lines]))

    with pytest.raises(InputError, match=f"line {first + 2}, opens a quotation that closes on line {first + 101}"):
        source_of(path, tmp_path)
    assert sorted(values(source_of(path, tmp_path, quoting=False))) == sorted(lines)


@pytest.mark.parametrize("others", [[], ["a\nb\nc\nd\ne"] * 3, ["plain"] * 50 + ["one, two"]])
def test_a_quoted_document_of_many_lines_is_not_taken_for_rows(tmp_path, others):
    texts = ["a line\n" * 20, *others]
    path = write(tmp_path / "a.csv", "text\n" + "".join(f'"{text}"\n' for text in texts))

    assert sorted(values(source_of(path, tmp_path))) == sorted(texts)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.parquet"])
def test_line_ends_within_a_value_are_kept_in_every_format(tmp_path, name):
    assert values(source_of(write_documents(tmp_path / name, ["a\r\nb\rc\nd"]), tmp_path)) == ["a\r\nb\rc\nd"]


def test_a_binary_column_is_read_as_utf_8(tmp_path):
    for name, content in {"a.parquet": "café".encode(), "b.parquet": "café".encode("cp1252")}.items():
        pyarrow.parquet.write_table(pa.table({"text": [content]}), tmp_path / name)

    assert values(source_of(tmp_path / "a.parquet", tmp_path)) == ["café"]
    with pytest.raises(InputError, match="row 0, has bytes that are not UTF-8"):
        source_of(tmp_path / "b.parquet", tmp_path)


@pytest.mark.parametrize("step", [1, 7, 50])
def test_an_array_is_read_the_same_wherever_its_reads_end(tmp_path, monkeypatch, step):
    monkeypatch.setattr(json_files, "_STEP_CHARACTERS", step)
    records = [{"text": f'😀 "{number}" ],\\', "more": [True, None, -1.5e3, {}]} for number in range(30)]
    path = write(tmp_path / "a.json", "\ufeff \n" + json.dumps(records, indent=2) + "\n")

    assert sorted(values(source_of(path, tmp_path))) == sorted(record["text"] for record in records)
