"""Small files in `state_dir` that hold what was learnt from the hub or the data, so that a restart need not read it.

A note is checked JSON. Any note can be made again, so one that is lost or damaged is no error.
"""

import json
import logging
import zlib
from pathlib import Path
from typing import Any

from activation_server.errors import one_line
from activation_server.storage.atomic_write import write_atomically
from activation_server.storage.digests import digest_json
from activation_server.storage.private_folder import private_folder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Note:
    """One JSON value in `state_dir`, named by what it is about."""

    def __init__(self, state_dir: Path, kind: str, subject: object, folder: str = "sources") -> None:
        """`subject` is a JSON value with everything that the content depends on."""
        self._state_dir, self._folder = state_dir, folder
        self._path = state_dir / folder / f"{kind}-{digest_json(subject)}.v{FORMAT_VERSION}"

    def read(self) -> Any:
        """None if there is nothing to trust."""
        try:
            content = self._path.read_bytes()
        except OSError:
            return None
        if (value := from_checked_json(content)) is None:
            logger.warning("%r is damaged, so it is made again.", str(self._path))
        return value

    def write(self, value: object) -> None:
        try:
            private_folder(self._state_dir, *self._folder.split("/"))
            write_atomically(self._path, to_checked_json(value))
        except OSError as error:
            logger.warning("state_dir cannot be written (%s), so a restart reads the source again.", one_line(error))


def to_checked_json(value: object) -> bytes:
    """A CRC-32 in hex, then the JSON that it covers."""
    body = json.dumps(value).encode()
    return b"%08x" % zlib.crc32(body) + body


def from_checked_json(content: bytes) -> Any:
    """The value that `to_checked_json` wrote, or None if `content` is damaged."""
    body = content[8:]
    return json.loads(body) if body and content[:8] == b"%08x" % zlib.crc32(body) else None
