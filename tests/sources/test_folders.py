"""Which of a folder's files are read."""

import json
import re

import numpy as np
import pytest

from activation_server.errors import InputError
from tests.sources.helpers import source_of, values

TEXT = {"format": "text"}
# Each folder's files, its keys, and the files that are read today; None if it must be asked.
FOLDERS = {
    "code": ("data.py train.py tests/test_model.py", {}, "data.py train.py tests/test_model.py"),
    "code in split folders": ("train/a.py test/b.py", TEXT, None),
    "a name like metadata": ("news.json sports_stats.json stats.json", {}, "news.json sports_stats.json stats.json"),
    "markdown": ("a.md b/README.md testing.md training.md", {}, "a.md b/README.md testing.md training.md"),
    "markdown in split folders": ("train/a.md test/b.md README.md", {}, "train/a.md"),
    "a repository": (".gitignore Dockerfile a.py requirements-dev.txt", {}, "Dockerfile a.py requirements-dev.txt"),
    "tools' files": ("a.jsonl ._a.jsonl .gitattributes .cache/b.jsonl .ipynb_checkpoints/a.jsonl", {}, "a.jsonl"),
    "numbered": ("00.jsonl 01.jsonl val.jsonl test.jsonl", {}, None),
    "a third file": ("train.txt test.txt extra.txt", {}, None),
    "eval": ("train.txt eval.txt", {}, "train.txt"),
    "nested words": ("train/a-test.txt test/train-ride.txt", {}, "train/a-test.txt"),
    "readme": ("a.txt b.txt README.txt LICENSE.txt", {}, "a.txt b.txt"),
    "plain": ("train/0.txt train/1.txt val.txt README.md", {}, "train/0.txt train/1.txt"),
    "raw": ("wiki.train.raw wiki.test.raw README", TEXT, "wiki.train.raw"),
    "code with tests": ("model.py README.md tests/test_model.py", TEXT, "model.py README.md tests/test_model.py"),
    "weights beside": ("a.txt model.bin embeddings.npz", {}, "a.txt"),
    "named validation": ("0.txt 1.txt val.txt", {"validation_split": "val"}, "0.txt 1.txt"),
    "only test": ("test-0.txt test-1.txt", {}, "test-0.txt test-1.txt"),
}
# What release 0.1.0 gave where it chose the same files: the identity, and the documents in order.
RELEASED = {
    "plain": ("text:ae0658366fc825b13b4fcf94", "train/0.txt train/1.txt"),
    "raw": ("text:2bcd57e8810006ef5cf2ad96", "wiki.train.raw"),
    "code with tests": ("text:410f502ec0773eb763e4b513", "model.py README.md tests/test_model.py"),
    "weights beside": ("text:f44546c1be69924a90cc7a72", "a.txt"),
    "named validation": ("text:84e2252d57bfbc668335ade7", "0.txt 1.txt"),
    "only test": ("text:8b006649630a884e4c87f4b9", "test-0.txt test-1.txt"),
}


def write(folder, names):
    """Each file's one document is its name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if ".json" in name else name)
    return str(folder)


@pytest.fixture
def read(tmp_path_factory):
    def read(path, **keys):
        documents = source_of(path, tmp_path_factory.getbasetemp() / "state", **keys)
        return documents.identity.content, " ".join(values(documents))

    return read


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_gives_its_training_files_or_asks_which_they_are(tmp_path, read, case):
    names, keys, expected = FOLDERS[case]
    path = write(tmp_path, names)

    if expected is None:
        with pytest.raises(InputError, match=r'may be divided.*split = "train"'):
            read(path, **keys)
    else:
        found = read(path, **keys)
        assert sorted(found[1].split()) == sorted(expected.split())
        assert case not in RELEASED or found == RELEASED[case]


@pytest.mark.parametrize(
    ("case", "training"), [("code in split folders", ["train/a.py"]), ("numbered", ["00.jsonl", "01.jsonl"])]
)
def test_both_answers_to_the_question_work(tmp_path, read, case, training):
    names, keys, _ = FOLDERS[case]
    with pytest.raises(InputError) as caught:
        read(write(tmp_path, names), **keys)
    pattern = re.search("set path = '(.*?)'", str(caught.value))[1]

    assert sorted(read(str(tmp_path), split="train", **keys)[1].split()) == training
    assert sorted(read(pattern, **keys)[1].split()) == sorted(names.split())


def test_metadata_is_passed_over_and_said_to_be(tmp_path, read, caplog):
    caplog.set_level("INFO")
    clean = read(write(tmp_path, "data/a.txt"))
    write(tmp_path, "README.md dataset_infos.json tokenizer.json __MACOSX/a.txt")
    for name in ("data/a.meta.json", "stats.json"):
        (tmp_path / name).write_text(json.dumps({"rows": 1, "features": {"text": {"dtype": "string"}}}, indent=1))

    assert read(str(tmp_path)) == clean and "5 files such as 'README.md' are not data" in caplog.text


def test_a_nanogpt_folder_gives_its_training_ids(tmp_path):
    table = source_of(write(tmp_path, "train.bin val.bin meta.pkl input.txt"), tmp_path / "state", dtype="uint8")

    assert [bytes(table.row(index).value) for index in range(table.size)] == [b"train.bin"]


@pytest.mark.parametrize(
    "other", ["x.jsonl.1", ".old/y.jsonl", ".y.jsonl", ".y.json", "x.jsonl.gz", "part-00001", "more.zip"]
)
def test_a_file_that_may_be_data_is_not_passed_over_until_the_user_chooses(tmp_path, read, other):
    path = write(tmp_path, f"x.jsonl {other}")

    with pytest.raises(InputError, match=re.escape(repr(other.removesuffix(".gz")))) as caught:
        read(path)
    assert read(re.search("set path = '(.*?)'", str(caught.value))[1])[1] == "x.jsonl"
    if other == "x.jsonl.1":
        assert 'set format = "json"' in str(caught.value)
        assert sorted(read(path, format="json")[1].split()) == ["x.jsonl", other]


def test_no_token_file_is_passed_over_beside_others(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2]])
    np.savez(tmp_path / "b.npz", [[3, 4]])

    assert sorted(row.tolist() for row in values(source_of(tmp_path, tmp_path / ".cache"))) == [[1, 2], [3, 4]]
    with pytest.raises(InputError, match=r"'a\.bin\.1' beside"):
        source_of(write(tmp_path / "bare", "a.bin a.bin.1"), tmp_path / ".cache", dtype="uint8")


def test_a_glob_keeps_the_splits_apart_if_it_is_asked_to(tmp_path, read):
    write(tmp_path, "test/train/a.jsonl test/val/b.jsonl test/train/notes.docx")

    with pytest.raises(InputError, match='and split = "train"'):
        read(str(tmp_path / "test"))
    assert read(str(tmp_path / "test/**/*.jsonl"), split="train")[1] == "test/train/a.jsonl"
