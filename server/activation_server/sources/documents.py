"""What every kind of source gives: documents, in a seeded order that can be taken up part way."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from activation_server.errors import InputError
from activation_server.sources.conversations import (
    CONVERSATION_COLUMNS,
    Conversation,
    answer_column,
    read_conversation,
    side_columns,
)

ATTENTION_COLUMN = "attention_mask"
MAX_CHARACTERS = 32_000_000
"""In one document. A tokenizer takes over 100 bytes of memory for each, and a text cut in two may give other ids."""
MAX_RECORD_CHARACTERS = 2 * MAX_CHARACTERS
"""In one line or record of a file, with its markup and its other columns. No more of it is read."""
_LIST_COLUMNS = ("input_ids", "tokens", "token_ids", *CONVERSATION_COLUMNS)
_USUAL_COLUMNS = ("text", "content", *_LIST_COLUMNS)

Kind = Literal["text", "conversation", "tokens"]


class Bookmark(NamedTuple):
    """A place in a source's order. A table uses only `taken`."""

    fill: int = 0
    """Of the document buffer."""
    part: int = 0
    """The file or block in which that fill began, by its place in the order."""
    row: int = 0
    """How many of that part's records came before the fill."""
    taken: int = 0
    """How many documents of the fill have been given."""
    waiting: int = 0
    """At most this many more belong to the fill. This and `cluster` are only for judging `max_skipped`."""
    cluster: int = 1
    """About how many neighbouring records were drawn together, and so may share a fault."""


START = Bookmark()


@dataclass(frozen=True, slots=True)
class Document:
    """One record of a source, as it was read."""

    value: str | list[dict[str, Any]] | np.ndarray | None
    """Text, a conversation or token ids. None if it is empty."""
    where: str
    """Its file and line, or its row, for messages."""
    padding: int | None = None
    """How many ids its attention mask removed, if it had one."""
    conversation: Conversation | None = None
    """A conversation's messages again, with all else that its template is given."""
    fault: str | None = None
    """Why it has no value, if it is not empty but could not be read."""

    @property
    def kind(self) -> Kind:
        if isinstance(self.value, list):
            return "conversation"
        return "tokens" if isinstance(self.value, np.ndarray) else "text"

    @property
    def size(self) -> int:
        """Roughly its bytes, by a rule that must not change: it decides what is shuffled together."""
        if isinstance(self.value, list):
            return sum(16 + len(str(message.get("content"))) for message in self.value)
        if isinstance(self.value, np.ndarray):
            return 4 * len(self.value)
        return len(self.value or "")

    def digest(self) -> bytes:
        if self.conversation:
            return self.conversation.digest()
        if isinstance(self.value, np.ndarray):
            content = self.value.astype("<i8").tobytes()
        else:
            content = str(self.value or "").encode(errors="surrogatepass")
        return hashlib.sha256(content).digest()


EMPTY = Document(None, "")


class Identity(NamedTuple):
    """What tells one source's content from another's."""

    content: str
    """A hub data set's commit, or a digest of local files' sizes and of samples of their bytes."""
    digest: str | None = None
    """Of all of the local files' bytes, unless reading them would make the start too slow."""
    stamps: str | None = None
    """Without `digest`, the local files' sizes and times. They are in the names of caches, but not the fingerprint."""


class Documents(ABC):
    """One split of a source, opened. The same key always gives the same order, from any bookmark that it gave."""

    identity: Identity
    resolved: Mapping[str, object] = {}
    """What the source's unset keys resolve to, for the fingerprint."""
    shuffle = "shuffled as a whole"
    """How far its documents are mixed, in words."""
    tokenizer: str | None = None
    """The tokenizer that the data's own metadata names."""

    @abstractmethod
    def shuffled(self, key: int, start: Bookmark) -> Iterator[tuple[Document, Bookmark]]:
        """Every document from `start` on, each with the bookmark that follows it."""

    @abstractmethod
    def total_bytes(self) -> int | None:
        """About the sum of the documents' `size`. None if only reading all of them would tell."""


def matching_columns(names: Sequence[str], wanted: str | None) -> list[str]:
    if wanted is not None and wanted in names:
        return [name for name in names if name == wanted]
    accepted = _USUAL_COLUMNS if wanted is None else (_plain(wanted),)
    return [name for name in names if _plain(name) in accepted]


def find_column(names: Sequence[str], wanted: str | None, where: str, advice: str = "") -> str:
    found = matching_columns(names, wanted)
    if len(found) == 1:
        return found[0]
    if not found and wanted is None and (answer := answer_column(names)):
        return answer
    listed = f"{where} has the columns {[name[:60] for name in names[:40]]}"
    if found:
        raise InputError(f"{listed}, and any of {found} could be the data. Set column to one.")
    if wanted is not None:
        raise InputError(f"{listed}, but no column {wanted!r}.{advice}")
    raise InputError(f"{listed}, and none has a usual name.{advice} Set column, or use one of {list(_USUAL_COLUMNS)}.")


def may_have_turns(column: str) -> bool:
    """Whether turns of a conversation may lie beside this column. Beside text or token ids, none are looked for."""
    return _plain(column) in CONVERSATION_COLUMNS or _plain(column) not in _USUAL_COLUMNS


def other_columns(names: Sequence[str], column: str) -> list[str]:
    """Those to read beside `column`, for `read_record`."""
    sides = side_columns(names, with_turns=may_have_turns(column))
    return [name for name in names if name != column and (name == ATTENTION_COLUMN or name in sides)]


def read_record(value: object, record: Mapping[str, Any], column: str, wanted: str | None, where: str) -> Document:
    """`record` has `column` and its `other_columns` as JSON would hold them. `value` is the cell as it is stored."""
    if isinstance(value, np.ndarray) or value is None or (isinstance(value, str) and not value.strip()):
        return make_document(value, column, where, record.get(ATTENTION_COLUMN))
    others = {name: cell for name, cell in record.items() if name != column}
    conversation = read_conversation(record[column], others, _plain(column) not in _USUAL_COLUMNS, not wanted, where)
    if conversation is None:
        return make_document(value, column, where, record.get(ATTENTION_COLUMN))
    return Document(conversation.messages, where, conversation=conversation)


def make_document(value: object, column: str, where: str, attention: object = None) -> Document:
    """Tells a cell's kind by its type."""
    if value is None:
        return EMPTY
    if isinstance(value, str):
        if not value.strip():
            return EMPTY
        if len(value) > MAX_CHARACTERS:
            raise too_long(where)
        if _plain(column) in _LIST_COLUMNS:
            raise InputError(
                f"{where} has the text {value[:40]!r} in column {column!r}, where a list belongs. "
                "Save lists as JSON Lines or Parquet, or rename a column of text to 'text'."
            )
        return Document(value, where)
    if isinstance(value, list | np.ndarray):
        if not len(value):
            return EMPTY
        if _is_ids(value):
            return _token_row(np.asarray(value, dtype=np.int64 if isinstance(value, list) else None), attention, where)
    raise InputError(
        f"{where} has {repr(value)[:60]} in column {column!r}, which is not text, a list of whole token ids or "
        "a list of messages. Correct it, or set column to another."
    )


def too_long(where: str) -> InputError:
    return InputError(
        f"{where} has a document of more than {MAX_CHARACTERS:,} characters, or a record of twice as many. That is the "
        "limit, because tokenizing it would take gigabytes of memory. Turn it into shorter documents, or tokenize it "
        "beforehand."
    )


def _is_ids(value: list[Any] | np.ndarray) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return set(map(type, value)) == {int}


def _token_row(ids: np.ndarray, attention: object, where: str) -> Document:
    if attention is None:
        return Document(ids, where)
    if not isinstance(attention, list | np.ndarray) or len(attention) != len(ids) or not _is_mask(attention):
        raise InputError(f"{where} has {len(ids)} token ids, but its {ATTENTION_COLUMN} is not as many 0s and 1s.")
    attended = ids[np.asarray(attention, dtype=bool)]
    return Document(attended, where, padding=len(ids) - len(attended))


def _is_mask(values: list[Any] | np.ndarray) -> bool:
    if isinstance(values, np.ndarray):
        return bool(((values == 0) | (values == 1)).all())
    return values.count(0) + values.count(1) == len(values)


def _plain(name: str) -> str:
    return name.strip().lower()


@dataclass(frozen=True)
class Turn:
    """Of every `shards` documents in the seeded order, this shard has the one at place `shard`."""

    shard: int = 0
    shards: int = 1

    def own(self, documents: Documents, key: int, start: Bookmark) -> Iterator[tuple[Document, Bookmark]]:
        """This shard's documents. `start` must be `START`, or follow one of them that has a value."""
        until_turn = self.shard if start == START else self.shards - 1
        for document, bookmark in documents.shuffled(key, start):
            if document.value is None:  # It takes no turn, so blank lines move nothing to another shard.
                is_own = bookmark.taken % self.shards == self.shard
            else:
                is_own, until_turn = not until_turn, (until_turn - 1) % self.shards
            if is_own:
                yield document, bookmark
