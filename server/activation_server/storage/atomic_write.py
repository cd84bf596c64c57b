"""Replaces a local file so that a crash leaves the old content or the new, and never a mixture."""

import contextlib
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes | memoryview, draft: Path | None = None) -> None:
    """A caller that holds a lock may name the `draft`, so that crashes leave no more than one behind."""
    draft = draft or path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
