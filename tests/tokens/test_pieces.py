"""Tokens' pieces of text, under the kinds of tokenizer that split, trim, normalize and lose characters."""

import random

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from activation_server.tokens.pieces import cut_at
from tests.tiny import BOS
from tests.tokens.helpers import ids_of, save_weightless

APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"
WORDS = ["object", f"{APOSTROPHE}s", " ", "\n  ", "漢字", "🙂", "cafe\u0301", "\ufffd", "A", " the", "é"]
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>"]


def texts(count):
    rng = random.Random(count)
    return ["".join(rng.choices(WORDS, k=rng.randrange(12))) for _ in range(count)]


def trained(kind):
    """So few merges that tokens end inside characters, and span the end of one and the start of the next."""
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=kind == "sentencepiece"))
    trainer = {"vocab_size": 280, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        trainer |= {"special_tokens": SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)], "limit_alphabet": 9}
    elif kind == "lossy":
        backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
        trainer |= {"limit_alphabet": 9}
    else:
        backend.normalizer = normalizers.NFC() if kind == "normalizing" else None
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        trainer |= {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(texts(50), trainers.BpeTrainer(**trainer))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")


@pytest.mark.parametrize("kind", ["bytes", "normalizing", "sentencepiece", "lossy"])
def test_pieces_join_to_the_text(kind, vocabulary_of, tmp_path):
    tokenizer = trained(kind)
    vocabulary = vocabulary_of(save_weightless(tmp_path, tokenizer, vocab_size=300))

    for text in texts(200):
        ids = tokenizer(text).input_ids
        pieces = vocabulary.pieces_of_text(text)
        assert len(pieces) == len(ids) and ("".join(pieces) == text or not ids)
        # A sequence may begin or end inside a character. SentencePiece's own decoding then loses its neighbours too.
        for part in {"lossy": [], "sentencepiece": [ids]}.get(kind, [ids, ids[1:], ids[:-1]]):
            assert "".join(vocabulary.pieces(part)) == tokenizer.decode(part)
        for piece, alone in zip(pieces, map(tokenizer.decode, ids), strict=True):
            assert piece == alone or "\ufffd" in alone or kind != "bytes"


def test_an_accent_that_a_normalizer_has_merged_stays_with_its_letter():
    assert cut_at("e\u0301 b", np.array([[0, 1], [3, 4]])) == ["e\u0301", " b"]


def test_a_character_of_several_tokens_is_in_the_last(base, vocabulary_of):
    vocabulary = vocabulary_of(base)

    assert vocabulary.pieces(vocabulary.encode_text(f"t{APOSTROPHE}s")) == ["<bos>", "t", "", "", APOSTROPHE, "s"]
    assert vocabulary.pieces([BOS, *ids_of("a .")]) == ["<bos>", "a", " ", "."]
