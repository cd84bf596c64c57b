"""Names a local source by its content, whatever its path and times."""

import hashlib
import logging
import os
from pathlib import Path

from activation_server.config import Source
from activation_server.progress import byte_bar
from activation_server.sources.documents import Identity
from activation_server.storage.digests import digest_json
from activation_server.storage.local_file import LocalFile
from activation_server.storage.notes import Note
from activation_server.units import format_bytes

logger = logging.getLogger(__name__)

QUICK_BYTES = 16 << 20
"""Files up to this size in all are simply read again at each start."""

# Which bytes the sample has. Stored states hold it, so none of these may change.
_WHOLLY_SAMPLED_BYTES = 64 << 20
_SAMPLED_FILES = 4
_MIDDLE_BYTES = 16 << 10
_BLOCK_BYTES = 64 << 10
_BLOCKS = 256


def identify(files: list[LocalFile], source: Source, split: str | None, state_dir: Path, whole: bool) -> Identity:
    """Reads only the files that have changed since the last start. Unless `whole`, it reads only samples."""
    note = Note(state_dir, "digests", [os.path.abspath(source.path), split])
    is_quick = sum(file.size for file in files) <= QUICK_BYTES
    known: dict[str, str] = {} if is_quick else note.read() or {}
    names = [f"{file.path}{tuple(file.stamp)}" for file in files]
    stamps = digest_json(names)
    learnt = {stamps: known.get(stamps) or _sample(files)}
    if whole:
        for file, name in zip(files, names, strict=True):
            file.digest = known.get(name)
        _digest([file for file in files if file.digest is None], source)
        learnt |= {name: str(file.digest) for file, name in zip(files, names, strict=True)}
    if not is_quick and not learnt.items() <= known.items():
        note.write(learnt)
    if whole:
        return Identity(learnt[stamps], digest_json([file.digest for file in files]))
    # Not the inodes, so that hosts which mount the files and `state_dir` differently still share their caches.
    return Identity(learnt[stamps], stamps=digest_json([file.stamp[1:] for file in files]))


def _digest(files: list[LocalFile], source: Source) -> None:
    total = sum(file.size for file in files)
    if total > QUICK_BYTES:
        logger.info("Reading %s of %s once, to know it by all of its bytes.", format_bytes(total), source.label)
    with byte_bar("Reading", total) as bar:
        for file in files:
            file.take_digest(bar.update)


def _sample(files: list[LocalFile]) -> str:
    """`_sample_blocks` reads 16 MiB of each file, so in a large corpus only a few get that."""
    sizes = [file.size for file in files]
    if len(files) <= _SAMPLED_FILES or sum(sizes) <= _WHOLLY_SAMPLED_BYTES:
        return _sample_blocks(files)
    middles = hashlib.sha256()
    for file in files:
        middles.update(file.read(max(0, file.size - _MIDDLE_BYTES) // 2, _MIDDLE_BYTES))
    spread = [files[index * len(files) // _SAMPLED_FILES] for index in range(_SAMPLED_FILES)]
    return digest_json([sizes, middles.hexdigest(), _sample_blocks(spread)])


def _sample_blocks(files: list[LocalFile]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.size.to_bytes(8, "little"))
        if file.size <= _BLOCKS * _BLOCK_BYTES:
            digest.update(file.read(0, file.size))
        else:
            for block in range(_BLOCKS):
                digest.update(file.read(block * (file.size - _BLOCK_BYTES) // (_BLOCKS - 1), _BLOCK_BYTES))
    return digest.hexdigest()[:24]
