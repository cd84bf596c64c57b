"""The real `datasets` and `huggingface_hub` clients, against a small hub on loopback."""

import numpy as np
import pytest
import zstandard

from activation_server.errors import InputError
from tests.hub import Hub, parquet
from tests.sources.helpers import source_of, values
from tests.tokens.helpers import numbered, other_tokenizer, sae_lens_json, save_weightless, served, tokens_of

NEW, OLD = "a" * 40, "b" * 40
CARD = b"""---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: test, path: en/test-*}
- config_name: fr
  data_files: fr/*
---
"""
TEXTS = numbered(20)
WEB = {
    "README.md": CARD,
    "en/train-0.parquet": parquet(TEXTS[:10]),
    "en/train-1.parquet": parquet(TEXTS[10:]),
    "en/test-0.parquet": parquet(["held out"]),
    "fr/0.parquet": parquet(["bonjour"]),
}
REPOSITORIES = {
    "lab/web": {NEW: WEB, OLD: {**WEB, "fr/0.parquet": parquet(["salut"])}},
    "lab/pile": {NEW: {"train/00.jsonl.zst": zstandard.compress(b'{"text": "packed", "meta": {}}\n')}},
    "lab/sheet": {
        NEW: {
            "README.md": b"---\nconfigs:\n- {config_name: default, data_files: a.csv, sep: ';'}\n---\n",
            "a.csv": b"id;text\n1;007\n",
        }
    },
    "lab/book": {NEW: {"train.txt": b"one\ntwo\n"}},
    "lab/nested": {
        NEW: {
            "README.md": b"---\nconfigs:\n- {config_name: default, data_files: a.json, field: rows}\n---\n",
            "a.json": b'{"rows": [{"text": "inside"}]}',
        }
    },
}


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    with Hub() as hub, hub.in_this_process(tmp_path_factory.mktemp("cache")):
        hub.gated.add("lab/gated")
        for name, commits in REPOSITORIES.items():
            for commit, files in commits.items():
                hub.commit(name, files, ref="main" if commit == NEW else "v1", commit=commit)
        yield hub


@pytest.mark.parametrize("streaming", [True, False])
def test_a_hub_set_gives_its_splits_at_a_named_commit(corpus_of, streaming):
    corpus = corpus_of({"path": "lab/web", "validation_split": "test", "streaming": streaming}, validation_rows=9)
    assert (served(corpus.train), served(corpus.validation)) == (tokens_of(TEXTS), tokens_of(["held out"]))
    assert corpus.fingerprint["data[0].content"] == f"lab/web@{NEW}/en/train"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ({"path": "lab/web", "subset": "fr"}, "bonjour"),
        ({"path": "lab/web", "subset": "fr", "revision": "v1"}, "salut"),
        ({"path": "lab/web", "split": "test"}, "held out"),
        ({"path": "lab/pile"}, "packed"),
        ({"path": "lab/sheet"}, "007"),
        ({"path": "lab/nested", "streaming": False}, "inside"),
    ],
)
def test_subset_split_revision_and_card_choose_the_text(corpus_of, source, text):
    assert served(corpus_of(source).train) == tokens_of([text])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"path": "lab/none"}, "no '.*lab/none'.*Hugging Face Hub.*404"),
        ({"path": "lab/gated"}, "gated.*HF_TOKEN.*401"),
        ({"path": "lab/web", "revision": "v9"}, "no revision 'v9'"),
        ({"path": "lab/web", "subset": "de"}, r"'de' not found.*\['en', 'fr'\]"),
        ({"path": "lab/web", "split": "dev"}, r"no split 'dev'.*\['train', 'test'\]"),
        ({"path": "lab/nested"}, r"'field'. Set streaming = false"),
    ],
)
def test_a_bad_hub_source_is_refused(corpus_of, source, cause):
    with pytest.raises(InputError, match=cause):
        corpus_of(source)


def test_the_tokenizer_that_saelens_names_is_checked(hub, corpus_of, tmp_path):
    other = save_weightless(tmp_path / "other", other_tokenizer())
    hub.commit("lab/ids", {"data/train-0.parquet": parquet(["a"]), "sae_lens.json": sae_lens_json(other).encode()})

    with pytest.raises(InputError, match=r"sae_lens\.json.*whose vocabulary is not"):
        corpus_of("lab/ids")


def test_small_row_groups_are_downloaded_once(hub, tmp_path):
    texts = [np.random.default_rng(row).bytes(5000).hex() for row in range(80)]
    content = parquet(texts)  # Half of it is a column that is not needed.
    hub.commit("lab/groups", {"train.parquet": content})
    documents = source_of("lab/groups", tmp_path)
    before = hub.sent_bytes

    assert sorted(values(documents)) == sorted(texts)
    assert hub.sent_bytes - before < 0.6 * len(content)


@pytest.mark.parametrize("streaming", [None, False])
@pytest.mark.parametrize(("sample_by", "texts"), [(None, ["one\ntwo"]), ("line", ["one", "two"])])
def test_a_text_file_on_the_hub_is_running_text_too(tmp_path, streaming, sample_by, texts):
    documents = source_of("lab/book", tmp_path, streaming=streaming, sample_by=sample_by)

    assert sorted(values(documents)) == texts
    assert documents.resolved["sample_by"] == (sample_by or "running text")


def test_a_hub_stream_among_several_sources_needs_weights(corpus_of):
    with pytest.raises(InputError, match=r"size of data 'lab/web' is not known.*weight"):
        corpus_of("lab/web", "python:docs")
