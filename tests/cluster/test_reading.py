"""Trainers that read from several shards, each a real process."""

import json
import signal
import time

import grpc
import pytest
import torch

from activation_client import EndOfStream, RequestError, ServerError, StateMismatchError, StreamTimeoutError
from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.status import merge_statuses
from tests.cluster.numbered import NumberedShard, in_order, serve_front
from tests.numbered import numbers, serve_numbered, values
from tests.proxy import Proxy
from tests.rpc import calls
from tests.servers import eventually
from tests.streams import batches

UNEVEN = (333, 47, 210)
LONG = (20_000,) * 3


class Service:
    def __init__(self, spawn, path, lengths, fields):
        self._spawn, self._path, self._lengths, self._fields = spawn, path, lengths, fields
        self.shards = [self.launch(shard) for shard in range(len(lengths))]
        self.publish()
        self.address = spawn(serve_front, path).address

    def launch(self, shard, **changes):
        own = {"n_rows": self._lengths[shard], "shard": shard, "shards": len(self._lengths)}
        return self._spawn(serve_numbered, NumberedShard(**self._fields | own | changes))

    def replace(self, shard, **changes):
        self.shards[shard].kill()
        self.shards[shard] = self.launch(shard, **changes)
        self.publish()

    def publish(self, ports=None):
        draft = self._path.with_suffix(".new")
        draft.write_text(" ".join(f":{port}" for port in ports or [shard.port for shard in self.shards]))
        draft.replace(self._path)

    def status(self):
        return merge_statuses([calls.status(shard.address) for shard in self.shards])


@pytest.fixture
def sharded(spawn, tmp_path):
    return lambda lengths, **fields: Service(spawn, tmp_path / "addresses", lengths, fields)


def test_every_batch_size_and_carrier_gives_one_order_for_one_harvest(sharded, connect, background):
    options = [{"batch_size": size, "shared_memory": ring} for size in (1, 7, 10, 64, 590) for ring in (True, False)]
    service = sharded(UNEVEN, min_trainers=len(options))
    reading = [background(batches, connect(service.address, **each)) for each in options]

    for future, each in zip(reading, options, strict=True):
        assert numbers(future.result()) == in_order(*UNEVEN)[: 590 - 590 % each["batch_size"]]
    assert service.status().harvested_rows == 590


@pytest.mark.parametrize(("world_size", "size"), [(2, 8), (3, 25), (7, 1)])
def test_ranks_get_equal_counts_when_shards_end_unevenly(sharded, connect, world_size, size):
    service, whole = sharded(UNEVEN), world_size * size
    ranks = [connect(service.address, batch_size=size, rank=n, world_size=world_size) for n in range(world_size)]

    found = [batches(rank) for rank in ranks]

    assert (
        numbers([batch for step in zip(*found, strict=True) for batch in step]) == in_order(*UNEVEN)[: -(590 % whole)]
    )
    assert all(rank.state_dict() == ranks[0].state_dict() for rank in ranks)
    with pytest.raises(EndOfStream, match=f"last {590 % whole} rows"):
        ranks[0].next()
    assert eventually(lambda: service.status().dropped["rows in last partial batches"]) == 590 % whole


def test_a_state_continues_from_any_row_under_another_world_size(sharded, connect):
    service, expected = sharded(UNEVEN, window_rows=60), in_order(*UNEVEN)
    reader, states = connect(service.address, batch_size=37), []
    for _ in range(15):
        reader.next()
        states.append(json.loads(json.dumps(reader.state_dict())))
    reader.close()

    for state in reversed(states):
        with connect(service.address, batch_size=9, rank=1, world_size=2) as second:
            second.load_state_dict(state)
            assert numbers(batches(second, 1)) == expected[state["rows"] + 9 :][:9]
            assert second.state_dict()["position"]["row"] == state["rows"] + 18
    with pytest.raises(StateMismatchError, match="damaged"):
        reader.load_state_dict(states[3] | {"shard_rows": [0, 0, 0]})


def test_only_the_requested_sites_and_rows_cross_the_wire(sharded, connect):
    service = sharded((400, 400), d_model=4096)
    with Proxy(service.shards[0].port) as first, Proxy(service.shards[1].port) as second:
        service.publish([proxy.address.rpartition(":")[2] for proxy in (first, second)])
        options = {"batch_size": 16, "sites": [1], "rank": 1, "world_size": 2, "max_rows": 5 * 32}
        found = list(connect(service.address, shared_memory=False, **options))

    own = [number for row, number in enumerate(in_order(400, 400)[:160]) if row % 32 >= 16]
    assert torch.equal(torch.cat(found), values(own, [1], 4096).float())
    assert 80 * 8192 < first.bytes_down + second.bytes_down < 1.05 * 80 * 8192


@pytest.mark.parametrize("shared_memory", [True, False])
def test_shards_that_come_back_elsewhere_leave_no_gap_or_repeat(sharded, connect, shared_memory):
    service = sharded(LONG)
    client, found = connect(service.address, batch_size=77, shared_memory=shared_memory), []

    for shard in (1, 0, 2, 1):
        found += batches(client, 12)
        service.replace(shard)

    assert numbers(found + batches(client, 12)) == in_order(*LONG)[: 60 * 77]


def test_a_wait_names_the_silent_shard_and_not_the_last_that_spoke(sharded, connect):
    service = sharded(LONG)
    for shard in service.shards:
        shard.ready()
    service.shards[2].signal(signal.SIGSTOP)

    with pytest.raises(StreamTimeoutError, match=f"shard 2 at {service.shards[2].address}"):
        connect(service.address, timeout=3).next()


def test_a_wait_names_the_shard_and_loses_nothing(sharded, connect):
    service = sharded(LONG)
    client, found = connect(service.address, timeout=2), []
    found += batches(client, 3)
    service.shards[2].kill()

    with pytest.raises(StreamTimeoutError, match=f"shard 2 at {service.shards[2].address}"):
        while True:
            found.append(client.next_batch())
    service.replace(2)
    service.shards[2].ready()

    assert numbers(found + batches(client, 20)) == in_order(*LONG)[: (len(found) + 20) * 8]


def test_shards_that_have_swapped_ports_are_never_read_as_each_other(sharded, connect):
    service = sharded(UNEVEN)
    service.publish([shard.ready().port for shard in reversed(service.shards)])
    client = connect(service.address, timeout=1)

    with pytest.raises(StreamTimeoutError, match="Shard 0 is no longer here"):
        client.next()


def test_a_shard_with_other_factors_is_refused(sharded, connect):
    service = sharded(UNEVEN)
    service.replace(1, factor=1.001)

    with pytest.raises(ServerError, match="differ in their fingerprints or factors"):
        connect(service.address).next()


def test_nobody_can_take_one_shard_for_the_whole_stream(sharded, connect):
    service = sharded(UNEVEN)

    with pytest.raises(RequestError, match="shard 1, which has only part"):
        connect(service.shards[1].address).next()
    with pytest.raises(RequestError, match="590 rows, which is less than one batch of 591"):
        connect(service.address, batch_size=591).next()


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([{"take": pb.Take(rows=1)}], "out of order"),
        ([{"begin": pb.Begin()}, {"begin": pb.Begin()}], "out of order"),
        ([{"begin": pb.Begin()}, {"credit": pb.Credit(batches=1)}], "out of order"),
        ([{"begin": pb.Begin()}, {"take": pb.Take(pass_over=2**32 - 1, rows=1)}], "on offer"),
    ],
)
def test_a_shard_refuses_messages_out_of_turn(spawn, requests, words):
    address = spawn(serve_numbered, NumberedShard()).address
    messages = [calls.subscribe(share=pb.Share()), *(pb.StreamRequest(**request) for request in requests)]

    with (
        calls.channel_to(address) as channel,
        calls.stream(channel, *messages) as (responses, _),
        pytest.raises(grpc.RpcError, match=words) as error,
    ):
        list(responses)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_live_trainer_joins_every_shard_at_one_place(sharded, connect, caplog):
    service, expected = sharded(LONG), in_order(*LONG)
    batches(connect(service.address, batch_size=100, name="first"), 40)
    late = connect(service.address, batch_size=100, start="live")

    found = numbers(batches(late, 5))

    missed = expected.index(found[0])
    assert missed > 2000 and found == expected[missed:][:500] and "missed the stream's first" in caplog.text
    assert len(service.status().passes) == 3 and late.skipped_rows == missed


def test_a_trainer_that_skips_holds_nobody_back_and_counts_exactly(sharded, connect):
    service, expected = sharded(LONG, max_passes=1), in_order(*LONG)
    slow = connect(service.address, on_gap="skip", batch_size=7)
    fast, found = connect(service.address, batch_size=100), batches(slow, 1)

    for _ in range(3):
        batches(fast, 60)
        found += batches(slow, 20)

    rows = [expected.index(number) for number in numbers(found)]
    assert rows == sorted(set(rows)) and 0 < slow.skipped_rows == rows[-1] + 1 - len(rows)


def test_a_stalled_trainer_is_left_behind_and_continues_exactly(sharded, connect):
    service, expected = sharded(LONG, stall_timeout=0.5), in_order(*LONG)
    stalled = connect(service.address, name="stalled")
    found = batches(stalled, 2)

    assert numbers(batches(connect(service.address, batch_size=100), 80)) == expected[:8000]
    assert numbers(found + batches(stalled, 98)) == expected[:800]


def test_a_slow_trainer_that_rarely_needs_a_shard_is_not_taken_for_stalled(sharded, connect, background):
    service = sharded(LONG, stall_timeout=3, window_rows=40, min_trainers=2)
    slow = connect(service.address, name="slow", batch_size=1)
    background(batches, connect(service.address, batch_size=20))

    for _ in range(20):
        slow.next()
        time.sleep(0.2)
        assert not any(line.detached for line in service.status().trainers)


def test_the_status_shows_a_trainer_once_and_adds_the_shards_up(sharded, connect):
    service = sharded(LONG)
    batches(connect(service.address, name="one", batch_size=30), 5)

    status = service.status()

    assert [(line.name, line.shared_memory) for line in status.trainers] == [("one", True)]
    assert status.state == "serving" and status.dropped["outlier rows"] == 9 and status.sent_rows >= 150
    assert [each.shard for each in status.passes] == [0, 1, 2]
    assert merge_statuses([status, pb.GetStatusResponse(state="loading")]).state == "shard 1 is loading"


def test_the_status_adds_up_how_far_a_trainer_has_come_and_the_streams_size(sharded, connect):
    service = sharded(UNEVEN, estimated_rows=300)
    first = connect(service.address, name="first", batch_size=50, max_rows=120)
    batches(first)
    resumed = connect(service.address, name="resumed", batch_size=10, max_rows=400)
    resumed.load_state_dict(first.state_dict())
    batches(resumed, 2)
    # Eight more batches are prefetched.
    [line] = eventually(lambda: [line for line in service.status().trainers if line.rows == 100 + (2 + 8) * 10])
    assert (line.name, line.share_done) == ("resumed", 0.5)

    resumed.close()
    batches(connect(service.address, name="whole", batch_size=59))
    status = eventually(lambda: not (status := service.status()).trainers and status)
    assert {line.name: line.finished for line in status.departed} == {"first": True, "resumed": False, "whole": True}
    assert (status.epoch_rows, status.epoch_is_exact, list(status.models)) == (590, True, ["model 0", "model 1"])
    assert [(each.token, each.site, each.rows) for each in status.outliers] == [("\n", 1, 3 * 2)]
