"""Numbered shards as plain processes, behind the real front. Only Ray's part is left out."""

import asyncio
import dataclasses
import os
from pathlib import Path

import grpc
import numpy as np

from activation_client.stream.endpoint import Endpoint
from activation_server.cluster.front import Front
from activation_server.cluster.shard import ShardState
from activation_server.cluster.supervisor import Member
from activation_server.relay.upstream import Upstream
from activation_server.rpc.server import serve
from activation_server.stream.one_shard import OneShard
from activation_server.transport.access import Access
from tests.numbered import PAGE_ROWS, Numbered, values
from tests.rpc import calls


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
                acts = values(
                    step.rows.labels["sequence"] * self.shards + self.shard, range(self.n_sites), d_model=self.d_model
                )
                step = dataclasses.replace(step, rows=dataclasses.replace(step.rows, values=self.flat(acts)))
            yield step

    def open(self, report):
        return dataclasses.replace(super().open(report), stream=OneShard(self, self.shard, self.shards))


def in_order(*lengths):
    """The numbers of the whole stream, when the shards have so many rows."""
    numbers = np.concatenate([np.arange(rows) * len(lengths) + shard for shard, rows in enumerate(lengths)])
    own, shard = np.divmod(numbers, len(lengths))
    return numbers[np.lexsort((own, shard, own // PAGE_ROWS))].tolist()


@dataclasses.dataclass(frozen=True)
class ListedSupervisor:
    """The shards are wherever a file says."""

    path: Path

    @property
    def members(self):
        return [Member(None, ShardState(address=address)) for address in self.path.read_text().split()]

    @property
    def size(self):
        return len(self.members)

    def addresses(self):
        return self.path.read_text().split()

    def waiting(self, shard=None):
        return None

    start = check = epoch_rows = waiting

    async def status(self, shard):
        try:
            return await asyncio.to_thread(calls.status, f"127.0.0.1{self.addresses()[shard]}")
        except grpc.RpcError:
            raise TimeoutError from None

    def answer(self, shard, query):
        """Over gRPC, in Ray's place."""
        return Upstream(Endpoint(f"127.0.0.1{self.addresses()[shard]}", None, tls=False), "front").answer(query)


def serve_front(path):
    serve(Front(ListedSupervisor(path)), Access(port=0))
    os._exit(0)
