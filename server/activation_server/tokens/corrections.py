"""Decides from a source's first records whether release 0.1 read it wrongly, and what kinds of document it holds."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass

from activation_server.config import Config, Source
from activation_server.errors import InputError
from activation_server.sources.documents import START, Document, Documents
from activation_server.sources.files import StreamedFiles
from activation_server.storage import outages
from activation_server.storage.notes import Note
from activation_server.tokens.sequencer import Sequencer
from activation_server.tokens.vocabulary import Vocabulary

# How much of a source is looked at. Changing either bound changes which sources are corrected.
HEAD_DOCUMENTS = 128
HEAD_BYTES = 1 << 20
_HEAD_RECORDS = 4096  # Empty ones included.


@dataclass(frozen=True)
class Survey:
    kinds: list[str]
    """Of the first documents, as they are read today."""
    is_affected: bool
    """Release 0.1 gave one of them other ids."""
    is_whole: bool
    """There are no others."""


def survey(config: Config, vocabulary: Vocabulary, source: Source, documents: Documents) -> Survey:
    """It depends on the content alone, and not on the seed or the shard. A restart need not read streamed files."""
    if not isinstance(documents, StreamedFiles):
        return _survey(Sequencer(config, vocabulary, source), documents)[0]
    reading = source.model_dump(include={"column", "separator", "sample_by", "quoting"})
    subject = [documents.identity, reading, vocabulary.fingerprint(), vocabulary.corrected_digest]
    note = Note(config.state_dir, "survey", subject, folder="surveys")
    if saved := note.read():
        return Survey(**saved)
    found, is_sound = _survey(Sequencer(config, vocabulary, source), documents)
    if is_sound:
        note.write(asdict(found))
    return found


def is_corrected(source: Source, splits: list[Documents], surveys: list[Survey]) -> bool:
    """Whether the source gets today's reading, with a fingerprint of its own. It gets every correction or none."""
    if source.read_as == "0.1":
        return False
    if any(getattr(documents, "is_corrected", False) for documents in splits):
        return True
    return any(found.is_affected or (source.read_as == "0.2" and not found.is_whole) for found in surveys)


def check_keys(source: Source, found: Survey) -> None:
    if found.kinds and not source.concatenate and "text" not in found.kinds:
        raise InputError(f"{source.label} does not begin with text, so concatenate would have no effect. Leave it out.")
    possible: dict[str, Sequence[str]] = {"text": ["text"], "tokens": ["unknown"], "conversation": source.roles or []}
    if source.roles and found.kinds and not any(set(possible[kind]) & set(source.roles) for kind in found.kinds):
        raise InputError(
            f"{source.label} does not begin with conversations, so no token has one of the roles {source.roles}. "
            "Leave roles out, or set column to the conversations."
        )


def _survey(sequencer: Sequencer, documents: Documents) -> tuple[Survey, bool]:
    head: list[Document] = []
    size, is_whole, is_sound = 0, False, True
    records = documents.unshuffled() if isinstance(documents, StreamedFiles) else documents.shuffled(0, START)
    try:
        with closing(records):  # type: ignore[type-var]
            for count, (document, _) in enumerate(records, 1):
                if document.value is not None:
                    head.append(document)
                    size += document.as_read(corrected=True).size
                if len(head) >= HEAD_DOCUMENTS or size >= HEAD_BYTES or count >= _HEAD_RECORDS:
                    break
            else:
                is_whole = True
    except InputError as error:
        if isinstance(error, outages.GaveUp):  # An outage must not decide how a source is read.
            raise
        is_sound = False  # The stream meets the fault in its own time.
    kinds: list[str] = sorted({document.as_read(corrected=True).kind for document in head})
    return Survey(kinds, any(map(sequencer.needs_correction, head)), is_whole), is_sound
