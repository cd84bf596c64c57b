"""What a shard does with the queries that the front hands it."""

import asyncio
from pathlib import Path

from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster import shard
from activation_server.host_memory import Budget
from activation_server.rpc.methods import last_of
from activation_server.rpc.requests import Query


def test_a_query_from_the_front_must_fit_the_shards_memory(monkeypatch):
    monkeypatch.setattr(shard, "log_to_stderr", lambda prefix: None)
    serving = shard.ServingShard(shard.Assignment(None, 0, None, None, "", Path.cwd()))
    serving._service.memory = Budget(spare=3000)

    def upload(size):
        return asyncio.run(last_of(serving.answer(Query("Evaluate", pb.EvaluateRequest(), bytearray(size)))))

    assert "memory has room for. Lower batch_size" in str(upload(1600))
    assert ["starting" in upload(1000).waiting.reason for _ in range(2)] == [True, True]  # The room is given back.
