"""The real `datasets` and `huggingface_hub` clients, against a small hub on loopback."""

import pytest
import zstandard

from activation_server.errors import InputError
from tests.hub import Hub, parquet
from tests.tokens.helpers import numbered, served, tokens_of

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
        yield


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
        ({"path": "lab/none"}, "doesn't exist"),
        ({"path": "lab/gated"}, "HF_TOKEN.*gated"),
        ({"path": "lab/web", "revision": "v9"}, "Revision 'v9'"),
        ({"path": "lab/web", "subset": "de"}, r"'de' not found.*\['en', 'fr'\]"),
        ({"path": "lab/web", "split": "dev"}, r"no split 'dev'.*\['train', 'test'\]"),
        ({"path": "lab/nested"}, r"'field'. Set streaming = false"),
    ],
)
def test_a_bad_hub_source_is_refused(corpus_of, source, cause):
    with pytest.raises(InputError, match=cause):
        corpus_of(source)
