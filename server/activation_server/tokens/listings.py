"""Remembers which files a hub data set has at a commit, and opens it from that when the hub cannot or need not say."""

import logging
import os
from dataclasses import asdict
from pathlib import Path

from activation_server import revisions
from activation_server.config import Source
from activation_server.hub_client import HUB
from activation_server.tokens import hub
from activation_server.tokens.documents import Documents
from activation_server.tokens.notes import Note
from activation_server.tokens.sources import open_source

logger = logging.getLogger(__name__)

_LISTING_KEYS = {"path", "subset", "streaming", "separator", "sample_by", "format"}


def open_remembering(source: Source, state_dir: Path, validation: bool = False) -> Documents:
    """Like `open_source`."""
    split = source.validation_split if validation else source.split

    def note(revision: str | None) -> Note:
        return Note(state_dir, "listing", [source.model_dump(include=_LISTING_KEYS), split, revision])

    documents = _recall(source, note(source.revision))
    if documents is None:
        documents = open_source(source, validation)
        if isinstance(documents, hub.HubFiles | hub.HubTable):
            for revision in {source.revision, documents.listing.commit}:  # It may be pinned while the hub is down.
                note(revision).write(asdict(documents.listing))
    if isinstance(documents, hub.HubFiles | hub.HubTable) and not validation:
        revisions.suggest_pin(source.label, "revision", source.revision, documents.listing.commit)
    return documents


def _recall(source: Source, note: Note) -> Documents | None:
    if os.path.exists(source.path) or (saved := note.read()) is None:  # A local path wins over a hub name.
        return None
    listing = hub.Listing(**saved)
    if not source.streaming and not all(map(os.path.isfile, listing.files)):
        return None
    if not revisions.is_commit(source.revision):
        if hub.is_reachable(source):
            return None
        logger.warning("As %s is unreachable, %s stays at its last commit, %s.", HUB, source.label, listing.commit)
    return hub.open_listed(source, listing)
