"""How much of a source was read, and what share of it was left out."""

from collections import Counter
from dataclasses import dataclass

LARGE_SHARE = 0.05
REMEDIES = {
    "documents_empty": "Check column.",
    "documents_without_column": "Move records of another shape to a file with a [[data]] table of its own.",
    "documents_rejected_by_template": "Set chat_template to a Jinja file that takes these conversations.",
    "documents_shortened_by_template": "Set chat_template to a Jinja file that writes reasoning, tools and every role.",
    "documents_not_unicode": "Mend the program that cut the text within a character.",
    "documents_held_out": "Lower validation_rows, or set validation_split.",
    "tokens_skipped_positions": "Lower skip_positions, or use longer documents.",
    "tokens_truncated": "Raise seq_len, or leave truncate out.",
    "tokens_dropped_ids": "Shorten drop_token_ids, if that is not what you meant.",
    "tokens_other_roles": "Add to roles, if that is not what you meant.",
}


@dataclass(frozen=True)
class Tally:
    documents: int | None
    """How many were read. None if the token log was begun by a release that did not count them."""
    kept: int
    """Tokens."""
    counts: Counter[str]

    def __add__(self, other: "Tally") -> "Tally":
        documents = None if self.documents is None or other.documents is None else self.documents + other.documents
        return Tally(documents, self.kept + other.kept, self.counts + other.counts)

    def share(self, cause: str) -> float | None:
        """Of the documents or of the tokens, whichever `cause` counts."""
        tokens = self.kept + sum(count for name, count in self.counts.items() if name.startswith("tokens_"))
        total = tokens if cause.startswith("tokens_") else self.documents
        return self.counts[cause] / total if total else None
