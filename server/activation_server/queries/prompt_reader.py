"""Turns a prompt into tokens, by the code that reads a file's records."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.sources.conversations import CONVERSATION_COLUMNS
from activation_server.sources.documents import read_record
from activation_server.tokens.roles import TEXT_ROLE, UNKNOWN_ROLE
from activation_server.tokens.sequences import TokenSequence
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
            sequence = self._sequence(given, np.full(len(given), UNKNOWN_ROLE, np.uint8))
            return EncodedPrompt(vocabulary.decode(given), sequence, vocabulary.pieces(given))
        ids = vocabulary.encode_text(given)
        sequence, pieces = self._sequence(ids, np.full(len(ids), TEXT_ROLE, np.uint8)), vocabulary.pieces_of_text(given)
        return EncodedPrompt(given, sequence, vocabulary.pieces(ids[: len(ids) - len(pieces)]) + pieces)

    def _conversation(self, record: Record) -> EncodedPrompt:
        column = next((name for name in CONVERSATION_COLUMNS if name in record.fields), "messages")
        fields = {column: None} | record.fields
        if not (read := read_record(fields[column], fields, column, None, "The prompt").conversation):
            raise InputError(f"The prompt's {column!r} is not a list of messages.")
        template, own = self._vocabulary.template(), read.template_args or {}
        conversation = read._replace(template_args=self._template_args | record.template_args | own)
        rendering = template.label(conversation, template.render(conversation))
        sequence = self._sequence(*self._vocabulary.encode_with_roles([rendering])[0])
        warnings = [
            f"The chat template has no variable {name[:60]!r}, so setting it changes nothing."
            for name in record.template_args
            if not template.knows(name)
        ]
        if not rendering.is_whole:
            warnings.append(
                "The chat template leaves out a part of a prompt, such as reasoning, tools or a turn, as it does in "
                "the stream. The result's text shows what the models read."
            )
        pieces = self._vocabulary.pieces_of_text(rendering.text, is_conversation=True)
        return EncodedPrompt(rendering.text, sequence, pieces, tuple(warnings))

    def _sequence(self, ids: np.ndarray, roles: np.ndarray) -> TokenSequence:
        seq_len, size = self._config.seq_len, self._vocabulary.size
        if not 1 <= len(ids) <= seq_len:
            raise InputError(f"The prompt has {len(ids):,} tokens, and must have 1 to seq_len = {seq_len}.")
        if ids.max() >= size:
            raise InputError(f"The prompt has id {ids.max()}, but the models' ids are 0 to {size - 1}.")
        served = np.arange(len(ids)) >= self._config.skip_positions
        return TokenSequence(ids.astype(np.int32), served, "prompt", roles=roles)
