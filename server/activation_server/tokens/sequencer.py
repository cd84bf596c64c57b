"""Turns documents into sequences of at most `seq_len` ids, and decides which positions are served."""

import logging
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from activation_server.config import Config, Source
from activation_server.errors import InputError
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.sources.documents import MAX_CHARACTERS, Document, too_long
from activation_server.tokens.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

NO_IDS = np.zeros(0, dtype=np.int32)


class Segment(NamedTuple):
    """A sequence that has no mask yet."""

    ids: np.ndarray
    kind: Literal["text", "conversation", "tokens"]


class Sequencer:
    """The rules for one source. Whatever they leave out is added to the `counts` that each method is given."""

    def __init__(self, config: Config, vocabulary: Vocabulary, source: Source) -> None:
        self.source = source
        self.seq_len = config.seq_len
        self.room = config.seq_len - (vocabulary.bos is not None)
        """How many of a document's tokens fit behind BOS."""
        self._vocabulary = vocabulary
        self._skip_positions = config.skip_positions
        self._shards = config.shards
        self._hidden_bos = None if vocabulary.bos_is_content else vocabulary.bos
        self._hidden_pad = None if vocabulary.pad_is_content else vocabulary.pad
        separator = vocabulary.bos if vocabulary.eos is None else vocabulary.eos
        self._separator = NO_IDS if separator is None else np.array([separator], dtype=np.int32)
        self._dropped = None
        if config.drop_token_ids:
            self._dropped = np.zeros(vocabulary.size, dtype=bool)
            self._dropped[config.drop_token_ids] = True
        self._first_rejection = ""
        self._warned_of_bos = False

    def divide(
        self, documents: list[Document], tail: np.ndarray, counts: Counter[str]
    ) -> tuple[list[Segment], np.ndarray]:
        """Packs text behind `tail`. Returns the finished segments, and the text that does not yet fill one."""
        segments: list[Segment] = []
        texts, conversations = [], []
        for document in documents:
            if isinstance(document.value, np.ndarray):
                ids = self.unpad(document, counts)
                segments += [self.token_segment(ids, number) for number in range(self.count_segments(ids))]
            elif (text := self._text_of(document, counts)) is None:
                continue
            elif isinstance(document.value, str):
                texts.append(text)
            else:
                conversations.append(text)
        for ids in self._vocabulary.encode_batch(conversations):
            ids = self._vocabulary.with_bos(ids)
            starts = range(self.seq_len - self.room, len(ids), self.room)
            segments += [Segment(self._vocabulary.with_bos(ids[at : at + self.room]), "conversation") for at in starts]

        parts = [tail]
        for ids in self._vocabulary.encode_batch(texts):
            if len(ids):
                parts += [ids, self._separator]
            else:
                counts["documents_empty"] += 1
        packed, start = np.concatenate(parts), 0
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
        ids = row.astype(np.int32)
        if len(ids) and self._vocabulary.pad in (ids[0], ids[-1]):
            ids = self._trim(ids, trust_ends=document.padding is not None)
        counts["tokens_padding"] += len(row) - len(ids) + (document.padding or 0)
        if not len(ids):
            counts["documents_empty"] += 1
        elif not self._warned_of_bos and len(ids) <= self.seq_len and self._vocabulary.bos not in (None, ids[0]):
            self._warned_of_bos = True
            logger.warning(
                "%s does not start with BOS. Rows that fit seq_len are run as they are.", document.where[:-1]
            )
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
        return TokenSequence(ids, keep, self.source.path)

    def nothing_to_serve(self, counts: Counter[str]) -> InputError:
        causes = ", ".join(f"{cause} = {count}" for cause, count in sorted(counts.items()) if count)
        if self._shards > 1:
            advice = f"That is in one of the {self._shards} shards, and each needs documents of every source."
        elif counts["documents_held_out"]:
            advice = "Validation took all of it: lower validation_rows, or add documents."
        else:
            advice = self._first_rejection or "Check its path and column, skip_positions and drop_token_ids."
        return InputError(f"{self.source.label} has no tokens to serve ({causes or 'it is empty'}). {advice}")

    def _body(self, ids: np.ndarray) -> np.ndarray:
        return ids[1:] if ids[0] == self._vocabulary.bos else ids

    def _trim(self, ids: np.ndarray, trust_ends: bool) -> np.ndarray:
        vocabulary = self._vocabulary
        if vocabulary.pad_is_content and trust_ends:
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

    def _text_of(self, document: Document, counts: Counter[str]) -> str | None:
        if document.value is None:
            counts["documents_empty"] += 1
            return None
        try:
            text = self._vocabulary.render(document.value) if isinstance(document.value, list) else str(document.value)
            text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        except (InputError, UnicodeEncodeError) as error:
            rejected = isinstance(error, InputError)
            if rejected and not self._vocabulary.has_chat_template:
                raise InputError(f"{document.where} is a conversation, but {error}") from error
            counts["documents_rejected_by_template" if rejected else "documents_not_unicode"] += 1
            if not self._first_rejection:
                self._first_rejection = f"The {document.where} was skipped: {error}"
                logger.warning("%s Others like it are only counted.", self._first_rejection)
            return None
        if len(text) > MAX_CHARACTERS:  # A conversation's length is known only now.
            raise too_long(document.where)
        return text
