"""Opens local files as a source, and decides how they are shuffled."""

import functools
import os
from pathlib import Path

from activation_server.config import Source
from activation_server.errors import InputError
from activation_server.sources import block_index, files, sae_lens
from activation_server.sources.block_index import BlockIndex
from activation_server.sources.documents import Documents, Identity
from activation_server.sources.formats import DataFile, is_compressed
from activation_server.sources.identity import identify
from activation_server.sources.signatures import check_signature
from activation_server.sources.tensors import Tensors
from activation_server.sources.text_files import RUNNING_TEXT
from activation_server.storage.digests import digest_json
from activation_server.storage.local_file import LocalFile
from activation_server.storage.notes import Note

MAX_DIGESTED_TABLE_BYTES = 20 * 10**9
"""Token files and `save_to_disk` folders need no pass to be mixed, so past this size they get none for a digest."""

_BLOCKS_VERSION = 1
"""Raise it with any change to how files are cut, or to which columns their copies keep."""
_SMALL_READ_BYTES = 8 << 10


def open_local(source: Source, paths: list[Path], kind: str, split: str | None, state_dir: Path) -> Documents:
    """`kind` is a format, or "tensor" for token files, or "saved" for the Arrow files of a `save_to_disk` folder."""
    stored = [LocalFile(path, "data file") for path in paths]
    for file in stored:
        check_signature(file, kind, is_compressed(file.path.name))
    if kind in ("tensor", "saved"):
        documents = _open_table(source, stored, kind, split, state_dir)
    else:
        documents = _open_documents(source, stored, kind, split, state_dir)
    if kind in ("saved", "parquet", "arrow"):
        documents.tokenizer = sae_lens.tokenizer_beside(stored, Path(os.path.expanduser(source.path)))
    return documents


def resolve_text_keys(source: Source) -> dict[str, object]:
    """The fingerprint's field for a source of text files."""
    if source.sample_by is None and (source.truncate or not source.concatenate):
        key = "truncate" if source.truncate else "concatenate = false"
        raise InputError(
            f"{source.label} is running text, whose pieces begin and end almost anywhere, so {key} has no documents "
            'to go by. Set sample_by to "line", "paragraph" or "document" (the whole file).'
        )
    return {"sample_by": source.sample_by or RUNNING_TEXT}


def _open_table(source: Source, stored: list[LocalFile], kind: str, split: str | None, state_dir: Path) -> Documents:
    table: Documents
    if kind == "tensor":
        table = Tensors(stored, source)
    else:
        from activation_server.sources.saved_table import SavedTable

        table = SavedTable(stored, source)
    is_digested = not source.streaming and sum(file.size for file in stored) <= MAX_DIGESTED_TABLE_BYTES
    table.identity = identify(stored, source, split, state_dir, is_digested)
    return table


def _open_documents(
    source: Source, stored: list[LocalFile], kind: str, split: str | None, state_dir: Path
) -> Documents:
    data = [DataFile(str(file.path), kind, source, file.size, functools.partial(_open, file)) for file in stored]
    resolved = resolve_text_keys(source) if kind == "text" else {}
    reading = kind + "".join(sorted({file.separator for file in data if kind == "csv"}))
    to_copy = block_index.bytes_to_copy(data)
    if not source.streaming and to_copy > block_index.MAX_COPY_BYTES:
        raise block_index.too_large_to_copy(source, block_index.MAX_COPY_BYTES)
    identity = identify(stored, source, split, state_dir, whole=not source.streaming)
    identity = identity._replace(content=f"{reading}:{identity.content}")
    if source.streaming:
        documents = files.StreamedFiles(data, None if to_copy else sum(file.size for file in data))
    else:
        documents = _mixed(data, stored, identity, state_dir)
    documents.identity = identity
    documents.resolved = resolved | ({"streaming": False} if isinstance(documents, files.MixedFiles) else {})
    return documents


def _mixed(data: list[DataFile], stored: list[LocalFile], identity: Identity, state_dir: Path) -> files.StreamedFiles:
    """Files that fit the document buffer need no blocks to be mixed as a whole."""
    keys = data[0].source.model_dump(include={"column", "sample_by", "quoting"})
    bounds = [files.BUFFER_BYTES, files.BUFFER_DOCUMENTS, block_index.BLOCK_BYTES]
    name = digest_json([_BLOCKS_VERSION, bounds, identity, keys, [file.is_seekable for file in data]])
    note = Note(state_dir, "size", name)
    if (saved := note.read()) is None:
        note.write(saved := {"bytes": files.StreamedFiles(data).size_if_it_fits()})
    if saved["bytes"] is not None:
        return files.StreamedFiles(data, saved["bytes"], fits=True)
    return files.MixedFiles(data, BlockIndex(data, stored, state_dir, name))


def _open(file: LocalFile, reads_ahead: bool) -> object:
    return file.open() if reads_ahead else file.open(_SMALL_READ_BYTES)
