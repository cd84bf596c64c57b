"""The models' tokenizers, chat templates and special ids."""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from activation_server.config import Config, Source
from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.sources.conversations import Conversation
from activation_server.storage.digests import digest_json
from activation_server.tokens.alignment import ALIGNMENT_VERSION
from activation_server.tokens.chat_template import ChatTemplate, Rendering
from activation_server.tokens.pieces import cut_at, find_offsets, whole_characters
from activation_server.tokens.roles import token_roles
from activation_server.tokens.tokenizer_files import (
    adapted_tokenizer,
    difference,
    load_tokenizer,
    read_template,
    special_ids,
)

_CACHED_PIECES = 1 << 18
_PROBE_TEXT = " Ünï\u0308code \ufb01 ½, CAPS isn't\t1234567\r\n\n  if x:  漢字 🙂 "
_PROBE_CONVERSATION = Conversation([{"role": role, "content": "a"} for role in ("user", "assistant", "user")])


class Vocabulary:
    """The models' tokenizer, chat template and special ids. Where the models' tokenizers differ, the first model's.

    It is safe to share between threads, because nothing changes a tokenizer's settings once it is built.
    """

    def __init__(
        self, config: Config, checkpoints: list[Checkpoint], tokenizers: list[Any], adapted: list[Any]
    ) -> None:
        """`tokenizers` are the base models', and `adapted` are those with what their adapters bring."""
        lender = config.tokenizer_model
        self.model = checkpoints[lender or 0].label
        """The label of the model whose tokenizer this is."""
        self._tokenizer: Any = next(filter(_exists, tokenizers), None) if lender is None else adapted[lender]
        self._chat = _find_template(config, adapted)
        self._base_chat = _find_template(config, tokenizers)
        """Without what adapters bring, so that adding an adapter changes no sequence of text or token ids."""
        self._chat_tokenizer = self._chat.tokenizer if self._chat and lender is None else self._tokenizer
        self._digests: dict[int, str] = {}
        self.has_tokenizer = self._tokenizer is not None
        self.normalizes = getattr(getattr(self._tokenizer, "backend_tokenizer", None), "normalizer", None) is not None
        self.others: list[Vocabulary] = []
        """Where the models' tokenizers differ, one for each model after the first."""
        self.borrows_template = self._base_chat is None
        """Of one among different tokenizers: its model has no chat template of its own."""

        self.size: int = min(map(_embeddings, checkpoints))
        """Every id is below this: the size of the smallest embedding."""
        holders = [
            _text_config(checkpoint) if tokenizer is None else tokenizer
            for checkpoint, tokenizer in zip(checkpoints, tokenizers, strict=True)
        ]
        first = holders[0] if lender is None else self._tokenizer
        self.bos, self.eos, pad = (self._special_id(first, role) for role in ("bos", "eos", "pad"))
        self.pad = self.eos if pad is None else pad  # People pad with EOS where there is no pad token.
        self.separator = np.array([each for each in (self.eos, self.bos) if each is not None][:1], np.int32)
        """What follows each document of text: one id, or none."""

        in_template: set[int] = set()
        if self._base_chat:
            with suppress(InputError):  # The template may reject the probe.
                in_template = set(self.encode_text(self._base_chat.render(_PROBE_CONVERSATION))[1:].tolist())
        others = {self._special_id(holder, role) for holder in holders for role in ("eos", "unk")}
        self.bos_is_content = self.bos in in_template
        """The chat template marks turns with BOS, so past position 0 it is a token like any other."""
        self.pad_is_content = self.pad in in_template | others
        """The pad id has a second meaning, so only a run of it at a row's end is padding."""
        named = {self._special_id(holder, role) for holder in holders for role in ("bos", "eos", "pad")}
        self.special_ids = {*named, *(each for one in filter(_exists, adapted) for each in special_ids(one))} - {None}
        """Of any of the models. Another tokenizer may have padded with one."""
        self.closing_ids = in_template | others | {getattr(one, "eos_token_id", None) for one in adapted}
        """Those that may end a document or a turn."""

    @property
    def by_model(self) -> list["Vocabulary"]:
        """One for each model, or one for all."""
        return [self, *self.others]

    def template(self) -> ChatTemplate:
        if self._chat is None:
            raise InputError(
                "none of the models has a chat template. Add one that has, set chat_template to a Jinja file, "
                "or give plain text."
            )
        return self._chat

    @functools.cached_property
    def chat_digest(self) -> str:
        """Names what conversations and the padding of token rows depend on, beside the `fingerprint`."""
        ids = [sorted(group - {None}) for group in (self.special_ids, self.closing_ids)]  # type: ignore[type-var]
        return digest_json([self._chat and self._chat.digest, self._digest(self._chat_tokenizer), ids])

    def decode(self, ids: Sequence[int] | np.ndarray, is_conversation: bool = False) -> str:
        tokenizer = self._chat_tokenizer if is_conversation else self._tokenizer
        if tokenizer is None:
            return "".join(self.pieces(ids))
        return tokenizer.decode(np.asarray(ids).tolist(), clean_up_tokenization_spaces=False)

    def pieces(self, ids: Sequence[int] | np.ndarray, is_conversation: bool = False) -> list[str]:
        """Each token's piece of the sequence's text. A character of several tokens is in the last of them."""
        return whole_characters(np.asarray(ids).tolist(), self._texts_of[is_conversation])

    def token_text(self, token: int, is_conversation: bool = False) -> str:
        """The text of a token that stands alone, or `<id>` for one that has none."""
        return self._texts_of[is_conversation]((int(token),))

    def pieces_of_text(self, text: str, is_conversation: bool = False) -> list[str]:
        """The text, cut into its tokens. Unlike `pieces`, this keeps what the tokenizer normalizes or does not know."""
        [(ids, offsets)] = self.encode_with_offsets([text], is_conversation)
        # Decoding comes first, because offsets may leave out a token's spaces.
        return decoded if "".join(decoded := self.pieces(ids, is_conversation)) == text else cut_at(text, offsets)

    @functools.cached_property
    def _texts_of(self) -> list[Callable[[tuple[int, ...]], str]]:
        """For text and for conversations. They are cached, because a recording asks for every token."""
        # SentencePiece drops the space that opens a text, so tokens are decoded behind another.
        lead = self._encode(self._tokenizer, ["a"])[0].tolist() if self.has_tokenizer else None

        def text_of(is_conversation: bool, ids: tuple[int, ...]) -> str:
            if lead is None:
                return f"<{ids[0]}>"
            skip = len(self.decode(lead, is_conversation))
            return self.decode([*lead, *ids], is_conversation)[skip:] or f"<{ids[0]}>"

        return [functools.lru_cache(_CACHED_PIECES)(functools.partial(text_of, kind)) for kind in (False, True)]

    def encode_text(self, text: str) -> np.ndarray:
        return self.with_bos(self.encode_batch([_unicode(text)])[0])

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """int32 ids, with no special tokens added."""
        return [self._checked(ids) for ids in self._encode(self._tokenizer, texts)]

    def encode_again(self, rows: list[list[int]]) -> list[list[int]]:
        """The ids of each row's decoded text. They may be past `size`."""
        return [ids.tolist() for ids in self._encode(self._tokenizer, [self.decode(row) for row in rows])]

    def encode_with_roles(self, renderings: list[Rendering]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each conversation's ids, with no special tokens added, and their roles."""
        encoded = self.encode_with_offsets([rendering.text for rendering in renderings], True)
        return [
            (ids, token_roles(rendering.roles, offsets))
            for (ids, offsets), rendering in zip(encoded, renderings, strict=True)
        ]

    def encode_with_offsets(
        self, texts: list[str], is_conversation: bool = False
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, with no special tokens added, and the span of characters of each as [tokens, 2]."""
        tokenizer = self._chat_tokenizer if is_conversation else self._tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            encodings = backend.encode_batch(texts, add_special_tokens=False)
            rows = [np.array(each.ids, np.int32) for each in encodings]
            offsets = [np.fromiter(chain.from_iterable(each.offsets), np.int64).reshape(-1, 2) for each in encodings]
        else:
            rows = self._encode(tokenizer, texts)
            pieces = ([self.token_text(token, is_conversation) for token in ids] for ids in rows)
            offsets = list(map(find_offsets, texts, pieces))
        return [(self._checked(ids, is_conversation), spans) for ids, spans in zip(rows, offsets, strict=True)]

    def with_bos(self, ids: np.ndarray) -> np.ndarray:
        if self.bos is None or (len(ids) and ids[0] == self.bos):
            return ids
        return np.concatenate(([self.bos], ids), dtype=np.int32)

    def check_source(self, source: Source, trust_remote_code: bool) -> None:
        """Refuses a source that names another tokenizer: its ids may be in range, yet mean other things."""
        if source.tokenizer is None:
            return
        named = load_tokenizer(source.tokenizer, {"trust_remote_code": trust_remote_code})
        if named is None or self._tokenizer is None:
            lacking = source.tokenizer if named is None else self.model
            raise InputError(f"{source.label} names a tokenizer to compare, but {lacking!r} has no tokenizer files.")
        if found := difference(named, self._tokenizer, f"{source.tokenizer!r} and {self.model!r}"):
            raise InputError(
                f"{source.label} was tokenized with {source.tokenizer!r}, whose vocabulary is not that of "
                f"{self.model!r}: {found}. Use the text, or a copy tokenized for these models."
            )

    def fingerprint(self) -> dict[str, Any]:
        fields = {
            "tokenizer": self._digest(self._tokenizer),
            "chat_template": self._base_chat and self._base_chat.digest,
            "vocabulary_size": self.size,  # Logged ids were checked against it.
            "bos": self.bos,
            "eos": self.eos,
            "pad": self.pad,
            "pad_is_content": self.pad_is_content,
        }
        if self.others:
            parts = [self.chat_digest, *([own.fingerprint(), own.chat_digest] for own in self.others)]
            fields |= {"alignment version": ALIGNMENT_VERSION, "aligned tokenizers": digest_json(parts)}
        return fields

    def _digest(self, tokenizer: Any) -> str | None:
        if tokenizer is not None and id(tokenizer) not in self._digests:
            backend = getattr(tokenizer, "backend_tokenizer", None)
            merges = [] if backend is None else json.loads(backend.to_str())["model"].get("merges", [])
            # The probe stands for the normalizer and the splitting rules, whose saved form changes between versions.
            probe = self._encode(tokenizer, [_PROBE_TEXT])[0].tolist()
            self._digests[id(tokenizer)] = digest_json([tokenizer.get_vocab(), merges, probe])
        return self._digests.get(id(tokenizer))

    def _checked(self, ids: np.ndarray, is_conversation: bool = False) -> np.ndarray:
        if len(ids) and ids.max() >= self.size:
            other = (
                "set chat_template to one that does not write it"
                if is_conversation
                else "use the model's own tokenizer"
            )
            raise InputError(
                f"the tokenizer gives id {ids.max()} for {self.decode([ids.max()], is_conversation)!r}, but a model "
                f"has only {self.size} embeddings. Remove that token from the text, or {other}."
            )
        return ids

    def _encode(self, tokenizer: Any, texts: list[str]) -> list[np.ndarray]:
        if not texts:
            return []
        if tokenizer is None:
            raise InputError(
                f"model {self.model!r} has no tokenizer files, so it cannot take text. "
                "Save its tokenizer in its folder, or give token ids."
            )
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        else:  # This skips the offsets and masks that the wrapper builds.
            rows = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [np.array(row, dtype=np.int32) for row in rows]

    def _special_id(self, holder: Any, role: str) -> int | None:
        value = getattr(holder, f"{role}_token_id", None)
        if isinstance(value, list):
            value = value[0] if value else None
        # A small model's config often keeps its architecture's default ids, which its embedding lacks.
        return value if value is not None and 0 <= value < self.size else None


def load_vocabulary(config: Config, checkpoints: list[Checkpoint]) -> Vocabulary:
    tokenizers = [load_tokenizer(checkpoint.base.name, checkpoint.load_options) for checkpoint in checkpoints]
    adapted = list(map(adapted_tokenizer, checkpoints, tokenizers))
    if (index := config.tokenizer_model) is not None and adapted[index] is None:
        raise InputError(
            f"tokenizer_model = {index}, but {checkpoints[index].label!r} has no tokenizer files. Name another model."
        )
    if config.chat_model is not None and _find_template(config, adapted) is None:
        raise InputError(
            f"chat_model = {config.chat_model}, but {checkpoints[config.chat_model].label!r} has no chat template. "
            "Name a model that has one, or leave chat_model out."
        )
    if not (found := _disagreement(checkpoints, adapted)):
        return Vocabulary(config, checkpoints, tokenizers, adapted)
    if config.tokenizer_model is not None:
        raise InputError(f"{found}. So each reads its own tokens, and none can lend them: leave tokenizer_model out.")
    for checkpoint, tokenizer in zip(checkpoints, adapted, strict=True):
        if not hasattr(tokenizer, "backend_tokenizer"):
            fault = "has no tokenizer files" if tokenizer is None else "has a tokenizer that gives no offsets"
            raise InputError(
                f"{found}. Their tokens are then matched by their places in the text, but {checkpoint.label!r} "
                f"{fault}. Save a fast tokenizer, as tokenizer.json, in its folder."
            )
    first, *others = (_own_vocabulary(config, checkpoints, adapted, model) for model in range(len(checkpoints)))
    first.others = others
    return first


def _own_vocabulary(config: Config, checkpoints: list[Checkpoint], tokenizers: list[Any], model: int) -> Vocabulary:
    """One model's, among different tokenizers. It has its own chat template, or else `chat_model`'s."""
    tokenizer, chat = copy.copy(tokenizers[model]), _find_template(config, tokenizers)
    tokenizer.backend_tokenizer.post_processor = None  # It may trim the spaces from offsets, and has no other use here.
    if chat and (not tokenizer.chat_template or tokenizer.chat_template == chat.tokenizer.chat_template):
        tokenizer.chat_template = chat.jinja
    alone = config.model_copy(update={"tokenizer_model": 0, "chat_model": None, "chat_template": None})
    return Vocabulary(alone, [checkpoints[model]], [tokenizers[model]], [tokenizer])


def _find_template(config: Config, tokenizers: list[Any]) -> ChatTemplate | None:
    present = list(filter(_exists, tokenizers if config.chat_model is None else [tokenizers[config.chat_model]]))
    lenders = [tokenizer for tokenizer in present if tokenizer.chat_template]
    if config.chat_template and present:
        return ChatTemplate((lenders or present)[-1], read_template(config.chat_template))
    return ChatTemplate(lenders[-1], lenders[-1].chat_template) if lenders else None


def _disagreement(checkpoints: list[Checkpoint], tokenizers: list[Any]) -> str | None:
    """How two of the models' vocabularies differ. None if all can read the same ids."""
    reference = next((index for index, tokenizer in enumerate(tokenizers) if tokenizer is not None), 0)
    for index, tokenizer in enumerate(tokenizers):
        if index == reference:
            continue
        if tokenizer is None:
            sizes = [_text_config(checkpoints[which]).vocab_size for which in (reference, index)]
            found = f"they have {sizes[0]} and {sizes[1]} embeddings" if sizes[0] != sizes[1] else None
        else:
            names = f"Models {checkpoints[reference].label!r} and {checkpoints[index].label!r}"
            found = difference(tokenizers[reference], tokenizer, names)
        if found:
            labels = f"{checkpoints[reference].label!r} and {checkpoints[index].label!r}"
            return f"models {labels} have different vocabularies: {found}"
    return None


def _exists(tokenizer: Any) -> bool:
    return tokenizer is not None


def _embeddings(checkpoint: Checkpoint) -> int:
    if checkpoint.adapter:
        from activation_server.models.adapters import adapter_embeddings  # It imports torch.

        return adapter_embeddings(checkpoint) or _text_config(checkpoint).vocab_size
    return _text_config(checkpoint).vocab_size


def _text_config(checkpoint: Checkpoint) -> Any:
    return checkpoint.architecture.get_text_config()


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: {one_line(error)}") from error
    return text
