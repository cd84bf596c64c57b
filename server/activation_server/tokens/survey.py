"""Looks at a source's first records, to learn what it holds before any of it is served."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass

from activation_server.config import Config, Source
from activation_server.errors import InputError
from activation_server.sources.documents import START, Document, Documents
from activation_server.sources.files import StreamedFiles
from activation_server.storage import outages
from activation_server.storage.notes import Note
from activation_server.tokens.vocabulary import Vocabulary

# How much of a source is looked at. Changing a bound changes the fingerprints of some sources.
HEAD_DOCUMENTS = 128
HEAD_BYTES = 1 << 20
_HEAD_RECORDS = 4096  # Empty ones included.

READING_VERSION = 2
"""Of the way in which records become conversations."""


@dataclass(frozen=True)
class Survey:
    """What a source's first documents show. It depends on the content alone, and not on the seed or the shard."""

    kinds: list[str]
    reading: int | None
    """The version of the reading, for the fingerprint. None if there is no conversation among the documents."""


def survey(config: Config, vocabulary: Vocabulary, source: Source, documents: Documents) -> Survey:
    """The survey of streamed files is kept in `state_dir`, so that a restart need not read them."""
    if not isinstance(documents, StreamedFiles):
        return _survey(documents)[0]
    keys = source.model_dump(include={"column", "separator", "sample_by", "quoting"})
    subject = [READING_VERSION, documents.identity, keys, vocabulary.fingerprint()]
    note = Note(config.state_dir, "survey", subject, folder="surveys")
    if saved := note.read():
        return Survey(**saved)
    found, is_sound = _survey(documents)
    if is_sound:
        note.write(asdict(found))
    return found


def check_keys(source: Source, found: Survey) -> None:
    """Refuses keys that do not fit the kinds of document that the source begins with."""
    if found.kinds and not source.concatenate and "text" not in found.kinds:
        raise InputError(f"{source.label} does not begin with text, so concatenate would have no effect. Leave it out.")
    possible: dict[str, Sequence[str]] = {"text": ["text"], "tokens": ["unknown"], "conversation": source.roles or []}
    if source.roles and found.kinds and not any(set(possible[kind]) & set(source.roles) for kind in found.kinds):
        raise InputError(
            f"{source.label} does not begin with conversations, so no token has one of the roles {source.roles}. "
            "Leave roles out, or set column to the conversations."
        )


def _survey(documents: Documents) -> tuple[Survey, bool]:
    head: list[Document] = []
    size, is_sound = 0, True
    records = documents.unshuffled() if isinstance(documents, StreamedFiles) else documents.shuffled(0, START)
    try:
        with closing(records):  # type: ignore[type-var]
            for count, (document, _) in enumerate(records, 1):
                if document.value is not None:
                    head.append(document)
                    size += document.size
                if len(head) >= HEAD_DOCUMENTS or size >= HEAD_BYTES or count >= _HEAD_RECORDS:
                    break
    except InputError as error:
        if isinstance(error, outages.GaveUp):  # An outage must not decide a fingerprint.
            raise
        is_sound = False  # The stream meets the fault in its own time.
    kinds: list[str] = sorted({document.kind for document in head})
    return Survey(kinds, READING_VERSION if "conversation" in kinds else None), is_sound
