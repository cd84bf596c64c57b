"""Short names for content, which depend on neither path nor time."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def digest_whole_files(paths: list[Path]) -> str:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return digest_json(list(pool.map(digest, paths)))


def digest_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
