"""Shards divide the documents among them: none is in two, and none is left out."""

import string

import pyarrow
import pyarrow.parquet
import pytest

from activation_server.errors import InputError
from activation_server.tokens.vocabulary import Vocabulary
from tests.tiny import BOS
from tests.tokens.helpers import ids_of, numbered, plain, served, tokens_of, write_npy, write_texts

pytestmark = pytest.mark.usefixtures("small_steps")

# Each document has a letter of its own, so its tokens say where they came from.
TEXTS = [letter * (1 + number * 7 % 23) for number, letter in enumerate(string.ascii_letters[:50])]


@pytest.fixture
def shards_of(corpus_of):
    return lambda count, *data, **keys: [corpus_of(*data, shards=count, shard=n, **keys) for n in range(count)]


def documents_in(sequences):
    tokens = served(sequences)
    return [text[0] * count for text in TEXTS if (count := tokens.count(*ids_of(text[0])))]


def one_file(kind, folder):
    if kind == "jsonl":
        return write_texts(folder / "a.jsonl", TEXTS)
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), folder / "a.parquet")
        return str(folder / "a.parquet")
    (folder / "a.txt").write_text("\n".join(TEXTS))
    return {"path": str(folder / "a.txt"), "sample_by": "line"}


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "txt"])
def test_each_document_of_one_file_is_whole_in_one_shard(kind, count, tmp_path, shards_of):
    shares = [documents_in(shard.train) for shard in shards_of(count, one_file(kind, tmp_path))]

    assert sorted(text for share in shares for text in share) == sorted(TEXTS)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("width", [9, 16, 40])
@pytest.mark.parametrize("validation_rows", [0, 30])
def test_token_rows_are_divided_as_one_server_has_them(width, validation_rows, tmp_path, shards_of, corpus_of):
    path = write_npy(tmp_path / "a.npy", [[BOS] + [10 + row] * (width - 1) for row in range(23)])
    whole, shards = (
        corpus_of(path, validation_rows=validation_rows),
        shards_of(3, path, validation_rows=validation_rows),
    )

    assert sorted(each for shard in shards for each in plain(shard.train)) == sorted(plain(whole.train))
    for cause, count in whole.counts().items():
        assert sum(shard.counts().get(cause, 0) for shard in shards) == count


def test_no_shard_trains_on_the_validation_split(tmp_path, shards_of, corpus_of):
    path = write_texts(tmp_path / "a.jsonl", TEXTS)
    whole, shards = corpus_of(path, validation_rows=60), shards_of(3, path, validation_rows=60)

    assert plain(shards[0].validation) == plain(whole.validation)
    assert sorted(token for shard in shards for token in served(shard.train)) == served(whole.train) != tokens_of(TEXTS)


def test_a_shard_tokenizes_only_its_own_documents(tmp_path, corpus_of, monkeypatch):
    tokenized, encode = [], Vocabulary.encode_batch
    monkeypatch.setattr(Vocabulary, "encode_batch", lambda self, texts: tokenized.extend(texts) or encode(self, texts))

    shard = corpus_of(write_texts(tmp_path / "a.jsonl", TEXTS), shards=3, shard=1)

    assert sorted(documents_in(shard.train)) == sorted(tokenized) and len(tokenized) == 17


def test_blank_documents_move_nothing_to_another_shard_and_are_counted_once(tmp_path, shards_of):
    spaced = [each for number, text in enumerate(TEXTS) for each in [""] * (number % 3) + [text]]
    clean = shards_of(3, {"path": write_texts(tmp_path / "clean.jsonl", TEXTS), "streaming": True})
    found = shards_of(3, {"path": write_texts(tmp_path / "spaced.jsonl", spaced), "streaming": True})

    assert [plain(shard.train) for shard in found] == [plain(shard.train) for shard in clean]
    assert sum(shard.counts().get("documents_empty", 0) for shard in found) == len(spaced) - len(TEXTS)


@pytest.mark.parametrize("shard", range(3))
def test_a_shard_continues_its_log_wherever_it_stopped(shard, tmp_path, corpus_of):
    data = [
        write_texts(tmp_path / "a.jsonl", [each for text in numbered(300) for each in (text, "")]),
        {"path": write_texts(tmp_path / "b.jsonl", numbered(11, "b")), "repeat": True, "weight": 1},
    ]
    expected = plain(corpus_of(*data, shards=3, shard=shard, state_dir=tmp_path / "undisturbed").train)

    for stop in range(1, len(expected), 40):
        corpus = corpus_of(*data, shards=3, shard=shard)
        corpus.train.count(stop)
        corpus.close()

    assert len(expected) > 160 and plain(corpus_of(*data, shards=3, shard=shard).train) == expected


def test_the_number_of_shards_is_in_the_fingerprint(tmp_path, corpus_of):
    path = write_npy(tmp_path / "a.npy", [[BOS, 10 + row] for row in range(9)])
    one, first, second = corpus_of(path), corpus_of(path, shards=2), corpus_of(path, shards=2, shard=1)

    assert first.fingerprint == second.fingerprint == one.fingerprint | {"shards": 2} != one.fingerprint


@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_a_shard_with_no_document_says_that_there_are_too_few(kind, tmp_path, corpus_of):
    texts, tokens = tmp_path / "a.jsonl", tmp_path / "a.npy"
    path = write_texts(texts, TEXTS[:2]) if kind == "text" else write_npy(tokens, [[BOS, 10], [BOS, 11]])

    with pytest.raises(InputError, match="shards"):
        corpus_of(path, shards=3, shard=2)
