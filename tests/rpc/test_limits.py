"""Requests that are wrong or too large, each made beside a trainer that must not notice."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from activation_client import RequestError, ServerError
from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub
from activation_server.rpc import methods
from tests.numbered import Numbered, numbers, serve_impatiently, serve_numbered, values
from tests.proxy import Proxy
from tests.rpc.calls import channel_to, credit, first, status, stream, subscribe
from tests.servers import eventually
from tests.streams import batches

INVALID, EXHAUSTED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED
MISMATCH, NO_PLACE = grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.OUT_OF_RANGE
IDENTITY = pb.Identity(fingerprint={"seed": "49"}, factors=[1.0, 1.0])
ATTACHED = pb.StreamRequest(ring_attached=pb.RingAttached())


def refusal_of(channel, *requests):
    with stream(channel, *requests) as (responses, _), pytest.raises(grpc.RpcError) as error:
        list(responses)
    return error.value


@pytest.mark.parametrize(
    ("requests", "code", "words"),
    [
        ([b"\xff\xff\xff"], INVALID, "not a StreamRequest"),
        ([b""], INVALID, "must be a Subscribe"),
        ([None], INVALID, "must be a Subscribe"),
        ([credit(1)], INVALID, "must be a Subscribe"),
        ([subscribe(), subscribe()], INVALID, "out of order"),
        ([subscribe(), b""], INVALID, "out of order"),
        ([subscribe(), credit(64), b"\xff"], INVALID, "not a StreamRequest"),
        ([subscribe(), ATTACHED], INVALID, "out of order"),
        ([subscribe(wants_ring=True), ATTACHED], INVALID, "out of order"),
        ([subscribe(), credit(0)], INVALID, "at least one batch"),
        ([subscribe(), credit(65)], EXHAUSTED, "limit is 64"),
        ([subscribe(name="n" * 201)], INVALID, "200 characters"),
        ([subscribe(name="n" * (1 << 20))], EXHAUSTED, "1048576"),
        ([subscribe(), bytes(1 + (1 << 20))], EXHAUSTED, "1048576"),
        ([subscribe(split=7)], INVALID, "split 7"),
        ([subscribe(batch_size=0)], INVALID, "1 to 131072"),
        ([subscribe(batch_size=131_073)], INVALID, "1 to 131072"),
        ([subscribe(sites=[2])], INVALID, "sites are 0 to 1"),
        ([subscribe(sites=[1, 1])], INVALID, "twice"),
        ([subscribe(world_size=0)], INVALID, "1 to 4096"),
        ([subscribe(world_size=4097)], INVALID, "1 to 4096"),
        ([subscribe(rank=1)], INVALID, "rank 1"),
        ([subscribe(world_size=2)], INVALID, "Ranks need a start"),
        ([subscribe(world_size=2, start=pb.Position(), may_skip=True)], INVALID, "may not skip"),
        ([subscribe(start=pb.Position(page=1, row=10))], INVALID, "expected identity"),
        ([subscribe(start=pb.Position(page=2**63, row=1), expected=IDENTITY)], INVALID, "not a position"),
        ([subscribe(start=pb.Position(page=5), expected=IDENTITY)], INVALID, "not a position"),
        ([subscribe(start=pb.Position(page=10**9, row=10**10), expected=IDENTITY), credit(1)], NO_PLACE, "no page"),
        ([subscribe(expected=pb.Identity(fingerprint={"é" * 50_000: "1"}))], MISMATCH, "not the stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_stream_gets_a_clear_status_and_disturbs_nobody(endless, connect, requests, code, words):
    bystander = connect(endless.address)
    found = batches(bystander, 1)
    with channel_to(endless.address) as channel:
        refusal = refusal_of(channel, *requests)

    assert refusal.code() == code and words in refusal.details()
    assert numbers(found + batches(bystander, 12)) == list(range(13 * 8))
    assert "Traceback" not in endless.stderr


@pytest.mark.parametrize("method", ["GetActivations", "GetInfo", "GetSequence", "GetStatus"])
def test_a_malformed_call_is_refused(endless, method):
    with channel_to(endless.address) as channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary(f"/activation_client.v2.ActivationService/{method}")(b"\xff\xff", timeout=60)

    assert error.value.code() == INVALID and f"not a {method}Request" in error.value.details()


@pytest.mark.parametrize(("number", "older"), [(1, "client"), (3, "server")])
def test_every_call_of_another_protocol_is_told_which_side_to_upgrade(endless, number, older):
    for method in pb.DESCRIPTOR.services_by_name["ActivationService"].methods:
        with channel_to(endless.address) as channel, pytest.raises(grpc.RpcError) as error:
            channel.unary_unary(f"/activation_client.v{number}.ActivationService/{method.name}")(b"", timeout=60)

        assert error.value.code() == INVALID and f"Upgrade the {older}" in error.value.details()


def test_a_server_that_does_not_know_this_protocol_is_to_be_upgraded(connect):
    older = grpc.server(ThreadPoolExecutor(1))
    client = connect(f"127.0.0.1:{older.add_insecure_port('127.0.0.1:0')}")
    older.start()
    for call in (client.next, lambda: client.info, lambda: client.activations("abc")):
        with pytest.raises(ServerError, match="Upgrade the server"):
            call()
    older.stop(None)


def test_a_sequence_that_does_not_exist_is_named(endless, connect):
    with pytest.raises(RequestError, match="no sequence 5000000000"):
        connect(endless.address).sequence(5 * 10**9)


def test_a_stream_that_never_subscribes_is_ended(spawn):
    server = spawn(serve_impatiently, Numbered())
    with channel_to(server.address) as channel:
        refusal = refusal_of(channel)

    assert refusal.code() == grpc.StatusCode.DEADLINE_EXCEEDED and "No StreamRequest" in refusal.details()


def test_the_257th_trainer_is_refused_until_another_leaves(numbered, connect):
    address = numbered().ready().address
    client = connect(address)
    with channel_to(address) as channel, contextlib.ExitStack() as streams:
        opened = [streams.enter_context(stream(channel, subscribe()))[0] for _ in range(256)]
        for responses in opened:
            first(responses, "started")
        with pytest.raises(RequestError, match="limit of 256 trainers"):
            client.next()
        opened[0].cancel()
        eventually(lambda: len(status(address).trainers) == 255)

        assert numbers(batches(client, 1)) == list(range(8))


def serve_one_trainer(stream):
    methods.MAX_TRAINERS = 1
    serve_numbered(stream)


def test_a_trainer_whose_link_is_cut_at_the_limit_reconnects(spawn, connect):
    with Proxy(spawn(serve_one_trainer, Numbered()).ready().port) as proxy:
        client = connect(proxy.address)
        found = batches(client, 2)
        proxy.cut_unnoticed()

        assert numbers(found + batches(client, 20)) == list(range(22 * 8))


def test_batches_and_rings_have_one_allowance_for_all_trainers(numbered):
    # Rows of 32 KiB. Nobody gives credit, so none of this memory is touched.
    gib = 32_768
    server = numbered(d_model=8192).ready()
    with channel_to(server.address) as channel:
        too_large = refusal_of(channel, subscribe(batch_size=2 * gib + 1))
        with (
            stream(channel, subscribe(batch_size=2 * gib, wants_ring=True)) as (one, _),
            stream(channel, subscribe(batch_size=gib, sites=[0], wants_ring=True)) as (other, _),
        ):
            rings = [first(responses, "started").HasField("ring") for responses in (one, other)]
            too_many = refusal_of(channel, subscribe(batch_size=gib + 1))

    assert too_large.code() == INVALID and f"limit is {2 << 30}" in too_large.details()
    assert too_many.code() == EXHAUSTED and f"limit is {4 << 30}" in too_many.details()
    assert sum(rings) <= 1 and "the memory for rings is used up" in server.stderr


def test_a_call_replaces_the_one_with_its_client_id_and_gets_its_memory(numbered):
    half = {"batch_size": 65_536}  # Of the allowance.
    with (
        channel_to(numbered(d_model=8192).ready().address) as channel,
        stream(channel, subscribe(name="no id", **half)) as (other, _),
        stream(channel, subscribe(name="a", client_id=b"a", **half)) as (earlier, _),
    ):
        first(other, "started"), first(earlier, "started")
        with stream(channel, subscribe(name="a", client_id=b"a", **half)) as (later, _):
            first(later, "started")
            with pytest.raises(grpc.RpcError, match="has replaced this one"):
                list(earlier)

            assert refusal_of(channel, subscribe(name="a", client_id=b"b")).code() == EXHAUSTED


def test_a_stock_stub_gets_exactly_the_batches_it_gave_credit_for(endless):
    requests = [subscribe(start=pb.Position(), batch_size=5), credit(2), credit(1)]
    with channel_to(endless.address) as channel:
        responses = list(ActivationServiceStub(channel).Stream(iter(requests), timeout=90))

    kinds = [response.WhichOneof("kind") for response in responses if not response.HasField("waiting")]
    assert kinds == ["started", *["header", "chunk"] * 3]
    assert b"".join(response.chunk for response in responses) == values(range(15)).view(torch.uint8).numpy().tobytes()
