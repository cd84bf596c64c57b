"""A wrong result of release 0.1 is corrected under a new fingerprint, and everything else keeps its own."""

import json
import shutil

import pytest

from activation_server.config import Model
from activation_server.sources.files import StreamedFiles
from activation_server.stream.fingerprint import as_json, differences
from activation_server.tokens import corrections
from activation_server.tokens.roles import ROLES
from tests.tiny import BOS, EOS
from tests.tokens.helpers import everything, ids_of, plain, rows, write_jsonl, write_npy
from tests.tokens.release_cases import CASES, FOLDER, TALK, path_of, save_models

RELEASED = {each["case"]: each for each in map(json.loads, (FOLDER / "expected.jsonl").read_text().splitlines())}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: [Model(**table)] for name, table in save_models(tmp_path_factory.mktemp("models")).items()}


@pytest.mark.parametrize("case", CASES)
def test_only_an_affected_source_changes_and_read_as_brings_it_back(tmp_path, corpus_of, models, case):
    model, _, is_corrected = CASES[case]
    old = as_json(RELEASED[case]["fingerprint"])
    sequences = list(map(tuple, RELEASED[case]["sequences"]))
    shutil.copytree(FOLDER / "state", tmp_path / "state")

    def read(state="state", **keys):
        source = {"path": str(path_of(case)), **keys}
        return corpus_of(source, models=models[model], seq_len=32, state_dir=tmp_path / state)

    today = read()
    refusal = differences(old, as_json(today.fingerprint))
    assert ('set read_as = "0.1" in that table' in refusal) if is_corrected else not refusal
    assert (plain(today.train) != sequences) == is_corrected
    logged, fresh = read(read_as="0.1"), read("empty", read_as="0.1")
    assert as_json(logged.fingerprint) == old
    assert plain(logged.train) == plain(fresh.train) == sequences
    labels = [[(each.source_index, each.roles.tolist()) for each in everything(one.train)] for one in (logged, fresh)]
    assert labels[0] == labels[1]
    assert len(list((tmp_path / "state" / "tokens").iterdir())) == len(CASES) + is_corrected


def test_an_old_log_of_text_is_served_without_tokenizing(tmp_path, corpus_of, models, monkeypatch):
    shutil.copytree(FOLDER / "state", tmp_path / "state")
    monkeypatch.delattr(StreamedFiles, "shuffled")
    train = corpus_of(str(path_of("text")), models=models["no-bos"], seq_len=32).train
    assert {ROLES[role] for sequence in everything(train) for role in sequence.roles} == {"text"}


@pytest.mark.parametrize("late", [{"system": "Arr", "messages": TALK}, {"input_ids": [BOS, 5] + [EOS] * 5}])
def test_a_late_record_keeps_the_old_reading_and_names_the_new(tmp_path, corpus_of, models, monkeypatch, caplog, late):
    monkeypatch.setattr(corrections, "HEAD_DOCUMENTS", 2)
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": TALK}] * 2 + [late])
    kept, old, new = (
        corpus_of({"path": path, "read_as": release}, models=models["bos"], seq_len=64)
        for release in (None, "0.1", "0.2")
    )
    assert kept.fingerprint == old.fingerprint != new.fingerprint
    assert plain(kept.train) == plain(old.train) != plain(new.train)
    assert caplog.text.count('Set read_as = "0.2"') == 1
    assert "line 3" in caplog.text
    assert 'set read_as = "0.2"' in differences(as_json(new.fingerprint), as_json(kept.fingerprint))


def test_a_source_whose_files_are_read_anew_gets_the_same_advice(corpus_of, monkeypatch):
    before = corpus_of(str(path_of("text"))).fingerprint
    monkeypatch.setattr(StreamedFiles, "is_corrected", True, raising=False)
    assert 'read_as = "0.1"' in differences(as_json(before), as_json(corpus_of(str(path_of("text"))).fingerprint))


def test_another_tokenizers_padding_is_not_served(tmp_path, corpus_of):
    a, b = ids_of("ab")
    corpus = corpus_of(write_npy(tmp_path / "a.npy", [[BOS, a] + [EOS] * 5, [EOS] * 4 + [BOS, b, EOS]]))
    assert rows(corpus.train) == [[BOS, a, EOS], [BOS, b, EOS]]
    assert corpus.counts()["tokens_padding"] == 8
