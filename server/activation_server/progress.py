"""The progress bar of long reads and downloads."""

from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    """A bar that appears after a second, and only on a terminal."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=1, disable=None)
        super().__init__(*args, **options)


def byte_bar(title: str, total: int) -> ProgressBar:
    return ProgressBar(desc=title, total=total, unit="B", unit_scale=True, unit_divisor=1024)
