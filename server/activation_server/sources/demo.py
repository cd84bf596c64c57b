"""A corpus that every Python installation has: its own documentation topics and standard library source."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from activation_server.errors import InputError
from activation_server.sources.documents import Document, Identity
from activation_server.sources.tables import IndexedDocuments
from activation_server.storage.digests import digest_json

PREFIX = "python:"
_PASSAGE_CHARACTERS = 2000  # Whole modules would fill the demo's small buffer one or two at a time.


def demo_sources() -> list[dict[str, Any]]:
    # The documentation is about an eighth of the text, so it has to repeat to make up its share.
    return [{"path": "python:docs", "weight": 0.2, "repeat": True}, {"path": "python:stdlib", "weight": 0.8}]


class PythonTexts(IndexedDocuments):
    """One of the built-in sources, in passages."""

    def __init__(self, path: str) -> None:
        readers = {"python:docs": _topics, "python:stdlib": _modules}
        if path not in readers:
            raise InputError(f"data {path!r} is not built in. The built-in sources are {list(readers)}.")
        self._label = f"data {path!r}"
        # Several topics quote the same sections.
        self._passages = list(dict.fromkeys(passage for text in readers[path]() for passage in _passages(text)))
        self.size = len(self._passages)
        self.identity = Identity("python:" + digest_json(self._passages))

    def row(self, index: int) -> Document:
        return Document(self._passages[index], self._label)


def _topics() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _modules() -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [path.read_text(encoding="utf-8") for path in paths]


def _passages(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n\n", start + _PASSAGE_CHARACTERS)
        end = len(text) if end < 0 else end
        if passage := text[start:end].strip("\n"):
            yield passage
        start = end
