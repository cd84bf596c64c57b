"""Turns a prompt into tokens, by the code that reads a file's records."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.sources.conversations import CONVERSATION_COLUMNS
from activation_server.sources.documents import read_record
from activation_server.tokens.aligned_sequencer import align_conversations, align_texts, behind_bos, token_ids_refused
from activation_server.tokens.roles import TEXT_ROLE, UNKNOWN_ROLE
from activation_server.tokens.sequences import Tokenization, TokenSequence
from activation_server.tokens.vocabulary import Vocabulary


class Record(NamedTuple):
    """A conversation as a file would hold it, with the variables that its source would set."""

    fields: dict[str, Any]
    template_args: dict[str, Any]


Given = str | Record | np.ndarray
"""Text gets one BOS, and a conversation exactly its template's ids. Token ids run as they are."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt that is ready to run."""

    text: str
    """What the cache files it under: the text, the conversation as its template writes it, or the ids decoded."""
    sequence: TokenSequence
    tokens: list[str]
    warnings: tuple[str, ...] = ()
    others: tuple["EncodedPrompt", ...] = ()
    """Where the models' tokenizers differ, the same prompt as each model after the first reads it."""

    @property
    def token_ids(self) -> np.ndarray:
        return self.sequence.ids


class PromptReader:
    """Encodes prompts for one config's models. It may be used from any thread."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self._config, self._vocabulary = config, vocabulary
        given = [item for source in config.data for item in (source.template_args or {}).items()]
        self._template_args = {name: value for name, value in given if all(b == value for a, b in given if a == name)}
        """The variables on which the sources agree, so that a prompt is rendered as the stream's conversations are."""

    def encode(self, given: Given) -> EncodedPrompt:
        """Raises `InputError` for a prompt that cannot be run."""
        if isinstance(given, Record):
            return self._conversation(given)
        vocabulary = self._vocabulary
        if isinstance(given, np.ndarray):
            if vocabulary.others:
                raise token_ids_refused("The prompt")
            sequence = self._sequence([_all_kept(given)], np.full(len(given), UNKNOWN_ROLE, np.uint8))
            return EncodedPrompt(vocabulary.decode(given), sequence, vocabulary.pieces(given))
        if vocabulary.others:
            tokenizations = behind_bos(vocabulary, align_texts(vocabulary, [given])[0])
        else:
            tokenizations = [_all_kept(vocabulary.encode_text(given))]
        sequence = self._sequence(tokenizations, np.full(len(tokenizations[0].ids), TEXT_ROLE, np.uint8))
        return self._prompt(sequence, [given] * len(tokenizations), is_conversation=False)

    def _conversation(self, record: Record) -> EncodedPrompt:
        column = next((name for name in CONVERSATION_COLUMNS if name in record.fields), "messages")
        fields = {column: None} | record.fields
        if not (read := read_record(fields[column], fields, column, None, "The prompt").conversation):
            raise InputError(f"The prompt's {column!r} is not a list of messages.")
        vocabulary, own = self._vocabulary, read.template_args or {}
        templates = [each.template() for each in vocabulary.by_model]
        conversation = read._replace(template_args=self._template_args | record.template_args | own)
        renderings = [template.label(conversation, template.render(conversation)) for template in templates]
        if vocabulary.others:
            sequence = self._sequence(*align_conversations(vocabulary, [renderings])[0])
        else:
            [(ids, roles)] = vocabulary.encode_with_roles(renderings)
            sequence = self._sequence([_all_kept(ids)], roles)
        warnings = [
            f"The chat template has no variable {name[:60]!r}, so setting it changes nothing."
            for name in record.template_args
            if not any(template.knows(name) for template in templates)
        ]
        if not all(rendering.is_whole for rendering in renderings):
            warnings.append(
                "The chat template leaves out a part of a prompt, such as reasoning, tools or a turn, as it does in "
                "the stream. The result's text shows what the models read."
            )
        prompt = self._prompt(sequence, [rendering.text for rendering in renderings], is_conversation=True)
        return replace(prompt, warnings=tuple(warnings))

    def _sequence(self, tokenizations: list[Tokenization], roles: np.ndarray) -> TokenSequence:
        seq_len, skipped = self._config.seq_len, self._config.skip_positions
        for own, (ids, _) in zip(self._vocabulary.by_model, tokenizations, strict=True):
            if not 1 <= len(ids) <= seq_len:
                whose = f" for {own.model!r}" if self._vocabulary.others else ""
                raise InputError(f"The prompt has {len(ids):,} tokens{whose}, and must have 1 to seq_len = {seq_len}.")
            if ids.max() >= own.size:
                raise InputError(f"The prompt has id {ids.max()}, but the models' ids are 0 to {own.size - 1}.")
        served = np.min([keep.nonzero()[0] for _, keep in tokenizations], axis=0) >= skipped
        (ids, keep), *others = (each.narrowed(served) for each in tokenizations)
        return TokenSequence(ids.astype(np.int32), keep, "prompt", roles=roles, others=tuple(others))

    def _prompt(self, sequence: TokenSequence, texts: list[str], is_conversation: bool) -> EncodedPrompt:
        prompts = []
        for own, text, (ids, keep) in zip(self._vocabulary.by_model, texts, sequence.tokenizations, strict=True):
            pieces = own.pieces_of_text(text, is_conversation)
            bos = own.pieces(ids[: len(ids) - len(pieces)])
            prompts.append(EncodedPrompt(text, TokenSequence(ids, keep, sequence.source), bos + pieces))
        return replace(prompts[0], sequence=sequence, others=tuple(prompts[1:]))


def _all_kept(ids: np.ndarray) -> Tokenization:
    return Tokenization(ids, np.ones(len(ids), bool))
