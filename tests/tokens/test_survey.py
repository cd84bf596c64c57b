"""What a source's first records decide: whether it is packed, and whether its ids are the models'."""

import pydoc_data.topics

import numpy as np
import pytest
import tokenizers
import transformers

from activation_server.errors import InputError
from tests.tiny import BOS, PAD
from tests.tokens.helpers import save_weightless, write_jsonl, write_npy

TEXT = "\n".join(pydoc_data.topics.topics.values())[:150_000]
TALK = {"messages": [{"role": "user", "content": "a"}]}


def ids(*lengths):
    return [{"input_ids": [BOS] + [5] * (length - 1)} for length in lengths]


@pytest.mark.parametrize(
    ("records", "keys", "is_packed"),
    [
        ([{"text": "a"}], {}, False),
        ([{"text": "a"}], {"concatenate": False}, True),
        ([{"text": "a"}, TALK], {}, True),
        (ids(8, 8), {}, False),
        (ids(8, 7), {}, True),
        ([{"input_ids": [BOS, 5] + [PAD] * 14}], {}, True),
    ],
)
def test_packing_is_on_for_short_data_unless_it_is_set(tmp_path, corpus_of, chat, records, keys, is_packed):
    data = [{"path": write_jsonl(tmp_path / "a.jsonl", records), **keys}]
    found = [corpus_of(*data, models=[chat], packing=given).packing for given in (None, False, True)]
    assert found == [is_packed, False, True]


@pytest.mark.parametrize("first", [3, 16])
@pytest.mark.parametrize("name", ["a.jsonl", "a.npy"])
def test_the_first_rows_decide_packing_whatever_the_seed_or_shard(tmp_path, corpus_of, name, first):
    records = ids(*[first] * 128, *[19 - first] * 500)
    if name == "a.npy":
        path = write_npy(tmp_path / name, [(each["input_ids"] + [PAD] * 16)[:16] for each in records])
    else:
        path = write_jsonl(tmp_path / name, records)
    found = {corpus_of(path, packing=None, seed=seed, shards=2, shard=seed % 2).packing for seed in range(3)}
    assert found == {first == 3}


def train(text, style):
    """A BPE tokenizer with 2,000 ids, in the style of GPT-2's or of SentencePiece, or one that cannot decode."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = []
    if style == "sentencepiece":
        backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        if style == "bytes":
            backend.decoder = tokenizers.decoders.ByteLevel()
    names = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, special_tokens=list(names.values()), initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(text.splitlines(keepends=True), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {style: train(TEXT, style) for style in ("bytes", "sentencepiece", "no decoder")}
    found["other"] = train(TEXT[60_000:], "bytes")
    return {
        name: (save_weightless(tmp_path_factory.mktemp("model"), tokenizer, vocab_size=2048), tokenizer)
        for name, tokenizer in found.items()
    }


def cut(tokenizer, texts, length):
    flat = np.concatenate(tokenizer(texts, add_special_tokens=False)["input_ids"])
    return flat[: len(flat) // length * length].reshape(-1, length)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_another_tokenizers_ids_are_refused_unless_the_tokenizer_is_named(tmp_path, corpus_of, models, style):
    model, _ = models[style]
    path = write_npy(tmp_path / "a.npy", cut(models["other"][1], [TEXT[:20_000]], 64))

    with pytest.raises(InputError, match=r"another tokenizer's ids.*set tokenizer = "):
        corpus_of(path, models=[model], seq_len=64)
    assert corpus_of({"path": path, "tokenizer": model}, models=[model], seq_len=64).train.count(5) == 5


@pytest.mark.parametrize(("name", "keys"), [("b.npy", {}), ("val.npy", {"validation_split": "val"})])
def test_foreign_ids_are_found_in_a_later_file_and_in_a_validation_split(tmp_path, corpus_of, models, name, keys):
    model, tokenizer = models["bytes"]
    (folder := tmp_path / "ids").mkdir()
    write_npy(folder / "a.npy", cut(tokenizer, [TEXT[:40_000]], 64)[:128])
    write_npy(folder / name, cut(models["other"][1], [TEXT[:20_000]], 64))

    with pytest.raises(InputError, match="another tokenizer's ids"):
        corpus_of({"path": str(folder), **keys}, models=[model], seq_len=64, validation_rows=100)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece", "no decoder"])
@pytest.mark.parametrize(
    ("texts", "length", "padding"),
    [
        ([TEXT[:20_000]], 64, 0),
        ([TEXT[:20_000]], 9, 0),
        ([TEXT[:20_000]], 16, 48),
        (TEXT[:20_000].splitlines(keepends=True), 64, 0),
        (["The 漢字 naïve 🙂🙂 objects" * 200], 10, 0),
    ],
    ids=["whole", "short", "padded", "line by line", "cut inside characters"],
)
def test_a_tokenizers_own_ids_are_never_refused(tmp_path, corpus_of, models, style, texts, length, padding):
    model, tokenizer = models[style]
    rows = np.pad(cut(tokenizer, texts, length), [(0, 0), (0, padding)], constant_values=PAD)
    assert corpus_of(write_npy(tmp_path / "a.npy", rows), models=[model], seq_len=64).train.count(5) == 5
