"""Small tokenizers of four families, trained here, and texts that they divide differently."""

import functools
import json
import random
import re
import unicodedata

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIALS = ["<|endoftext|>", "<|im_end|>", "<s>", "</s>", "<unk>"]
WORDS = [
    *("the", "model", "reads", "a", "text", "and", "then", "tokenizes", "every", "word", "of", "it", "differently"),
    *("isn't", "1234567", "x=y;", "(no)"),
    *("café", "cafe\u0301", "naïve", "nai\u0308ve", "Vie\u0302\u0323t", "q\u0301\u0323", "a\u0316\u0301", "\u212b"),
    *("漢字", "日本語の文", "한국어", unicodedata.normalize("NFD", "한국"), "हिन्दी", "🙂", "👩\u200d👩\u200d👧", "🇳🇴"),
    *("\ufb01ne", "½", "“quoted”", "\u00a0", "  ", "     ", "\n", "\n\n", "\t", "\r\n"),
]
TEMPLATES = {
    # It adds a system prompt of its own, and keeps the messages' whitespace.
    "composing": "{% if messages[0].role != 'system' %}system\nthe model reads<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}",
    # It trims the messages, moves the system prompt into the last turn, and writes nothing after that turn.
    "pieces": "{{ bos_token }}{% for m in messages if m.role != 'system' %}[{{ m.role }}]\n"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content | trim }}{% if not loop.last %}{{ eos_token }}{% endif %}{% endfor %}",
}


def random_text(rng, words=WORDS + SPECIALS[:4], most=30):
    return "".join(rng.choice(["", " ", " ", " "]) + rng.choice(words) for _ in range(rng.randint(1, most)))


@functools.cache
def tokenizer_of(family):
    """`bytes` is like GPT-2's and `composing` like Qwen's. `pieces` is like Llama 2's and `unigram` like XGLM's."""
    rng = random.Random(family)
    texts = [random_text(rng, rng.sample(WORDS, 12)) for _ in range(60)]
    if family in ("bytes", "composing"):
        backend, end = Tokenizer(models.BPE()), SPECIALS[family == "composing"]
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        size, special = 400, {"bos_token": end, "eos_token": end}
        if family == "composing":
            backend.normalizer, size, special = normalizers.NFC(), 360, {"eos_token": end}
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": [end]}
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    else:
        backend, special = _sentence_pieces(texts, family == "unigram"), {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATES.get(family), **special
    )


def _sentence_pieces(texts, is_unigram):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    texts = [text.replace("🙂", "").replace("語", "") for text in texts]  # These fall back to bytes.
    trained.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=170, show_progress=False))
    saved = json.loads(trained.to_str())["model"]
    pieces = [*SPECIALS[2:], *(f"<0x{byte:02X}>" for byte in range(256)), *saved["vocab"]]
    if is_unigram:
        backend = Tokenizer(models.Unigram([(piece, -1 - id / 1000) for id, piece in enumerate(pieces)], 2, True))
        backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
    else:
        vocab = {piece: id for id, piece in enumerate(pieces)}
        backend = Tokenizer(models.BPE(vocab, list(map(tuple, saved["merges"])), unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = trained.pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def read_by(family, ids, together):
    """What a model has read, decoded, and normalized as far as any of the families that run `together` normalizes."""
    text = tokenizer_of(family).decode(list(ids), clean_up_tokenization_spaces=False)
    # Each model has its own BOS and EOS, and SentencePiece opens a document with a space.
    space = " *" if {"pieces", "unigram"} & set(together) else ""
    text = normalized(text, together)
    return re.sub(f"(^|{'|'.join(map(re.escape, SPECIALS))}){space}", "§", text).lstrip("§")


def normalized(text, together):
    if "unigram" in together:
        return re.sub(" +", " ", unicodedata.normalize("NFKC", text))
    return unicodedata.normalize("NFC", text) if "composing" in together else text
