"""Sizes, counts and times as people read them."""


def format_bytes(n_bytes: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if n_bytes >= size:
            return f"{n_bytes / size:,.1f} {unit}"
    return f"{n_bytes / 1024:.1f} KiB"


def format_count(count: int) -> str:
    """To three figures from 10,000 on, as in 12.3k, 456M and 7.89G."""
    rounded = float(f"{count:.3g}")
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= size and count >= 10_000:
            return f"{rounded / size:g}{unit}"
    return f"{count:,}"


def format_seconds(seconds: float) -> str:
    """In its two largest units, as in 45s, 12m05s, 3h20m and 2d04h."""
    (minutes, second), (hours, minute) = divmod(int(seconds), 60), divmod(int(seconds) // 60, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minute:02}m" if hours else f"{minute}m{second:02}s" if minutes else f"{second}s"
