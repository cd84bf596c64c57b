"""Makes the folders of `state_dir` and the prompt cache, which hold the text of corpora and prompts as token ids."""

import contextlib
from pathlib import Path

GROUP_MARK = "shared-with-group"
"""A file of this name in the root opens its folders to their group."""


def private_folder(root: Path, *names: str) -> Path:
    """Makes `root/names...`, and closes each folder below `root` to other users, even one that was there before."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    mode = 0o2770 if (root / GROUP_MARK).exists() else 0o700
    folder = root
    for name in names:
        folder /= name
        folder.mkdir(mode, exist_ok=True)
        if folder.stat().st_mode & 0o777 != mode & 0o777:
            with contextlib.suppress(PermissionError):  # It is another user's, or the file system has no modes.
                folder.chmod(mode)
    return folder


def close_old_folders(root: Path, names: list[str]) -> None:
    """For folders that an earlier release left open, and that this run may have no reason to write."""
    for name in names:
        if (root / name).is_dir():
            with contextlib.suppress(OSError):  # The root may be read-only.
                private_folder(root, name)
