"""Several sources, the validation split, and the report on them."""

import json
import logging
from collections import Counter

import pytest

from activation_server.commands.tokens import report_tokens
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.stream.fingerprint import as_json, differences
from tests.sources.helpers import write_documents
from tests.tiny import BOS, EOS, PAD, byte_tokenizer
from tests.tokens.helpers import (
    everything,
    ids_of,
    numbered,
    plain,
    rows,
    save_weightless,
    served,
    tokens_of,
    write_jsonl,
    write_npy,
    write_texts,
)


def write_pairs(path, mark, count):
    """Token rows that can be told apart: BOS, the source's mark, and the row's number."""
    return write_jsonl(path, [{"input_ids": [BOS, mark, 10 + row]} for row in range(count)])


def share_of(path, sequences):
    kept = Counter()
    for sequence in sequences:
        kept[sequence.source] += sequence.keep.sum()
    return kept[path] / kept.total()


def test_the_mix_is_within_a_point_in_kept_tokens(tmp_path, corpus_of):
    web = write_texts(tmp_path / "web.jsonl", numbered(1500))
    code = write_npy(tmp_path / "code.npy", [[BOS, 5, 5 + n // 99, 5 + n % 99] + [PAD] * 12 for n in range(3000)])
    corpus = corpus_of({"path": web, "weight": 4}, code, validation_rows=2000)
    train = everything(corpus.train)
    for part in (train, train[:300], train[-300:], everything(corpus.validation), everything(corpus.validation)[:150]):
        assert share_of(web, part) == pytest.approx(0.8, abs=0.01)


def test_the_epoch_ends_with_the_first_source_to_run_out(tmp_path, corpus_of, caplog):
    caplog.set_level(logging.INFO)
    corpus = corpus_of(
        {"path": write_pairs(tmp_path / "long.jsonl", 3, 50), "weight": 1}, write_pairs(tmp_path / "short.jsonl", 4, 5)
    )
    assert Counter(row[1] for row in rows(corpus.train)) == {3: 6, 4: 5}
    corpus.close()
    assert f"11 sequences: it ends with data '{tmp_path}/short.jsonl'" in caplog.text
    assert f"about 88% of data '{tmp_path}/long.jsonl' will not be read" in caplog.text


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz", "b.parquet"])
def test_with_no_weights_every_document_is_served_once_and_the_mix_is_even(tmp_path, corpus_of, small_steps, name):
    texts = numbered(40, "a"), numbered(360, "b")
    data = [write_documents(tmp_path / each, part) for each, part in zip(["a.jsonl", name], texts, strict=True)]
    corpus_of(*data).close()  # The second start goes on from the token log.
    corpus = corpus_of(*data)
    train = everything(corpus.train)

    assert served(corpus.train) == tokens_of(texts[0] + texts[1])
    assert [share_of(data[0], part) for part in (train[:100], train[-100:])] == pytest.approx([0.1, 0.1], abs=0.03)
    assert share_of(data[0], everything(corpus_of(*data, validation_rows=1500).validation)) == pytest.approx(
        0.1, abs=0.03
    )


def test_with_no_weights_another_measure_of_a_source_is_another_stream(tmp_path, corpus_of):
    first, second = (write_documents(tmp_path / f"{name}.jsonl", numbered(40, name)) for name in "ab")
    one, other = corpus_of(first, second), corpus_of(first, {"path": second, "streaming": True})

    assert plain(one.train) != plain(other.train)
    assert "data[1].bytes was" in differences(as_json(one.fingerprint), as_json(other.fingerprint))


def test_a_repeating_source_among_several_needs_weights():
    with pytest.raises(ValueError, match=r"repeat = true.*weight"):
        Config(models=["a"], hook_point="b", data=["c", {"path": "d", "repeat": True}])


@pytest.mark.parametrize("kind", ["text", "weighted", "unweighted", "tokens"])
def test_the_rows_of_an_epoch_are_estimated_and_then_exact(tmp_path, corpus_of, small_steps, kind):
    data = [write_texts(tmp_path / "a.jsonl", numbered(600))]
    if kind == "weighted":
        data.append({"path": write_texts(tmp_path / "b.jsonl", numbered(50)), "weight": 0.5, "repeat": True})
    elif kind == "unweighted":
        data.append(write_texts(tmp_path / "b.jsonl", numbered(1)))
    elif kind == "tokens":
        data = [write_npy(tmp_path / "a.npy", [[BOS] + [5] * 15] * 300)]
    corpus = corpus_of(*data)
    estimate, is_exact = corpus.epoch_rows()
    rows = len(served(corpus.train))

    assert not is_exact and estimate == pytest.approx(rows, rel=0.25)
    assert corpus.epoch_rows() == (rows, True)


def test_a_repeating_source_is_served_whole_before_it_starts_again(tmp_path, corpus_of):
    short = {"path": write_pairs(tmp_path / "short.jsonl", 4, 10), "repeat": True, "weight": 1}
    train = corpus_of(write_pairs(tmp_path / "long.jsonl", 3, 30), short).train
    numbers = [ids[2] for ids, _ in plain(train) if ids[1] == 4]
    laps = [tuple(numbers[start : start + 10]) for start in (0, 10, 20)]
    assert [sorted(lap) for lap in laps] == [list(range(10, 20))] * 3
    assert len(set(laps)) == 3


@pytest.mark.parametrize("repeat", [False, True])
def test_an_empty_source_is_found_at_once_however_light(tmp_path, corpus_of, repeat):
    empty = {"path": write_texts(tmp_path / "empty.jsonl", [""]), "weight": 1e-9, "repeat": repeat}
    with pytest.raises(InputError, match=r"empty.jsonl' has no tokens to serve"):
        corpus_of(write_texts(tmp_path / "a.jsonl", numbered(99)), empty)


@pytest.mark.parametrize("direct", [False, True])
def test_validation_rows_and_training_rows_divide_the_data(tmp_path, corpus_of, direct):
    token_rows = [[BOS, 3, 10 + row] for row in range(40)]
    path = write_npy(tmp_path / "a.npy", token_rows) if direct else write_pairs(tmp_path / "a.jsonl", 3, 40)
    corpus = corpus_of(path, validation_rows=9)
    assert corpus.validation.count(99) == 5
    assert sorted(rows(corpus.train) + rows(corpus.validation)) == token_rows
    assert corpus.counts()["documents_held_out"] == 5
    assert plain(corpus_of(path, validation_rows=9).validation) == plain(corpus.validation)
    assert corpus_of(path).validation.count(99) == 0


def test_no_piece_of_a_held_out_row_is_trained_on(tmp_path, corpus_of):
    path = write_npy(tmp_path / "a.npy", [[10 + row] * 9 for row in range(20)])
    corpus = corpus_of(path, seq_len=4, validation_rows=10)
    assert len(served(corpus.validation)) >= 10
    assert len(served(corpus.train)) == 18 * 9
    assert not set(served(corpus.train)) & set(served(corpus.validation))


def test_held_out_text_is_in_no_lap_and_no_copy_of_any_source(tmp_path, corpus_of, small_steps):
    letters = [letter * 9 for letter in "abcdefghijklmnopqrst"]
    small = {"path": write_texts(tmp_path / "small.jsonl", letters), "repeat": True, "weight": 1}
    corpus = corpus_of(small, write_texts(tmp_path / "large.jsonl", letters * 6), validation_rows=60)
    validation, train = set(served(corpus.validation)) - {EOS}, set(served(corpus.train)) - {EOS}
    assert len(served(corpus.validation)) >= 60
    assert train == set(ids_of("".join(letters))) - validation


def test_a_sources_own_split_supplies_validation(tmp_path, corpus_of):
    import datasets

    splits = {"train": ["aaa", "bbb"], "test": ["ccc"]}
    datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    ).save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    write_texts(tmp_path / "files/part.jsonl", splits["train"])
    write_texts(tmp_path / "files/test.jsonl", splits["test"])
    for name in ("saved", "files"):
        corpus = corpus_of({"path": str(tmp_path / name), "validation_split": "test"}, validation_rows=4)
        assert (served(corpus.train), served(corpus.validation)) == (tokens_of(splits["train"]), tokens_of(["ccc"]))
    with pytest.raises(InputError, match=r"no split 'dev'. Its splits are \['train', 'test'\]"):
        corpus_of({"path": str(tmp_path / "saved"), "validation_split": "dev"}, validation_rows=4)
    with pytest.raises(ValueError, match="also the training split"):
        corpus_of({"path": str(tmp_path / "saved"), "validation_split": "train"})


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("validation_rows", "cause"), [(6, "Validation took all"), (7, "has only 6 tokens")])
def test_validation_must_leave_something_to_train_on(tmp_path, corpus_of, direct, validation_rows, cause):
    path = write_npy(tmp_path / "a.npy", [[BOS, 3, 4]] * 3) if direct else write_pairs(tmp_path / "a.jsonl", 3, 3)
    with pytest.raises(InputError, match=cause):
        corpus_of(path, validation_rows=validation_rows)


def test_the_report_prints_the_mix_and_saves_counts(tmp_path, base, capsys):
    path = write_texts(tmp_path / "a.jsonl", ["aaab\x1b[31m", "", "aab"])
    config = Config(models=[base], hook_point="unused", data=[path], seq_len=8, state_dir=tmp_path)
    report_tokens(config, tmp_path / "counts.json", 2, None)
    assert json.loads((tmp_path / "counts.json").read_text()) == [
        {"id": ids_of("a")[0], "count": 5, "text": "a"},
        {"id": EOS, "count": 2, "text": "<eos>"},
        {"id": ids_of("b")[0], "count": 2, "text": "b"},
    ]
    printed = capsys.readouterr().out
    for part in (
        "2 sequences, 14 tokens",
        "100.0%, 14 tokens",
        "shuffled as a whole",
        "9 bytes",
        "line 1",
        "documents_empty: 1",
        "'<bos>",
    ):
        assert part in printed
    assert "\x1b" not in printed

    report_tokens(config, tmp_path / "counts.json", 1, 1)
    assert sum(entry["count"] for entry in json.loads((tmp_path / "counts.json").read_text())) == 7
    with pytest.raises(InputError, match="folder that exists"):
        report_tokens(config, tmp_path / "missing" / "counts.json", 1, None)


def test_the_report_says_what_weights_leave_unread_and_points_out_a_repeated_system_prompt(tmp_path, base, capsys):
    template = "[system]the same long prompt{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    model = save_weightless(tmp_path / "model", byte_tokenizer(chat_template=template))
    chats = [{"messages": [{"role": "user", "content": f"{number:03}"}]} for number in range(400)]
    data = [{"path": write_jsonl(tmp_path / f"{count}.jsonl", chats[:count]), "weight": 1} for count in (100, 400)]

    report_tokens(Config(models=[model], hook_point="unused", data=data, state_dir=tmp_path), tmp_path / "out", 1, None)

    printed = capsys.readouterr().out
    assert "About 75% of it will not be read" in printed and printed.count("will not be read") == 1
    assert 'roles = ["user", "assistant"' in printed
