"""Looks at a source's first records, to learn what it holds before any of it is served."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace

from activation_server.config import Config, Source
from activation_server.errors import InputError
from activation_server.sources.conversations import Conversation
from activation_server.sources.documents import Document, Documents
from activation_server.sources.messages import TEXT_KEYS
from activation_server.sources.tables import IndexedDocuments
from activation_server.storage import outages
from activation_server.storage.notes import Note
from activation_server.tokens.foreign_ids import are_foreign
from activation_server.tokens.sequencer import Sequencer
from activation_server.tokens.vocabulary import Vocabulary

# How much of a source is looked at. Changing a bound changes the fingerprints of some sources.
HEAD_DOCUMENTS = 128
HEAD_BYTES = 1 << 20
_HEAD_RECORDS = 4096  # Empty ones included.
_PLACES = 8

READING_VERSION = 3
"""Of the way in which records become conversations. `_oldest_reading` says what it changed."""


@dataclass(frozen=True)
class Survey:
    """What a source's first documents show. It depends on the content alone, and not on the seed or the shard."""

    kinds: list[str]
    reading: int | None
    """For the fingerprint: the oldest reading that gave these conversations today's rows. None if there are none."""
    has_short_rows: bool
    """The token rows among them average under half of `seq_len`, without their padding."""
    has_foreign_ids: bool
    """The token rows among them were made by another tokenizer."""


def survey(config: Config, vocabulary: Vocabulary, sequencer: Sequencer, documents: Documents) -> Survey:
    """The survey of streamed files is kept in `state_dir`, so that a restart need not read them."""
    if isinstance(documents, IndexedDocuments):
        return _survey_table(config, vocabulary, sequencer, documents)
    keys = sequencer.source.model_dump(include={"column", "separator", "sample_by", "quoting", "truncate", "roles"})
    keys |= config.model_dump(include={"seq_len", "validation_rows"})
    subject = [READING_VERSION, documents.identity, keys, vocabulary.fingerprint(), vocabulary.chat_digest]
    note = Note(config.state_dir, "survey", subject, folder="surveys")
    if saved := note.read():
        return Survey(**saved)
    records = (document for document, _ in documents.unshuffled())  # type: ignore[attr-defined]
    found, is_sound = _survey(config, vocabulary, sequencer, records)
    if is_sound:
        note.write(asdict(found))
    return found


def needs_packing(source: Source, found: Survey) -> bool:
    """Whether the source's sequences are likely to be short, which is what an unset `packing` goes by."""
    return "conversation" in found.kinds or not source.concatenate or found.has_short_rows


def check_ids(source: Source, found: Survey, model: str) -> None:
    """Refuses another tokenizer's ids. They may all be in range, yet they mean other words."""
    if found.has_foreign_ids:
        raise InputError(
            f"{source.label} seems to hold another tokenizer's ids: decoded and encoded again with the tokenizer of "
            f"{model!r}, too few of them come back. The models would read them as words in no order. Use the text, or "
            f"a copy tokenized for these models. If these are the ids that you mean, set tokenizer = {model!r} in "
            "that [[data]] table."
        )


def check_keys(source: Source, found: Survey, vocabulary: Vocabulary) -> None:
    """Refuses keys that do not fit the kinds of document that the source begins with."""
    if found.kinds and not source.concatenate and "text" not in found.kinds:
        raise InputError(f"{source.label} does not begin with text, so concatenate would have no effect. Leave it out.")
    if source.template_args and found.kinds and "conversation" not in found.kinds:
        raise InputError(f"{source.label} does not begin with conversations, so template_args would have no effect.")
    for name in source.template_args or {}:
        if found.kinds and not any(own.template().knows(name) for own in vocabulary.by_model):
            raise InputError(
                f"{source.label} has {name!r} in its template_args, but the chat template has no such variable, so it "
                "would have no effect. Check its spelling, or leave it out."
            )
    possible: dict[str, Sequence[str]] = {"text": ["text"], "tokens": ["unknown"], "conversation": source.roles or []}
    if source.roles and found.kinds and not any(set(possible[kind]) & set(source.roles) for kind in found.kinds):
        raise InputError(
            f"{source.label} does not begin with conversations, so no token has one of the roles {source.roles}. "
            "Leave roles out, or set column to the conversations."
        )


def _survey_table(config: Config, vocabulary: Vocabulary, sequencer: Sequencer, table: IndexedDocuments) -> Survey:
    """Foreign ids are looked for at several places, since the table's files may have had different tokenizers."""

    def survey_from(start: int) -> Survey:
        return _survey(config, vocabulary, sequencer, (table.row(index) for index in range(start, table.size)))[0]

    found, step = survey_from(0), max(HEAD_DOCUMENTS, table.size // _PLACES)
    if "tokens" in found.kinds and any(survey_from(start).has_foreign_ids for start in range(step, table.size, step)):
        return replace(found, has_foreign_ids=True)
    return found


def _survey(
    config: Config, vocabulary: Vocabulary, sequencer: Sequencer, records: Generator[Document, None, None]
) -> tuple[Survey, bool]:
    """The survey, and whether it met no fault in the data."""
    head: list[Document] = []
    rows = []
    size, is_sound = 0, True
    try:
        with closing(records):
            for count, document in enumerate(records, 1):
                if document.value is not None:
                    head.append(document)
                    size += document.size
                if document.kind == "tokens":
                    rows.append(sequencer.unpad(document, Counter()))
                if len(head) >= HEAD_DOCUMENTS or size >= HEAD_BYTES or count >= _HEAD_RECORDS:
                    break
    except InputError as error:
        if isinstance(error, outages.GaveUp):  # An outage must not decide a fingerprint.
            raise
        is_sound = False  # The stream meets the fault in its own time.
    kinds: list[str] = sorted({document.kind for document in head})
    conversations = [document.conversation for document in head if document.conversation]
    reading = max((_oldest_reading(config, vocabulary, sequencer.source, each) for each in conversations), default=None)
    is_short = 2 * sum(map(len, rows)) < len(rows) * sequencer.seq_len
    return Survey(kinds, reading, is_short, are_foreign(vocabulary, rows)), is_sound


def _oldest_reading(config: Config, vocabulary: Vocabulary, source: Source, conversation: Conversation) -> int:
    """2 if release 0.2 surely gave this conversation the same rows, so that its states still hold. Otherwise 3."""
    messages, variables = conversation.messages, conversation.template_args or {}
    has_calls = any(message.get("tool_calls") for message in messages)
    has_reasoning = any(message.get(key) for message in messages for key in TEXT_KEYS if key != "content")
    changes = [
        source.roles and has_calls,  # Where a call ends.
        config.validation_rows and (has_calls or has_reasoning),  # What counts as a copy of a held-out conversation.
    ]
    with suppress(InputError):  # There may be no template, which the stream will report.
        template = vocabulary.template()
        changes += [any(map(template.knows, variables)), template.respells(messages)]
    return 3 if any(changes) else conversation.reading
