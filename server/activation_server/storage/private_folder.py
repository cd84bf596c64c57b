"""Makes the folders of `state_dir` and the prompt cache, which hold the text of corpora and prompts as token ids."""

import contextlib
import os
from pathlib import Path

GROUP_MARK = "shared-with-group"
"""A file of this name in the root opens its folders to their group."""


def private_folder(root: Path, *names: str) -> Path:
    """Makes `root/names...`, and closes each folder below `root` to other users, even one that was there before."""
    with contextlib.suppress(FileExistsError):
        root.mkdir(0o700, parents=True)
    mode = 0o2770 if (root / GROUP_MARK).exists() else 0o700
    folder = root
    for name in names:
        folder /= name
        folder.mkdir(mode, exist_ok=True)
        with contextlib.suppress(OSError):  # It is another user's, or the file system is read-only or has no modes.
            folder.chmod(mode)
    return folder


def close_old_folders(root: Path, names: list[str]) -> None:
    """For folders that an earlier release left open, and that this run may have no reason to write."""
    for name in names:
        if os.path.isdir(root / name):
            private_folder(root, name)
