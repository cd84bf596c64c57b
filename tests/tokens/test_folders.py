"""Which of a folder's files are read."""

import json
import re

import pytest

from activation_server.config import Source
from activation_server.errors import InputError
from activation_server.sources.documents import START
from activation_server.sources.find import open_source

TEXT = {"format": "text"}
# Each folder's files, its keys, and the files that are read today; None if it must be asked.
FOLDERS = {
    "code": ("data.py train.py tests/test_model.py", TEXT, None),
    "code named like splits": ("train.py test.py", TEXT, None),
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


def read(path, **keys):
    documents = open_source(Source(path=path, **keys))
    return documents.identity, " ".join(document.value for document, _ in documents.shuffled(7, START))


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_gives_its_training_files_or_asks_which_they_are(tmp_path, case):
    names, keys, expected = FOLDERS[case]
    path = write(tmp_path, names)

    if expected is None:
        with pytest.raises(InputError, match=r'may be divided.*split = "train"'):
            read(path, **keys)
    else:
        found = read(path, **keys)
        assert sorted(found[1].split()) == sorted(expected.split())
        assert case not in RELEASED or found == RELEASED[case]


@pytest.mark.parametrize(("case", "training"), [("code", ["train.py"]), ("numbered", ["00.jsonl", "01.jsonl"])])
def test_both_answers_to_the_question_work(tmp_path, case, training):
    names, keys, _ = FOLDERS[case]
    with pytest.raises(InputError) as caught:
        read(write(tmp_path, names), **keys)
    pattern = re.search("set path = '(.*?)'", str(caught.value))[1]

    assert sorted(read(str(tmp_path), split="train", **keys)[1].split()) == training
    assert sorted(read(pattern, **keys)[1].split()) == sorted(names.split())


def test_metadata_is_passed_over_and_said_to_be(tmp_path, caplog):
    clean = read(write(tmp_path, "data/a.txt"))
    write(tmp_path, "README.md dataset_infos.json data/a.meta.json tokenizer.json __MACOSX/a.txt")

    assert read(str(tmp_path)) == clean and "5 files such as 'README.md' are not data" in caplog.text


def test_a_nanogpt_folder_gives_its_training_ids(tmp_path):
    table = open_source(Source(path=write(tmp_path, "train.bin val.bin meta.pkl input.txt"), dtype="uint8"))

    assert [bytes(table.row(index).value) for index in range(table.size)] == [b"train.bin"]
