"""Finds what a `[[data]]` table's path names."""

import glob
import hashlib
import logging
import os
import re
from dataclasses import asdict
from pathlib import Path

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources import demo, hub, sae_lens
from activation_server.sources.documents import Documents
from activation_server.sources.files import StreamedFiles
from activation_server.sources.folders import folder_files
from activation_server.sources.formats import FORMATS, DataFile, is_compressed, suffix_of
from activation_server.sources.signatures import check_signature
from activation_server.sources.tensors import Tensors
from activation_server.storage import revisions
from activation_server.storage.digests import digest_files, digest_json
from activation_server.storage.hub_client import HUB
from activation_server.storage.local_file import LocalFile
from activation_server.storage.notes import Note

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SPLIT_KEYS = {"split", "validation_split"}
_FORMAT_KEYS = {
    "text": {"format", "sample_by"},
    "json": {"format", "column"},
    "csv": {"format", "column", "separator", "quoting"},
    "parquet": {"format", "column"},
    "arrow": {"format", "column"},
    "tensor": {"column", "dtype"},
}
_WHOLLY_DIGESTED_BYTES = 64 << 20
_HASHED_BYTES = 256 << 20  # Under a second of hashing at the start.
_DIGESTED_FILES = 4
_SAMPLE_BYTES = 16 << 10


def open_source(source: Source, validation: bool = False) -> Documents:
    """The source's training split, or its `validation_split`."""
    split = source.validation_split if validation else source.split
    path = Path(os.path.expanduser(source.path))
    try:
        if source.path.startswith(demo.PREFIX):
            _allow_keys(source, "built in", set())
            return demo.PythonTexts(source.path)
        if hub.is_saved_dataset(path):
            _allow_keys(source, "a save_to_disk folder", {"column", *_SPLIT_KEYS})
            return _open_saved(source, path, split)
        if path.is_dir():
            return _open_files(source, folder_files(source, path, split), _SPLIT_KEYS)
        if path.exists():
            return _open_files(source, [path], set())
        if any(mark in source.path for mark in "*?["):
            matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))
            return _open_files(source, [match for match in matches if not match.is_dir()], set())
    except OSError as error:
        raise InputError(f"{source.label} cannot be read: {one_line(error)}") from error
    if suffix_of(source.path) in FORMATS or not _HUB_NAME.fullmatch(source.path):
        raise InputError(f"{source.label} does not exist: there is no {str(path.absolute())!r}.")
    streamed_keys = {"separator", "quoting", "sample_by"} if source.streaming else set()
    _allow_keys(source, "no local path", {"column", "subset", "revision", "streaming", *_SPLIT_KEYS, *streamed_keys})
    return hub.open_hub(source, split)


def _open_saved(source: Source, folder: Path, split: str | None) -> Documents:
    from activation_server.sources.arrow_table import SavedTable  # It imports pyarrow.

    try:
        dataset, paths = hub.load_saved(source, folder, split)
    except InputError:
        for path in sorted(folder.glob("**/*.arrow")):
            check_signature(LocalFile(path, "data file"), "arrow")
        raise
    files = _local_files(paths)
    table = SavedTable(dataset.features, files, source, _identify(files))
    table.tokenizer = sae_lens.tokenizer_beside(files, folder)
    return table


def _open_files(source: Source, paths: list[Path], keys: set[str]) -> Tensors | StreamedFiles:
    if not paths:
        raise InputError(f"{source.label} has no data files (looked in {os.getcwd()!r}). {_format_advice()}")
    given = source.format or (source.dtype and "tensor")
    formats = {given or FORMATS.get(suffix_of(path.name), ""): path for path in paths}
    if "" in formats:
        raise InputError(f"the name of data file {str(formats[''])!r} does not tell its format. {_format_advice()}")
    if len(formats) > 1:
        raise InputError(
            f"{source.label} has files of several formats, such as {[path.name for path in formats.values()]}. "
            "Choose one with a glob, such as 'folder/**/*.jsonl', or give each its own [[data]] table."
        )
    for path in paths:
        if path.exists() and not path.is_file():
            raise InputError(f"data file {str(path)!r} is a pipe or device, and cannot be read twice. Save it first.")
    [kind] = formats
    _allow_keys(source, f"local {kind} data", keys | _FORMAT_KEYS[kind])
    local = _local_files(paths if kind == "tensor" else [path.absolute() for path in paths])
    for file in local:
        check_signature(file, kind, is_compressed(file.path.name))
    if kind == "tensor":
        return Tensors(local, source, _identify(local))
    warned: set[str] = set()
    files = [DataFile(str(file.path), kind, source, file, warned) for file in local]
    if kind == "text" and source.sample_by is None:
        logger.info('%s: each line is a document. For prose or code, set sample_by = "document".', source.label)
    reading = kind + "".join(sorted({file.separator for file in files if kind == "csv"}))
    streamed = StreamedFiles(files, f"{reading}:{_identify(local)}")
    if kind in ("parquet", "arrow"):
        streamed.tokenizer = sae_lens.tokenizer_beside(local, Path(os.path.expanduser(source.path)))
    return streamed


def _local_files(paths: list[Path]) -> list[LocalFile]:
    small = sum(path.stat().st_size for path in paths) <= _HASHED_BYTES
    return [LocalFile(path, "data file", digested=small) for path in paths]


def _identify(files: list[LocalFile]) -> str:
    """`digest_files` reads 16 MiB of each file, so in a large corpus only a few get that, and the rest a sample."""
    sizes = [file.size for file in files]
    if len(files) <= _DIGESTED_FILES or sum(sizes) <= _WHOLLY_DIGESTED_BYTES:
        return digest_files(files)
    samples = hashlib.sha256()
    for file in files:
        samples.update(file.read(max(0, file.size - _SAMPLE_BYTES) // 2, _SAMPLE_BYTES))
    spread = [files[index * len(files) // _DIGESTED_FILES] for index in range(_DIGESTED_FILES)]
    return digest_json([sizes, samples.hexdigest(), digest_files(spread)])


def _allow_keys(source: Source, kind: str, keys: set[str]) -> None:
    """A key that would be ignored is a mistake about what will be read."""
    given = source.model_dump(exclude_defaults=True).keys() - {"path", "weight", "repeat", "tokenizer"}
    given -= {"roles", "truncate", "concatenate"}
    if unused := sorted(given - keys):
        raise InputError(f"{source.label} is {kind}, so {' and '.join(unused)} would have no effect. Leave it out.")


def _format_advice() -> str:
    return (
        f'Known endings are {" ".join(FORMATS)}; for others, set format (such as format = "text"), or for bare token '
        "ids dtype. Unpack an archive first, and save a pickle or a workbook in one of these formats."
    )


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
