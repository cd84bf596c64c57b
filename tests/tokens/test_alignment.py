"""Models with different tokenizers, in the token stage. What a model has read is found by decoding its ids."""

import itertools
import random
import re
from collections import Counter

import pytest
import transformers

from activation_client.core.layout import ROLES
from activation_server.commands.tokens import report_tokens
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.sources.find import open_source
from activation_server.storage.notes import Note
from activation_server.tokens.aligned_sequencer import AlignedSequencer
from activation_server.tokens.validation import hold_out_once
from tests import tiny
from tests.tokens.families import TEMPLATES, WORDS, normalized, random_text, read_by, tokenizer_of
from tests.tokens.helpers import everything, save_weightless, write_jsonl, write_npy, write_texts

FAMILIES = ("bytes", "composing", "pieces", "unigram")
TOGETHER = [*itertools.combinations(FAMILIES, 2), FAMILIES[::-1]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = {
        each: save_weightless(tmp_path_factory.mktemp(each), tokenizer_of(each), vocab_size=512) for each in FAMILIES
    }
    return lambda *families: tuple(saved[family] for family in families)


def prefixes(sequence):
    """For each row, the ids that each model has read."""
    by_model = ([ids[: at + 1].tolist() for at in keep.nonzero()[0]] for ids, keep in sequence.tokenizations)
    return list(zip(*by_model, strict=True))


def listed(sequences):
    return [[(ids.tolist(), keep.tolist()) for ids, keep in each.tokenizations] for each in sequences]


@pytest.mark.parametrize("together", TOGETHER, ids="+".join)
def test_in_every_row_all_models_have_read_the_same_text(together, folders, corpus_of, tmp_path, small_steps):
    rng, tokenizers = random.Random(str(together)), list(map(tokenizer_of, together))
    texts = [random_text(rng) for _ in range(40)]
    for concatenate, truncate, skip_positions in [(True, False, 1), (False, False, 3), (True, True, 1)]:
        source = {"path": write_texts(tmp_path / "a.jsonl", texts), "concatenate": concatenate, "truncate": truncate}
        keys = {"seq_len": rng.randint(20, 60), "skip_positions": skip_positions, "validation_rows": 20}
        corpus = corpus_of(source, models=folders(*together), **keys)
        sequences = everything(corpus.train) + everything(corpus.validation)
        rows = [row for sequence in sequences for row in prefixes(sequence)]

        assert len(rows) > 100
        for row in rows:
            assert len({read_by(family, ids, together) for family, ids in zip(together, row, strict=True)}) == 1, row
            for tokenizer, ids in zip(tokenizers, row, strict=True):
                assert len(ids) > skip_positions and ids[-1] != tokenizer.bos_token_id
                assert tokenizer.bos_token_id in (None, ids[0])
        assert max(len(ids) for sequence in sequences for ids, _ in sequence.tokenizations) <= keys["seq_len"]


def test_every_shared_place_is_served_and_the_rest_are_counted(folders, corpus_of, tmp_path):
    rng, together = random.Random(0), ("bytes", "pieces")
    texts = [f"x{number}" + random_text(rng, WORDS) for number in range(30)]
    source = {"path": write_texts(tmp_path / "a.jsonl", texts), "concatenate": False}
    corpus = corpus_of(source, models=folders(*together), seq_len=512)

    def whole_prefixes(family, text):
        ids = tokenizer_of(family).encode(text, add_special_tokens=False)
        return {read_by(family, ids[: stop + 1], together) for stop in range(len(ids))} - {""}

    shared = [whole_prefixes("bytes", text) & whole_prefixes("pieces", text) for text in texts]
    expected = Counter(prefix for each in shared for prefix in each if "\ufffd" not in prefix)
    rows = [row for sequence in everything(corpus.train) for row in prefixes(sequence)]
    tokens = sum(len(tokenizer_of("bytes").encode(text, add_special_tokens=False)) for text in texts)

    assert Counter(read_by("bytes", ids, together) for ids, _ in rows) == expected
    assert corpus.counts() == {"tokens_unaligned": tokens - len(rows), "tokens_bos": 30, "tokens_skipped_positions": 30}


@pytest.mark.parametrize("concatenate", [True, False])
def test_a_stretch_with_no_shared_place_costs_only_itself(folders, corpus_of, tmp_path, concatenate):
    together, stretch = ("bytes", "composing"), "e\u0301" * 50
    texts = [f"1 2 3 {stretch} 4 5 6 {stretch}", stretch, f"{stretch} 7 8 9"]
    source = {"path": write_texts(tmp_path / "a.jsonl", texts), "concatenate": concatenate}
    corpus = corpus_of(source, models=folders(*together))
    sequences = everything(corpus.train)
    last_read = {read_by("bytes", ids, together)[-1] for sequence in sequences for ids, _ in prefixes(sequence)}

    assert set("235689") <= last_read and "é" not in last_read
    assert max(sequence.length for sequence in sequences) <= 16 and corpus.counts()["tokens_unaligned"] >= 400


@pytest.mark.parametrize("together", [("composing", "pieces"), ("pieces", "bytes", "composing")], ids="+".join)
@pytest.mark.parametrize("seq_len", [32, 1024])
def test_a_conversations_rows_are_the_same_places_in_a_message(together, seq_len, folders, corpus_of, tmp_path):
    rng, contents, talks = random.Random(seq_len), {}, []
    for number in range(16):
        roles = ["system"] * (number % 2) + ["user", "assistant", "user", "assistant"]
        talks.append(
            [{"role": role, "content": rng.choice(["", " \n"]) + random_text(rng, WORDS, 8)} for role in roles]
        )
        for message in talks[-1]:  # A number in front tells which message a row is in.
            message["content"] = re.sub(r"^\s*", f"\\g<0>#{len(contents)}#", message["content"])
            contents[str(len(contents))] = message
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": talk} for talk in talks])
    sequences, seen = everything(corpus_of(path, models=folders(*together), seq_len=seq_len).train), set()

    for sequence in sequences:
        assert sequence.length <= seq_len
        for row, role in zip(prefixes(sequence), sequence.roles[sequence.keep], strict=True):
            read = [read_by(family, ids, together) for family, ids in zip(together, row, strict=True)]
            # What follows the last whole number, or all that was read if the sequence began within this message.
            in_message = {re.sub(r"(?s).*(?<![#\d])(?=#\d*$|#\d+#)", "", text) for text in read}
            assert len(in_message) == 1, read
            if found := re.match(r"#(\d+)#", text := in_message.pop()):
                assert normalized(contents[found[1]]["content"].lstrip(), together).startswith(text)
                assert ROLES[role] == contents[found[1]]["role"]
                seen.add(found[1])
    if seq_len == 1024:  # One template moves the system prompt, so the models do not read it at the same time.
        assert seen == {number for number, message in contents.items() if message["role"] != "system"}
        for model, family in enumerate(together):
            own, jinja = tokenizer_of(family), TEMPLATES.get(family, TEMPLATES["composing"])
            front = [own.bos_token_id] * (family not in TEMPLATES)
            expected = [front + own.apply_chat_template(talk, chat_template=jinja)["input_ids"] for talk in talks]
            assert sorted(each.tokenizations[model].ids.tolist() for each in sequences) == sorted(expected)
    assert len(seen) > 30


def test_a_message_whose_start_one_template_cuts_gives_no_rows(folders, vocabulary_of, corpus_of, tmp_path):
    cutting = "{% for m in messages %}{{ m.role }}:\n{{ m.content.split('</think>')[-1] }}\n{% endfor %}"
    model = save_weightless(tmp_path / "model", tokenizer_of("bytes"), vocab_size=512)
    (tmp_path / "model/chat_template.jinja").write_text(cutting)
    turns = [("user", "1 2"), ("assistant", "<think>3 4</think>5 6"), ("user", "7"), ("assistant", "8 9")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])

    def digits_served(**keys):
        [sequence] = everything(
            corpus_of({"path": path, **keys}, models=(model, *folders("composing")), seq_len=99).train
        )
        return "".join(tokenizer_of("bytes").decode(sequence.ids[sequence.keep]).split())

    assert digits_served() == "12789" and digits_served(roles=["assistant"]) == "89"


def test_a_restart_in_the_middle_of_the_log_gives_the_same_sequences(folders, corpus_of, tmp_path, small_steps):
    rng, models = random.Random(1), folders("pieces", "composing")
    path = write_texts(tmp_path / "a.jsonl", [random_text(rng) for _ in range(80)])
    whole = everything(corpus_of(path, models=models, state_dir=tmp_path / "whole").train)
    begun = corpus_of(path, models=models)
    begun.train.get(20)
    begun.close()

    assert 20 < begun.train.known < len(whole)
    assert listed(everything(corpus_of(path, models=models).train)) == listed(whole)


def test_the_note_of_a_validation_split_has_every_models_tokens(folders, vocabulary_of, tmp_path):
    models, path = folders("pieces", "bytes"), write_texts(tmp_path / "a.jsonl", ["the model reads a text"] * 9)
    config = Config(models=list(models), hook_point="unused", data=[path], seq_len=16)
    given = open_source(config.data[0], tmp_path), AlignedSequencer(config, vocabulary_of(*models), config.data[0])
    first, noted = (hold_out_once(*given, 0, 8, Note(tmp_path, "validation", [])).sequences for _ in range(2))

    assert first[0].others and listed(noted) == listed(first)


def test_the_fingerprint_has_every_tokenizer(folders, corpus_of, tmp_path):
    path = write_texts(tmp_path / "a.jsonl", ["the model reads"])
    one, two, three = (corpus_of(path, models=folders("bytes", other)) for other in ("bytes", "pieces", "unigram"))

    assert two.fingerprint != three.fingerprint and two.cache_name != three.cache_name
    assert not one.train.get(0).others and not [name for name in one.fingerprint if "align" in name]


def test_what_cannot_be_aligned_is_refused_by_name(folders, vocabulary_of, corpus_of, tmp_path, small_steps):
    models, slow = folders("bytes", "pieces"), save_weightless(tmp_path / "slow", transformers.ByT5Tokenizer())
    late = write_jsonl(tmp_path / "late.jsonl", [{"text": "a b"}] * 200 + [{"text": [5, 6, 7]}])

    with pytest.raises(InputError, match=r"ids\.npy.* holds token ids, but the models have different tokenizers"):
        corpus_of(write_npy(tmp_path / "ids.npy", [[5, 6, 7]]), models=models)
    with pytest.raises(InputError, match=r"late\.jsonl.* holds token ids"):
        everything(corpus_of(late, models=models).train)
    with pytest.raises(InputError, match="slow' has a tokenizer that gives no offsets"):
        vocabulary_of(models[0], slow)
    with pytest.raises(InputError, match="leave tokenizer_model out"):
        vocabulary_of(*models, tokenizer_model=1)


def test_tokens_shows_each_models_share_the_places_and_the_buffer_mult(base, tmp_path, capsys):
    whole_words = tiny.byte_tokenizer()
    whole_words.add_tokens([" 123"])
    models = [base, save_weightless(tmp_path / "words", whole_words, vocab_size=512)]
    source = {"path": write_texts(tmp_path / "a.jsonl", [" 123 123 123"]), "concatenate": False}
    config = Config(models=models, hook_point="unused", data=[source], seq_len=16, buffer_mult=10, state_dir=tmp_path)
    report_tokens(config, tmp_path / "counts.json", 1, None)
    out = capsys.readouterr().out

    assert "28.6% of its 14 tokens are served" in out and "80.0% of its 5 tokens are served" in out
    assert "'<bos>· ·1·2·3│ ·1·2·3│ ·1·2·3│<eos>│'" in out and "'<bos>· 123│ 123│ 123│<eos>│'" in out
    assert "set buffer_mult = 38." in out and "tokens_unaligned: 9 " in out
