"""The progress bar of long reads and downloads."""

from typing import Any

from tqdm import tqdm

_DELAY_SECONDS = 1


class ProgressBar(tqdm):
    """A bar that appears after a second, and only on a terminal."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=_DELAY_SECONDS, disable=None)
        super().__init__(*args, **options)

    def refresh(self, *args: Any, **options: Any) -> None:
        """The hub's library calls this even for a download of nothing, and tqdm would then ignore the delay."""
        if not self.disable and self.format_dict["elapsed"] >= _DELAY_SECONDS:
            super().refresh(*args, **options)


def byte_bar(title: str, total: int) -> ProgressBar:
    return ProgressBar(desc=title, total=total, unit="B", unit_scale=True, unit_divisor=1024)
