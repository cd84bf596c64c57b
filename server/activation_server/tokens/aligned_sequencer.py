"""Makes sequences for models that have different tokenizers: each reads its own ids for the same text."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from activation_server.config import Config, Source
from activation_server.errors import InputError
from activation_server.sources.documents import Document
from activation_server.tokens.alignment import finished_places, message_places, shared_masks, stretches
from activation_server.tokens.chat_template import Rendering
from activation_server.tokens.roles import TEMPLATE_ROLE, token_roles
from activation_server.tokens.sequencer import NO_IDS, Segment, Sequencer
from activation_server.tokens.sequences import Tokenization, TokenSequence, from_matrix, to_matrix
from activation_server.tokens.vocabulary import Vocabulary

_PARTS_OF_A_BUNDLE = 4

Aligned = list[Tokenization]
"""One text as each model reads it. `keep` marks the tokens that end at a shared place."""


def align_texts(vocabulary: Vocabulary, texts: list[str]) -> list[Aligned]:
    """With no special tokens added. One part of the texts is aligned while the next is being tokenized."""
    size = 1 + len(texts) // _PARTS_OF_A_BUNDLE
    parts = (texts[first : first + size] for first in range(0, len(texts), size))
    with ThreadPoolExecutor(2, "aligner") as pool:
        return [aligned for part in pool.map(partial(_align_texts, vocabulary), parts) for aligned in part]


def _align_texts(vocabulary: Vocabulary, texts: list[str]) -> list[Aligned]:
    by_model = [
        [
            (ids, finished_places(text, offsets, own.normalizes))
            for text, (ids, offsets) in zip(texts, own.encode_with_offsets(texts), strict=True)
        ]
        for own in vocabulary.by_model
    ]
    return [_aligned(*zip(*each, strict=True)) for each in zip(*by_model, strict=True)]


def align_conversations(
    vocabulary: Vocabulary, conversations: list[list[Rendering]]
) -> list[tuple[Aligned, np.ndarray]]:
    """Takes each conversation as each model's template writes it. The roles are those of the first model's tokens."""
    by_model = [
        _encode_renderings(own, [each[model] for each in conversations])
        for model, own in enumerate(vocabulary.by_model)
    ]
    columns = (zip(*each, strict=True) for each in zip(*by_model, strict=True))
    return [(_aligned(ids, places), roles[0]) for ids, places, roles in columns]


def behind_bos(vocabulary: Vocabulary, aligned: Aligned) -> Aligned:
    """Each model gets its own BOS in front, unless it has none or its ids begin with it."""
    with_bos = [own.with_bos(ids) for own, (ids, _) in zip(vocabulary.by_model, aligned, strict=True)]
    return [Tokenization(ids, _longer(keep, len(ids), False)) for ids, (_, keep) in zip(with_bos, aligned, strict=True)]


def token_ids_refused(subject: str) -> InputError:
    return InputError(
        f"{subject} holds token ids, but the models have different tokenizers, so the ids would mean other words to "
        "some of them. Give the text."
    )


class AlignedSequencer(Sequencer):
    """A `Sequencer` for models with different tokenizers.

    A document is tokenized whole, and divided at shared places, so that every model's part fits `seq_len`. A stretch
    that is longer than that and has no shared place is passed over, and the rest of its document is served.
    """

    def __init__(self, config: Config, vocabulary: Vocabulary, source: Source, index: int = 0) -> None:
        super().__init__(config, vocabulary, source, index)
        models = vocabulary.by_model
        self._rooms = [config.seq_len - (own.bos is not None) for own in models]
        all_separate = all(len(own.separator) for own in models)
        self._separators = [Tokenization(own.separator, np.full(len(own.separator), all_separate)) for own in models]

    def unpad(self, document: Document, counts: Counter[str]) -> np.ndarray:
        raise token_ids_refused(document.where.rstrip(","))

    def finish(self, tail: np.ndarray) -> list[Segment]:
        return [_segment(behind_bos(self._vocabulary, from_matrix(tail)))] if tail.size else []

    def mask(self, segment: Segment, counts: Counter[str]) -> TokenSequence:
        """A row is served only if every model's token may be."""
        sequence, (first, *others) = super().mask(segment, counts), segment.aligned
        served = sequence.keep[first.keep]  # One for each shared place.
        counts["tokens_unaligned"] += int(sequence.keep.sum() - served.sum())
        for own, (ids, shared) in zip(self._vocabulary.others, others, strict=True):
            hidden = {"tokens_skipped_positions": shared.nonzero()[0] < self._skip_positions}
            if segment.kind == "text" and not own.bos_is_content:
                hidden["tokens_bos"] = ids[shared] == own.bos
            for cause, places in hidden.items():
                if count := int(np.count_nonzero(served & places)):
                    counts[cause] += count
                    served &= ~places
        first, *others = (each.narrowed(served) for each in segment.aligned)
        return replace(sequence, keep=first.keep, others=tuple(others))

    def _divide_conversations(self, conversations: list[list[Rendering]], counts: Counter[str]) -> list[Segment]:
        segments = []
        for aligned, roles in align_conversations(self._vocabulary, conversations):
            for parts, fits in stretches(aligned, [self.seq_len] * len(aligned), self._rooms):
                if fits:
                    piece = _cut(aligned, parts)
                    piece = behind_bos(self._vocabulary, piece) if parts[0].start else piece
                    segments.append(_segment(piece, _longer(roles[parts[0]], len(piece[0].ids), TEMPLATE_ROLE)))
                else:
                    counts["tokens_unaligned"] += parts[0].stop - parts[0].start
                if self.source.truncate:
                    counts["tokens_truncated"] += len(roles) - parts[0].stop
                    break
        return segments

    def _divide_texts(
        self, texts: list[str], tail: np.ndarray, counts: Counter[str]
    ) -> tuple[list[Segment], np.ndarray]:
        segments, joined = [], [from_matrix(tail)] if tail.size else []
        for aligned in align_texts(self._vocabulary, texts):
            if not all(len(ids) for ids, _ in aligned):
                counts["documents_empty"] += 1
                continue
            if self.source.truncate:  # The separator stays, or SentencePiece alone would read a space at the seam.
                rooms = [room - len(ids) for room, (ids, _) in zip(self._rooms, self._separators, strict=True)]
                parts, _ = next(stretches(aligned, rooms, rooms))
                counts["tokens_truncated"] += len(aligned[0].ids) - parts[0].stop
                aligned = _cut(aligned, parts)
            aligned = _join([aligned, self._separators])
            if self.source.concatenate:
                joined.append(aligned)
            else:
                full, rest = self._fill_aligned(aligned, counts)
                segments += full + self.finish(rest)
        full, rest = self._fill_aligned(_join(joined), counts) if joined else ([], NO_IDS)
        return segments + full, rest

    def _fill_aligned(self, aligned: Aligned, counts: Counter[str]) -> tuple[list[Segment], np.ndarray]:
        """The finished segments, and the last stretch as a matrix, since more text may fit behind it."""
        pieces = []
        for parts, fits in stretches(aligned, self._rooms, self._rooms):
            if fits:
                pieces.append(_cut(aligned, parts))
            else:
                counts["tokens_unaligned"] += parts[0].stop - parts[0].start
        rest = to_matrix(pieces.pop()) if fits else NO_IDS
        return [_segment(behind_bos(self._vocabulary, piece)) for piece in pieces], rest


def _encode_renderings(own: Vocabulary, renderings: list[Rendering]) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The ids, places and roles of each one's tokens, for one model."""
    found = []
    encoded = own.encode_with_offsets([rendering.text for rendering in renderings])
    for rendering, (ids, offsets) in zip(renderings, encoded, strict=True):
        names = message_places(rendering.text, rendering.roles != TEMPLATE_ROLE, rendering.contents)
        places = names[finished_places(rendering.text, offsets, own.normalizes)]
        if own.borrows_template:  # Another family's template does not write this model's BOS.
            ids = own.with_bos(ids)
        roles = token_roles(rendering.roles, offsets)
        found.append((ids, _longer(places, len(ids), 0), _longer(roles, len(ids), TEMPLATE_ROLE)))
    return found


def _aligned(ids: tuple[np.ndarray, ...], places: tuple[np.ndarray, ...]) -> Aligned:
    return list(map(Tokenization, ids, shared_masks(places)))


def _segment(aligned: Aligned, roles: np.ndarray | None = None) -> Segment:
    return Segment(aligned[0].ids, "text" if roles is None else "conversation", roles, aligned)


def _cut(aligned: Aligned, parts: list[slice]) -> Aligned:
    return [Tokenization(ids[part], keep[part]) for (ids, keep), part in zip(aligned, parts, strict=True)]


def _join(texts: list[Aligned]) -> Aligned:
    return [Tokenization(*map(np.concatenate, zip(*own, strict=True))) for own in zip(*texts, strict=True)]


def _longer(labels: np.ndarray, length: int, label: int) -> np.ndarray:
    """With `label` in front, for a BOS that was added."""
    return np.concatenate([np.full(length - len(labels), label, labels.dtype), labels])
