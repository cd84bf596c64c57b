"""Numbered shards as plain processes, behind the real front. Only Ray's part is left out."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from activation_server.buffer.share import Share
from activation_server.cluster.front import Front
from activation_server.cluster.roster import Member
from activation_server.cluster.shard import Report
from activation_server.serving.access import Access
from activation_server.serving.server import serve
from tests.serving.numbered import PAGE_ROWS, Numbered, values


@dataclasses.dataclass(frozen=True)
class NumberedShard(Numbered):
    """Its row r is sequence `r * shards + shard`, and holds that number's values."""

    shard: int = 0
    shards: int = 3

    def read(self, start):
        if start.epoch:
            return
        for step in super().read(start):
            if step.rows:
                acts = values(step.rows.labels["sequence"] * self.shards + self.shard, d_model=self.d_model)
                step = dataclasses.replace(step, rows=dataclasses.replace(step.rows, acts=acts))
            yield step

    def open(self, report):
        return dataclasses.replace(super().open(report), stream=Share(self, self.shard, self.shards))


def in_order(*lengths):
    """The numbers of the whole stream, when the shards have so many rows."""
    numbers = np.concatenate([np.arange(rows) * len(lengths) + shard for shard, rows in enumerate(lengths)])
    own, shard = np.divmod(numbers, len(lengths))
    return numbers[np.lexsort((own, shard, own // PAGE_ROWS))].tolist()


@dataclasses.dataclass(frozen=True)
class ListedRoster:
    """The shards are wherever a file says."""

    path: Path

    @property
    def members(self):
        return [Member(None, Report(address=address)) for address in self.path.read_text().split()]

    @property
    def size(self):
        return len(self.members)

    def waiting(self, shard=None):
        return None

    start = check = waiting


def serve_front(path):
    serve(Front(ListedRoster(path)), Access(port=0))
    os._exit(0)
