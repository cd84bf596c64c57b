"""Short names for content, which depend on neither path nor time."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from activation_server.storage.local_file import LocalFile

_BLOCK_BYTES = 64 << 10
_BLOCKS = 256


def digest_files(files: Iterable[LocalFile]) -> str:
    """Identifies files, in the order given, by size and content: all of it up to 16 MiB, else 256 spread blocks."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.size.to_bytes(8, "little"))
        if file.size <= _BLOCKS * _BLOCK_BYTES:
            digest.update(file.read(0, file.size))
        else:
            offsets = [block * (file.size - _BLOCK_BYTES) // (_BLOCKS - 1) for block in range(_BLOCKS)]
            digest.update(file.gather(offsets, _BLOCK_BYTES))
    return digest.hexdigest()[:24]


def digest_whole_files(paths: list[Path]) -> str:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return digest_json(list(pool.map(digest, paths)))


def digest_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
