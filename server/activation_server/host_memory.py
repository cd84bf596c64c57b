"""How much host memory this process may use, within the limits of its container or Slurm job."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

# For each version of cgroups: the folder under the mount, the limit's file, and the counts of what cannot be reclaimed.
_V2 = ("", "memory.max", ("anon", "shmem"))
_V1 = ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))

# What comes and goes with callers.
TRAINERS, RINGS, QUERIES = "trainers' batches", "rings", "queries"


@dataclass(frozen=True)
class Budget:
    """The host's memory plan, and what it leaves. Whatever outgrows its part of the plan must fit in `spare`.

    The methods are told the bytes that are `in_use`, under the plan's own names.
    """

    plan: Mapping[str, int] = field(default_factory=dict)
    spare: float = math.inf

    def room(self, name: str, in_use: Mapping[str, int]) -> float:
        """How many more bytes that part may take."""
        return self.spare - self._excess(in_use) + max(0, self.plan.get(name, 0) - in_use.get(name, 0))

    def total(self, in_use: Mapping[str, int]) -> int:
        """The most that the process may take, until more is granted."""
        return sum(self.plan.values()) + self._excess(in_use)

    def _excess(self, in_use: Mapping[str, int]) -> int:
        return sum(max(0, size - self.plan.get(name, 0)) for name, size in in_use.items())


def own_bytes() -> int:
    """What this process holds, once it has handed back what it has freed."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def usable_bytes(root: Path = Path("/")) -> int:
    """The most that this process may hold in all: what it has, and what is free within every limit."""
    own = psutil.Process().memory_info().rss
    return min(
        [own + psutil.virtual_memory().available, *(limit - max(0, used - own) for limit, used in _limits(root))]
    )


def limit_bytes(root: Path = Path("/")) -> int:
    """The most that this process and its neighbours may hold together."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits(root))])


def free_bytes(root: Path = Path("/")) -> int:
    """What is free on the machine and within every limit."""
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
