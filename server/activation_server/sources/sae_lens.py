"""SAELens saves the name of the tokenizer beside the ids that it made."""

import json
from pathlib import Path

from activation_server.storage.local_file import LocalFile

FILE_NAME = "sae_lens.json"


def tokenizer_in(content: bytes) -> str | None:
    try:
        name = json.loads(content)["tokenizer_name"]
    except (ValueError, KeyError, TypeError):
        return None
    return name if name and isinstance(name, str) else None


def tokenizer_beside(files: list[LocalFile], path: Path) -> str | None:
    """`path` is the source's. A clone of a hub data set has its files in `data/`, and SAELens's above that."""
    folders = [file.path.parent for file in files[:1]]
    for folder in (path, *folders, *(folder.parent for folder in folders if folder.name == "data")):
        if (folder / FILE_NAME).is_file():
            file = LocalFile(folder / FILE_NAME, "metadata file")
            return tokenizer_in(file.read(0, file.size))
    return None
