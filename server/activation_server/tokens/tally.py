"""How much of a source was read, and what share of it was left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from activation_server.config import Source

LARGE_SHARE = 0.05
REMEDIES = {
    "documents_empty": "Check column.",
    "documents_without_column": "Set column, or give the records one of the usual names.",
    "documents_rejected_by_template": "Set chat_template to a Jinja file that takes these conversations.",
    "documents_shortened_by_template": "Set chat_template to a Jinja file that writes reasoning, tools and every role.",
    "documents_losing_tool_calls": "Set chat_template to a Jinja file that writes tool calls.",
    "documents_not_unicode": "Mend the program that cut the text within a character.",
    "documents_not_text": "Remove images, sounds and malformed turns from these conversations.",
    "documents_held_out": "Lower validation_rows, or set validation_split.",
    "tokens_skipped_positions": "Lower skip_positions, or use longer documents.",
    "tokens_truncated": "Raise seq_len, or leave truncate out.",
    "tokens_dropped_ids": "Shorten drop_token_ids, if that is not what you meant.",
    "tokens_unaligned": "They are markup, or end where another model is within a token.",
    "tokens_other_roles": "Add to roles, if that is not what you meant.",
}


@dataclass(frozen=True)
class Tally:
    """What one source has given so far."""

    documents: int
    """How many were read."""
    kept: int
    """Tokens."""
    counts: Counter[str]
    """The documents and tokens that were left out, by cause."""
    progress: float | None
    """About what share of the source has become sequences, and exactly 1 at its end. None if its size is unknown."""
    longest: tuple[int, str] = (0, "")
    """The size and the place of its longest document."""

    def __add__(self, other: "Tally") -> "Tally":
        """The tally of two shards."""
        counts, longest = self.counts + other.counts, max(self.longest, other.longest)
        progress = None if self.progress is None or other.progress is None else max(self.progress, other.progress)
        return Tally(self.documents + other.documents, self.kept + other.kept, counts, progress, longest)

    def share(self, cause: str) -> float | None:
        """Of the documents or of the tokens, whichever `cause` counts."""
        tokens = self.kept + sum(count for name, count in self.counts.items() if name.startswith("tokens_"))
        total = tokens if cause.startswith("tokens_") else self.documents
        return self.counts[cause] / total if total else None


def epoch_progress(sources: Sequence[Source], tallies: Sequence[Tally]) -> float | None:
    """About what share of the epoch the tallies cover. It ends with the source that is furthest along."""
    ending = [tally.progress for source, tally in zip(sources, tallies, strict=True) if not source.repeat]
    known = [progress for progress in ending if progress is not None]
    return max(known) if len(known) == len(ending) or 1 in known else None


def unread_shares(sources: Sequence[Source], tallies: Sequence[Tally]) -> list[float | None]:
    """About what share of each source the epoch will end without, at the sources' weights. None if that is unknown."""
    epoch = epoch_progress(sources, tallies)
    return [max(0, 1 - tally.progress / epoch) if epoch and tally.progress is not None else None for tally in tallies]
