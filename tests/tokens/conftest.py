import functools
import os

import pytest

from activation_server.config import Config
from activation_server.models.checkpoints import resolve_checkpoints
from activation_server.sources import files
from activation_server.tokens import mixing, read_ahead
from activation_server.tokens.corpus import open_corpus
from activation_server.tokens.vocabulary import load_vocabulary
from tests import tiny
from tests.tokens.helpers import TEMPLATE, save_weightless


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_weightless(tmp_path_factory.mktemp("base"), tiny.byte_tokenizer())


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    return save_weightless(tmp_path_factory.mktemp("chat"), tiny.byte_tokenizer(chat_template=TEMPLATE))


@pytest.fixture(scope="session")
def vocabulary_of():
    @functools.cache
    def load(*models, **keys):
        config = Config(models=list(models), hook_point="unused", data=["unused"], **keys)
        return load_vocabulary(config, resolve_checkpoints(config))

    return load


@pytest.fixture
def corpus_of(base, vocabulary_of, tmp_path):
    opened = []

    def open_one(*data, models=(base,), shard=0, **keys):
        keys = {"seq_len": 16, "packing": False, "state_dir": tmp_path / "state", **keys}
        config = Config(models=list(models), hook_point="unused", data=list(data), **keys)
        opened.append(open_corpus(config, vocabulary_of(*models), shard))
        return opened[-1]

    yield open_one
    for corpus in opened:
        corpus.close()


@pytest.fixture
def small_steps(monkeypatch):
    """Shrinks every bound, so that a few hundred documents cross many buffers, bundles and commits."""
    monkeypatch.setattr(files, "BUFFER_DOCUMENTS", 17)
    monkeypatch.setattr(mixing, "BUNDLE_DOCUMENTS", 5)
    monkeypatch.setattr(read_ahead, "AHEAD_SEQUENCES", 32)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
