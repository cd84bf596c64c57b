"""Small data sets, and plain ways to read a corpus back."""

import json

import numpy as np
import tokenizers
import transformers

from activation_server.sources.conversations import Conversation
from tests import tiny

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}"
)
_ID_OF = tiny.byte_tokenizer().get_vocab()


def save_weightless(folder, tokenizer=None, **settings):
    """A model folder with no weights, so any attempt to read them fails."""
    special = {"pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS}
    transformers.LlamaConfig(**{"vocab_size": tiny.VOCAB_SIZE, **special, **settings}).save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return str(folder)


def other_tokenizer():
    """Its ids are in range for the byte vocabulary, but mean other things."""
    words = tokenizers.models.WordLevel({word: index for index, word in enumerate("uvwxyz")}, unk_token="u")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def sae_lens_json(tokenizer):
    return json.dumps({"sae_lens_version": "6.0.0", "tokenizer_name": tokenizer, "context_size": 2})


def ids_of(text):
    """For printable ASCII, straight from the byte vocabulary."""
    return [_ID_OF[character] for character in text.replace(" ", "Ġ")]


def chat_ids(vocabulary, messages):
    template, conversation = vocabulary.template(), Conversation(messages)
    return vocabulary.encode_with_roles([template.label(conversation, template.render(conversation))])[0][0]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_texts(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def write_npy(path, rows):
    np.save(path, np.array(rows))
    return str(path)


def numbered(count, prefix="doc"):
    """Distinct texts of uneven length."""
    return [f"{prefix}{number}" + "x" * (number * 7 % 23) for number in range(count)]


def everything(sequences):
    return [sequences.get(index) for index in range(sequences.count(10**9))]


def plain(sequences):
    return [(sequence.ids.tolist(), sequence.keep.tolist()) for sequence in everything(sequences)]


def rows(sequences):
    return sorted(sequence.ids.tolist() for sequence in everything(sequences))


def served(sequences):
    return sorted(token for sequence in everything(sequences) for token in sequence.ids[sequence.keep].tolist())


def tokens_of(texts):
    """What packing serves: every byte, and an EOS after each document."""
    return sorted(token for text in texts for token in [*ids_of(text), tiny.EOS])
