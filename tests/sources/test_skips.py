"""`max_skipped`: a stream stops when too many documents give no rows, and never because of a few."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from activation_server.errors import InputError
from activation_server.sources import block_index, files
from tests.tiny import BOS, EOS
from tests.tokens.helpers import everything, ids_of, numbered, rows, served, tokens_of, write_jsonl

TEXTS = numbered(1000)
RENAMED = [{"text" if number < 500 else "body": text} for number, text in enumerate(TEXTS)]


def test_a_column_that_is_renamed_halfway_stops_the_stream_unless_that_is_allowed(tmp_path, corpus_of):
    path = write_jsonl(tmp_path / "a.jsonl", RENAMED)
    message = r"max_skipped = 0\.01.*line 501, was skipped: it has the columns \['body'\]"

    with pytest.raises(InputError, match=message):
        corpus_of(path)
    allowed = corpus_of({"path": path, "max_skipped": 1.0})
    assert served(allowed.train) == tokens_of(TEXTS[:500])
    assert "max_skipped" not in str(allowed.fingerprint)
    with pytest.raises(InputError, match=message):  # The token log is no way round it.
        corpus_of(path)


@pytest.mark.parametrize("other", ["the data itself", None])
def test_a_null_is_empty_unless_the_data_is_in_another_column(tmp_path, corpus_of, other):
    columns = {"text": TEXTS[:50] + [None] * 50, "body": [None] * 50 + [other] * 50, "id": list(map(str, range(100)))}
    pyarrow.parquet.write_table(pa.table(columns), path := str(tmp_path / "a.parquet"))

    if other:
        with pytest.raises(InputError, match=r"row 50, was skipped: it has the columns \['body', 'id'\]"):
            corpus_of(path)
    else:
        assert served(corpus_of(path).train) == tokens_of(TEXTS[:50])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("text_first", [False, True])
def test_each_record_is_read_by_its_own_shape(tmp_path, chat, corpus_of, name, text_first):
    records = [{"prompt": "q", "response": "a"}] * 50
    records = [{"text": "t"}, *records] if text_first else [*records, {"text": "t"}]
    path = write_jsonl(tmp_path / name, records)
    if name == "a.parquet":
        columns = {key: [record.get(key) for record in records] for key in ("prompt", "response", "text")}
        pyarrow.parquet.write_table(pa.table(columns), path)

    conversation = [BOS, *ids_of("[user]q"), EOS, *ids_of("[assistant]a"), EOS]
    found = rows(corpus_of(path, models=[chat], seq_len=64).train)
    assert found == sorted([conversation] * 50 + [[BOS, *ids_of("t"), EOS]])


@pytest.mark.parametrize("validation_rows", [0, 10])
def test_a_hopeless_source_is_refused_long_before_its_end(tmp_path, chat, corpus_of, small_steps, validation_rows):
    for record in ({"body": "a"}, {"messages": [{"role": "system", "content": "no"}]}):
        (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n" * 300 + "never read")
        with pytest.raises(InputError, match="max_skipped"):
            corpus_of({"path": str(path), "streaming": True}, models=[chat], validation_rows=validation_rows)


def test_conversations_that_the_template_rejects_count_too(tmp_path, chat, corpus_of):
    turns = [[{"role": "user" if number % 10 else "system", "content": text}] for number, text in enumerate(TEXTS)]

    with pytest.raises(InputError, match=r"documents_rejected_by_template = 100.*System role not supported"):
        corpus_of(write_jsonl(tmp_path / "a.jsonl", [{"messages": each} for each in turns]), models=[chat])


def test_with_a_limit_of_nothing_one_is_too_many(tmp_path, corpus_of):
    with pytest.raises(InputError, match="max_skipped = 0 "):
        corpus_of({"path": write_jsonl(tmp_path / "a.jsonl", RENAMED[:501]), "max_skipped": 0})


@pytest.mark.parametrize("keys", [{"seed": 0}, {"seed": 1}, {"seed": 2, "shards": 4, "shard": 1}])
def test_a_clump_of_bad_records_under_the_limit_never_ends_a_mixed_source(tmp_path, corpus_of, monkeypatch, keys):
    monkeypatch.setattr(files, "BUFFER_DOCUMENTS", 1000)
    monkeypatch.setattr(block_index, "BLOCK_BYTES", 512)
    good = [{"text": f"{number}", "padding": "x" * 50} for number in range(10_000)]
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", [{}] * 95 + good + [{"text": ""}] * 3000), seq_len=512, **keys)

    everything(corpus.train)

    assert corpus.counts()["documents_without_column"] == pytest.approx(95 / keys.get("shards", 1), abs=3)


def test_bad_records_at_the_front_of_a_fill_are_judged_with_the_whole_fill(tmp_path, corpus_of):
    records = [{"id": 1}] * 90 + [{"text": str(number)} for number in range(10_000)]
    corpus = corpus_of({"path": write_jsonl(tmp_path / "a.jsonl", records), "streaming": True}, seq_len=512)

    assert served(corpus.train) == tokens_of(map(str, range(10_000)))


def test_repeating_a_source_does_not_make_its_one_bad_record_many(tmp_path, corpus_of):
    small = {"path": write_jsonl(tmp_path / "a.jsonl", RENAMED[498:501]), "repeat": True, "weight": 1}
    corpus = corpus_of(small, write_jsonl(tmp_path / "b.jsonl", RENAMED[:200]))

    everything(corpus.train)

    assert corpus.counts()["documents_without_column"] > 50
