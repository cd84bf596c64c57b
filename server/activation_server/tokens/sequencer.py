"""Turns documents into sequences of at most `seq_len` ids, and decides which positions are served."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from activation_server.config import Config, Source
from activation_server.errors import InputError
from activation_server.sources.conversations import Conversation
from activation_server.sources.documents import ATTENTION_COLUMN, MAX_CHARACTERS, Document, Kind, too_long
from activation_server.sources.messages import fault_in
from activation_server.tokens.chat_template import Rendering
from activation_server.tokens.roles import ROLES, TEMPLATE_ROLE, TEXT_ROLE, UNKNOWN_ROLE
from activation_server.tokens.sequences import Tokenization, TokenSequence
from activation_server.tokens.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

NO_IDS = np.zeros(0, dtype=np.int32)
_SOLE_ROLES = {"text": TEXT_ROLE, "tokens": UNKNOWN_ROLE}
"""The role of every token, for the kinds of document that have only one role."""
_LONG_RUN = 4  # Of one special id at a row's end.


class Segment(NamedTuple):
    """A sequence that has no mask yet."""

    ids: np.ndarray
    kind: Kind
    roles: np.ndarray | None = None
    """A conversation's."""
    aligned: Sequence[Tokenization] = ()
    """Each model's ids, with the shared places kept, where the models' tokenizers differ."""


class Sequencer:
    """Turns one source's documents into sequences. Each method adds what it leaves out to its `counts`."""

    def __init__(self, config: Config, vocabulary: Vocabulary, source: Source, index: int = 0) -> None:
        """`index` is the source's place among the config's."""
        self.source, self.index = source, index
        self.first_rejection = ""
        """A sentence on the first document that could not be read or rendered."""
        self.seq_len = config.seq_len
        self.room = config.seq_len - (vocabulary.bos is not None)
        """How many of a document's tokens fit behind BOS."""
        self._vocabulary = vocabulary
        self._skip_positions = config.skip_positions
        self._shards = config.shards
        self._hidden_bos = None if vocabulary.bos_is_content else vocabulary.bos
        self._hidden_pad = None if vocabulary.pad_is_content else vocabulary.pad
        self._dropped = None
        if config.drop_token_ids:
            self._dropped = np.zeros(vocabulary.size, dtype=bool)
            self._dropped[config.drop_token_ids] = True
        self._hidden_roles = None if source.roles is None else ~np.isin(ROLES, source.roles)
        self._warned: set[str] = set()

    def divide(
        self, documents: list[Document], tail: np.ndarray, counts: Counter[str]
    ) -> tuple[list[Segment], np.ndarray]:
        """Packs text behind `tail`. Returns the finished segments, and the text that does not yet fill one."""
        segments: list[Segment] = []
        texts: list[str] = []
        conversations: list[list[Rendering]] = []
        for document in documents:
            if isinstance(document.value, np.ndarray):
                ids = self.unpad(document, counts)
                segments += [self.token_segment(ids, number) for number in range(self.count_segments(ids))]
                continue
            if document.value is None:
                self.count_unread(document, counts)
            elif document.conversation:
                conversations += filter(None, [self._render(document, document.conversation, counts)])
            elif self._is_unicode(document, str(document.value), counts):
                texts.append(str(document.value))
        segments += self._divide_conversations(conversations, counts)
        full, rest = self._divide_texts(texts, tail, counts)
        return segments + full, rest

    def _divide_conversations(self, conversations: list[list[Rendering]], counts: Counter[str]) -> list[Segment]:
        encoded = self._vocabulary.encode_with_roles([rendering for [rendering] in conversations])
        return [segment for ids, roles in encoded for segment in self._conversation_segments(ids, roles, counts)]

    def _divide_texts(
        self, texts: list[str], tail: np.ndarray, counts: Counter[str]
    ) -> tuple[list[Segment], np.ndarray]:
        segments, parts = [], [tail]
        for ids in self._vocabulary.encode_batch(texts):
            if not len(ids):
                counts["documents_empty"] += 1
                continue
            ids = np.concatenate([ids, self._vocabulary.separator])
            ids = self._truncated(ids, self.seq_len if ids[0] == self._vocabulary.bos else self.room, counts)
            if self.source.concatenate:
                parts.append(ids)
            else:
                full, rest = self._fill(ids)
                segments += full + self.finish(rest)
        full, rest = self._fill(np.concatenate(parts))
        return segments + full, rest

    def _fill(self, packed: np.ndarray) -> tuple[list[Segment], np.ndarray]:
        segments, start = [], 0
        while len(packed) - start >= self.seq_len:
            # Text that brings its own BOS to the front of a segment is not given a second.
            end = start + (self.seq_len if packed[start] == self._vocabulary.bos else self.room)
            segments.append(Segment(self._vocabulary.with_bos(packed[start:end]), "text"))
            start = end
        return segments, packed[start:]

    def finish(self, tail: np.ndarray) -> list[Segment]:
        return [Segment(self._vocabulary.with_bos(tail), "text")] if len(tail) else []

    def unpad(self, document: Document, counts: Counter[str]) -> np.ndarray:
        """A token row's ids, checked, as int32 and without the padding at its ends."""
        row = document.value if isinstance(document.value, np.ndarray) else NO_IDS
        if len(row) and (row.min() < 0 or row.max() >= self._vocabulary.size):
            bad = row[(row < 0) | (row >= self._vocabulary.size)][0]
            raise InputError(
                f"{document.where} has token id {bad}, but the models' ids are 0 to {self._vocabulary.size - 1}. "
                "Use data that was tokenized for these models."
            )
        ids = self._without_pad(row.astype(np.int32), trust_ends=document.padding is not None)
        if document.padding is None:
            ids = self._without_runs(ids)
        elif self._has_long_run(ids):
            self._warn(
                "run",
                f"The {document.where} has a long run of a special id at an end. By its {ATTENTION_COLUMN}, "
                "it is served.",
            )
        counts["tokens_padding"] += len(row) - len(ids) + (document.padding or 0)
        if not len(ids):
            counts["documents_empty"] += 1
        elif len(ids) <= self.seq_len and self._vocabulary.bos not in (None, ids[0]):
            self._warn(
                "bos", f"{document.where[:-1]} does not start with BOS. Rows that fit seq_len are run as they are."
            )
        if self.source.truncate and len(ids) > self.seq_len:
            ids = self._truncated(self._vocabulary.with_bos(ids), self.seq_len, counts)
        return ids

    def count_segments(self, ids: np.ndarray) -> int:
        return min(len(ids), 1) if len(ids) <= self.seq_len else -(-len(self._body(ids)) // self.room)

    def token_segment(self, ids: np.ndarray, number: int) -> Segment:
        if len(ids) > self.seq_len:
            ids = self._vocabulary.with_bos(self._body(ids)[number * self.room : (number + 1) * self.room])
        return Segment(ids, "tokens")

    def mask(self, segment: Segment, counts: Counter[str]) -> TokenSequence:
        ids = segment.ids
        keep = np.ones(len(ids), dtype=bool)
        keep[: self._skip_positions] = False
        counts["tokens_skipped_positions"] += min(len(ids), self._skip_positions)

        def hide(cause: str, positions: np.ndarray) -> None:
            positions &= keep
            if count := int(np.count_nonzero(positions)):
                counts[cause] += count
                keep[positions] = False

        if self._hidden_bos is not None and segment.kind != "conversation":
            hide("tokens_bos", ids == self._hidden_bos)
        if self._hidden_pad is not None and segment.kind == "tokens":
            hide("tokens_padding", ids == self._hidden_pad)
        if self._dropped is not None:
            hide("tokens_dropped_ids", self._dropped[ids])
        roles = np.full(len(ids), _SOLE_ROLES[segment.kind], np.uint8) if segment.roles is None else segment.roles
        if self._hidden_roles is not None:
            hide("tokens_other_roles", self._hidden_roles[roles])
        return TokenSequence(ids, keep, self.source.path, self.index, roles)

    def count_unread(self, document: Document, counts: Counter[str]) -> None:
        """Counts a document that has no value."""
        if document.fault:
            self._reject(document, "documents_without_column", document.fault, counts)
        else:
            counts["documents_empty"] += 1

    def nothing_to_serve(self, counts: Counter[str]) -> InputError:
        causes = ", ".join(f"{cause} = {count}" for cause, count in sorted(counts.items()) if count)
        if self._shards > 1:
            advice = f"That is in one of the {self._shards} shards, and each needs documents of every source."
        elif counts["documents_held_out"]:
            advice = "Validation took all of it: lower validation_rows, or add documents."
        else:
            advice = self.first_rejection or "Check its path and column, roles, skip_positions and drop_token_ids."
        return InputError(f"{self.source.label} has no tokens to serve ({causes or 'it is empty'}). {advice}")

    def _body(self, ids: np.ndarray) -> np.ndarray:
        return ids[1:] if ids[0] == self._vocabulary.bos else ids

    def _conversation_segments(self, ids: np.ndarray, roles: np.ndarray, counts: Counter[str]) -> list[Segment]:
        def behind_bos(start: int, end: int) -> Segment:
            piece = self._vocabulary.with_bos(ids[start:end])
            front = np.full(len(piece) - len(ids[start:end]), TEMPLATE_ROLE, np.uint8)
            return Segment(piece, "conversation", np.concatenate([front, roles[start:end]]))

        ids = self._truncated(ids, self.seq_len, counts)
        roles = roles[: len(ids)]
        first = [Segment(ids[: self.seq_len], "conversation", roles[: self.seq_len])] if len(ids) else []
        return first + [behind_bos(at, at + self.room) for at in range(self.seq_len, len(ids), self.room)]

    def _truncated(self, ids: np.ndarray, length: int, counts: Counter[str]) -> np.ndarray:
        if not self.source.truncate or len(ids) <= length:
            return ids
        counts["tokens_truncated"] += len(ids) - length
        return ids[:length]

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)

    def _has_long_run(self, ids: np.ndarray) -> bool:
        ends = (ids[:_LONG_RUN], ids[-_LONG_RUN:]) if len(ids) >= _LONG_RUN else ()
        return any(int(end[0]) in self._vocabulary.special_ids and (end == end[0]).all() for end in ends)

    def _without_runs(self, ids: np.ndarray) -> np.ndarray:
        """Takes a run of any special id at either end for padding, but for a BOS and the end of the document."""
        vocabulary = self._vocabulary
        if len(ids) > 1 and ids[-1] == ids[-2] and int(ids[-1]) in vocabulary.special_ids:
            others = np.flatnonzero(ids != ids[-1])
            ids = ids[: others[-1] + 1 + (int(ids[-1]) in vocabulary.closing_ids)] if len(others) else NO_IDS
        if len(ids) > 1 and ids[0] == ids[1] and int(ids[0]) in vocabulary.special_ids:
            ids = ids[int(np.argmax(ids != ids[0])) - int(ids[0] == vocabulary.bos) :]
        return ids

    def _without_pad(self, ids: np.ndarray, trust_ends: bool) -> np.ndarray:
        vocabulary = self._vocabulary
        if not len(ids) or vocabulary.pad not in (ids[0], ids[-1]) or (vocabulary.pad_is_content and trust_ends):
            return ids
        others = np.flatnonzero(ids != vocabulary.pad)
        if not len(others):
            return NO_IDS
        start, end = others[0], others[-1] + 1
        if vocabulary.pad_is_content:
            end += 1  # The first of a closing run ends the document.
            if start == 1 and ids[1] != vocabulary.bos:
                start = 0  # Packed rows may begin at the end of a document.
        if vocabulary.pad == vocabulary.bos:
            start = max(0, start - 1)
        return ids[start:end]

    def _render(self, document: Document, conversation: Conversation, counts: Counter[str]) -> list[Rendering]:
        """The conversation as each of the templates writes it. Empty if it is skipped."""
        try:
            templates = [own.template() for own in self._vocabulary.by_model]
        except InputError as error:
            raise InputError(f"{document.where} is a conversation, but {error}") from error
        if fault := fault_in(conversation.messages):
            self._reject(document, "documents_not_text", fault, counts)
            return []
        variables = (self.source.template_args or {}) | (conversation.template_args or {})
        conversation = conversation._replace(template_args=variables)
        try:
            texts = [template.render(conversation) for template in templates]
        except InputError as error:
            self._reject(document, "documents_rejected_by_template", error, counts)
            return []
        if max(map(len, texts)) > MAX_CHARACTERS:  # A conversation's length is known only now.
            raise too_long(document.where)
        if not self._is_unicode(document, "".join(texts), counts):
            return []
        renderings = [template.label(conversation, text) for template, text in zip(templates, texts, strict=True)]
        if any(rendering.has_lost_calls for rendering in renderings):
            self._count_fault(
                "documents_losing_tool_calls",
                f"The chat template writes none of the tool calls of the {document.where} so the assistant's turns "
                "lack them. Set chat_template to a Jinja file that writes them.",
                counts,
            )
        elif not all(rendering.is_whole for rendering in renderings):
            counts["documents_shortened_by_template"] += 1
            self._warn(
                "shortened",
                f"The chat template leaves out a part of the {document.where} such as reasoning, tools or a turn. "
                "To keep it, set chat_template to a Jinja file that writes it. Others like it are only counted.",
            )
        return renderings

    def _is_unicode(self, document: Document, text: str, counts: Counter[str]) -> bool:
        """JSON can spell half of a surrogate pair, which no tokenizer takes. Such a document is skipped."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            self._reject(document, "documents_not_unicode", error, counts)
            return False
        return True

    def _reject(self, document: Document, cause: str, error: Exception | str, counts: Counter[str]) -> None:
        self._count_fault(cause, f"The {document.where} was skipped: {error}", counts)

    def _count_fault(self, cause: str, sentence: str, counts: Counter[str]) -> None:
        """Counts a document towards `max_skipped`."""
        counts[cause] += 1
        self.first_rejection = self.first_rejection or sentence
        self._warn("rejection", f"{self.first_rejection} Others like it are only counted.")
