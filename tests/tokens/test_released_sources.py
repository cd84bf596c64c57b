"""What becomes of the sources that release 0.1 read, and of the token logs that it left."""

import json
import shutil

import pytest

from activation_server.config import Model
from activation_server.stream.fingerprint import as_json, differences
from tests.tiny import BOS, EOS
from tests.tokens.helpers import ids_of, plain, rows, write_jsonl, write_npy
from tests.tokens.release_cases import CASES, FOLDER, TALK, path_of, save_models

RELEASED = {each["case"]: each for each in map(json.loads, (FOLDER / "expected.jsonl").read_text().splitlines())}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: [Model(**table)] for name, table in save_models(tmp_path_factory.mktemp("models")).items()}


@pytest.mark.parametrize("case", CASES)
def test_an_old_state_is_accepted_only_without_conversations_and_no_old_log_is_used(tmp_path, corpus_of, models, case):
    model, _, was_misread = CASES[case]
    shutil.copytree(FOLDER / "state", tmp_path / "state")
    old_files = {path: path.read_bytes() for path in (tmp_path / "state").glob("tokens/*/*")}

    today = corpus_of(str(path_of(case)), models=models[model], seq_len=32)

    refusal = differences(as_json(RELEASED[case]["fingerprint"]), as_json(today.fingerprint))
    if case in ("text", "text-by-adapter", "ids", "padding"):
        assert not refusal
    else:
        assert "Another release read the conversations of [[data]] table number 1" in refusal
    assert (plain(today.train) != list(map(tuple, RELEASED[case]["sequences"]))) == was_misread
    assert len(list((tmp_path / "state" / "tokens").iterdir())) == len(CASES) + 1
    assert all(path.read_bytes() == content for path, content in old_files.items())


@pytest.mark.parametrize(
    ("late", "expected"),
    [
        ({"system": "Arr", "messages": TALK[:1]}, [BOS, *ids_of("[system]Arr"), EOS, *ids_of("[user]Hi"), EOS]),
        ({"tools": [{"name": "f"}], "messages": TALK[:1]}, [BOS, *ids_of('[{"name": "f"}][user]Hi'), EOS]),
        ({"input_ids": [BOS, 5] + [EOS] * 5}, [BOS, 5, EOS]),
    ],
)
def test_a_record_is_read_the_same_whatever_came_before_it(tmp_path, corpus_of, models, late, expected):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": TALK}] * 390 + [late])
    assert expected in rows(corpus_of(path, models=models["bos"], seq_len=64).train)


def test_another_tokenizers_padding_is_not_served(tmp_path, corpus_of):
    a, b = ids_of("ab")
    corpus = corpus_of(write_npy(tmp_path / "a.npy", [[BOS, a] + [EOS] * 5, [EOS] * 4 + [BOS, b, EOS]]))
    assert rows(corpus.train) == [[BOS, a, EOS], [BOS, b, EOS]]
    assert corpus.counts()["tokens_padding"] == 8
