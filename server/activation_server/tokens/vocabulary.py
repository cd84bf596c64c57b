"""The one vocabulary that all the models share, and its special ids."""

import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from activation_server.config import Config, Source
from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.storage.digests import digest_json

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
# Some templates write the time, which would change the stream overnight. This macro shadows their clock with Llama 3's
# own default date. (transformers does not let a function through as a template variable.)
_DATE = {"Y": "2024", "y": "24", "B": "July", "b": "Jul", "m": "07", "-m": "7", "d": "26", "-d": "26", "A": "Friday"}
_DATE |= {"a": "Fri", "H": "00", "M": "00", "S": "00"}
_FILL_DATE = "".join(f" | replace('%{code}', '{value}')" for code, value in _DATE.items())
_STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILL_DATE + " }}{% endmacro %}\n"
_PROBE_TEXT = " Ünï\u0308code \ufb01 ½, CAPS isn't\t1234567\r\n\n  if x:  漢字 🙂 "
_PROBE_CONVERSATION = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Vocabulary:
    """Safe to share between threads: nothing changes a tokenizer's settings once this is built."""

    def __init__(self, checkpoints: list[Checkpoint], tokenizers: list[Any], chat_model: int | None) -> None:
        self._first_model = checkpoints[0].label
        self._tokenizer: Any = next((tokenizer for tokenizer in tokenizers if tokenizer is not None), None)
        self._chat = None if chat_model is None else tokenizers[chat_model]
        self._backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if self._backend is not None:  # tokenizer.json may carry the settings of its last use.
            self._backend.no_truncation()
            self._backend.no_padding()

        self.size: int = min(_text_config(checkpoint).vocab_size for checkpoint in checkpoints)
        """Every id is below this: the size of the smallest embedding."""
        holders = [
            _text_config(checkpoint) if tokenizer is None else tokenizer
            for checkpoint, tokenizer in zip(checkpoints, tokenizers, strict=True)
        ]
        self.bos, self.eos, pad = (self._special_id(holders[0], role) for role in ("bos", "eos", "pad"))
        self.pad = self.eos if pad is None else pad  # People pad with EOS where there is no pad token.

        in_template: set[int] = set()
        with suppress(InputError):  # There may be no template.
            in_template = set(self.encode_conversation(_PROBE_CONVERSATION)[1:].tolist())
        others = {self._special_id(holder, role) for holder in holders for role in ("eos", "unk")}
        self.bos_is_content = self.bos in in_template
        """The chat template marks turns with BOS, so past position 0 it is a token like any other."""
        self.pad_is_content = self.pad in in_template | others
        """The pad id has a second meaning, so only a run of it at a row's end is padding."""

    @property
    def has_chat_template(self) -> bool:
        return self._chat is not None

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        if self._tokenizer is None:
            return "".join(self.pieces(ids))
        return self._tokenizer.decode(np.asarray(ids).tolist(), clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _pieces(self) -> dict[int, str]:
        """Those met so far. A recording asks for every token of every sequence."""
        return {}

    def pieces(self, ids: Sequence[int] | np.ndarray) -> list[str]:
        """Each token's own text, or `<id>` for one that has none."""
        if self._tokenizer is None:
            return [f"<{token}>" for token in ids]
        # SentencePiece drops the space that opens a text, so each token is decoded behind another.
        lead, tokens = self._encode(["a"])[0].tolist(), np.asarray(ids).tolist()
        skip = len(self.decode(lead))
        for token in set(tokens) - self._pieces.keys():
            self._pieces[token] = self.decode([*lead, token])[skip:] or f"<{token}>"
        return [self._pieces[token] for token in tokens]

    def encode_text(self, text: str) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {one_line(error)}") from error
        return self.with_bos(self.encode_batch([text])[0])

    def encode_conversation(self, messages: Sequence[dict[str, Any]]) -> np.ndarray:
        return self.encode_text(self.render(messages))

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """int32 ids, with no special tokens added."""
        encoded = self._encode(texts)
        for ids in encoded:
            if len(ids) and ids.max() >= self.size:
                raise InputError(
                    f"the tokenizer gives id {ids.max()} for {self.decode([ids.max()])!r}, but a model has only "
                    f"{self.size} embeddings. Remove that token from the text, or use the model's own tokenizer."
                )
        return encoded

    def render(self, messages: Sequence[dict[str, Any]]) -> str:
        """A conversation as the chat template writes it."""
        if self._chat is None:
            raise InputError("none of the models has a chat template. Add one that has, or give plain text.")
        # A template would write a missing or structured content as nothing, or as Python's repr.
        if not messages or not all(_is_message(message) for message in messages):
            raise InputError("a conversation must be a list of messages, each with a text 'role' and 'content'.")
        try:
            template = _STOPPED_CLOCK + self._chat.get_chat_template()
            return self._chat.apply_chat_template(list(messages), chat_template=template, tokenize=False)
        except Exception as error:  # A template can raise anything.
            raise InputError(f"the chat template rejects the conversation: {one_line(error)!r}") from error

    def with_bos(self, ids: np.ndarray) -> np.ndarray:
        if self.bos is None or (len(ids) and ids[0] == self.bos):
            return ids
        return np.concatenate(([self.bos], ids), dtype=np.int32)

    def check_source(self, source: Source, trust_remote_code: bool) -> None:
        """Refuses a source that names another tokenizer: its ids may be in range, yet mean other things."""
        if source.tokenizer is None:
            return
        named = _load_tokenizer(source.tokenizer, {"trust_remote_code": trust_remote_code})
        if named is None or self._tokenizer is None:
            lacking = source.tokenizer if named is None else self._first_model
            raise InputError(f"{source.label} names a tokenizer to compare, but {lacking!r} has no tokenizer files.")
        if difference := _difference(named, self._tokenizer):
            raise InputError(
                f"{source.label} was tokenized with {source.tokenizer!r}, whose vocabulary is not that of "
                f"{self._first_model!r}: {difference}. Use the text, or a copy tokenized for these models."
            )

    def fingerprint(self) -> dict[str, Any]:
        return {
            "tokenizer": None if self._tokenizer is None else self._digest_tokenizer(),
            "chat_template": self._chat and digest_json([self._chat.chat_template, self._chat.special_tokens_map]),
            "vocabulary_size": self.size,  # Logged ids were checked against it.
            "bos": self.bos,
            "eos": self.eos,
            "pad": self.pad,
            "pad_is_content": self.pad_is_content,
        }

    def _digest_tokenizer(self) -> str:
        # The probe stands for the normalizer and the splitting rules, whose saved form changes between versions.
        merges = [] if self._backend is None else json.loads(self._backend.to_str())["model"].get("merges", [])
        return digest_json([self._tokenizer.get_vocab(), merges, self._encode([_PROBE_TEXT])[0].tolist()])

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        if not texts:
            return []
        if self._tokenizer is None:
            raise InputError(
                f"model {self._first_model!r} has no tokenizer files, so it cannot take text. "
                "Save its tokenizer in its folder, or give token ids."
            )
        if self._backend is None:
            rows = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        else:  # This skips the offsets and masks that the wrapper builds.
            rows = [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [np.array(row, dtype=np.int32) for row in rows]

    def _special_id(self, holder: Any, role: str) -> int | None:
        value = getattr(holder, f"{role}_token_id", None)
        if isinstance(value, list):
            value = value[0] if value else None
        # A small model's config often keeps its architecture's default ids, which its embedding lacks.
        return value if value is not None and 0 <= value < self.size else None


def load_vocabulary(config: Config, checkpoints: list[Checkpoint]) -> Vocabulary:
    tokenizers = [_load_tokenizer(checkpoint.base.name, checkpoint.load_options) for checkpoint in checkpoints]
    _check_agreement(checkpoints, tokenizers)
    lenders = [index for index, tokenizer in enumerate(tokenizers) if getattr(tokenizer, "chat_template", None)]
    if config.chat_model is None:
        return Vocabulary(checkpoints, tokenizers, max(lenders, default=None))
    if config.chat_model not in lenders:
        raise InputError(
            f"chat_model = {config.chat_model}, but {checkpoints[config.chat_model].label!r} has no chat template. "
            "Name a model that has one, or leave chat_model out."
        )
    return Vocabulary(checkpoints, tokenizers, config.chat_model)


def _load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    """None for a model that comes without one."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder) if folder.is_dir() else name, **options)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"the tokenizer of {name!r} cannot be loaded: {one_line(error)}") from error
    # Given no vocabulary file, transformers builds a tokenizer of special tokens alone, and says nothing.
    return tokenizer if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1 else None


def _check_agreement(checkpoints: list[Checkpoint], tokenizers: list[Any]) -> None:
    reference = next((index for index, tokenizer in enumerate(tokenizers) if tokenizer is not None), 0)
    for index, tokenizer in enumerate(tokenizers):
        if index == reference:
            continue
        if tokenizer is None:
            sizes = [_text_config(checkpoints[which]).vocab_size for which in (reference, index)]
            difference = f"they have {sizes[0]} and {sizes[1]} embeddings" if sizes[0] != sizes[1] else None
        else:
            difference = _difference(tokenizers[reference], tokenizer)
        if difference:
            raise InputError(
                f"models {checkpoints[reference].label!r} and {checkpoints[index].label!r} have different "
                f"vocabularies: {difference}. Every model reads the same ids, so they must share a tokenizer."
            )


def _difference(first: Any, second: Any) -> str | None:
    one, other = ({index: token for token, index in side.get_vocab().items()} for side in (first, second))
    if one == other:
        return None
    index = min(index for index in one.keys() | other.keys() if one.get(index) != other.get(index))
    tokens = [repr(side[index]) if index in side else "unused" for side in (one, other)]
    return (
        f"they have {len(one)} and {len(other)} tokens, and id {index} is {tokens[0]} in one, {tokens[1]} in the other"
    )


def _text_config(checkpoint: Checkpoint) -> Any:
    return checkpoint.architecture.get_text_config()


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))
