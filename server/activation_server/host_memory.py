"""How much host memory this process may use, within the limits of its container or Slurm job."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of cgroups: the folder under the mount, the limit's file, and the counts of what cannot be reclaimed.
_V2 = ("", "memory.max", ("anon", "shmem"))
_V1 = ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))


def usable_bytes(root: Path = Path("/")) -> int:
    """What the machine has free, or the lowest limit if that is less."""
    return min([psutil.virtual_memory().available, *(limit for limit, _ in _limits(root))])


def free_bytes(root: Path = Path("/")) -> int:
    """The same, less what is already in use under each limit."""
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _limits(root))])


def _limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit that applies, and the bytes that count against it."""
    yield from _cgroup_limits(root)
    # Slurm may enforce its limit by polling, with no cgroup. It gives MiB, and 0 for none.
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}", 0)) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpus:
        yield mebibytes << 20, psutil.Process().memory_info().rss


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """A group's ancestors limit it too. In a container the mount is the group itself, which is the last one tried."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, counted = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # The file is absent, or reads "max".
                limit = int((folder / limit_file).read_text())
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield limit, sum(int(counts.get(name, 0)) for name in counted)
