"""Payloads as chunks over gRPC, and through a ring of shared memory."""

import contextlib
import os
import re
import resource
import socket
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from activation_client.core import wire
from activation_client.core.layout import RowLayout, to_bits
from activation_client.stream import carriers
from activation_client.v1 import activations_pb2 as pb
from activation_server.stream.rows import Rows
from activation_server.transport import carriers as sending
from examples.grpc_client import read_batches
from tests.numbered import Numbered, labels_of, numbers, serve_numbered, values
from tests.proxy import Proxy
from tests.rpc.calls import channel_to, credit, first, status, stream, subscribe, trainer
from tests.servers import eventually
from tests.sharing.trainers import print_rows, printed_rows
from tests.streams import batches

needs_rings = pytest.mark.skipif(not wire.HAS_RINGS, reason="rings are for Linux")
FIRST_PAYLOAD = values(range(8)).view(torch.uint8).numpy().tobytes()


def rings_in(pid):
    """How many mappings and descriptors of rings the process has."""
    links = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    return "\n".join([Path(f"/proc/{pid}/maps").read_text(), *links]).count("activation-ring")


@pytest.mark.parametrize("shared_memory", [pytest.param(True, marks=needs_rings), False])
def test_gemma_sized_batches_arrive_whole(numbered, connect, shared_memory):
    server = numbered(d_model=2304, batch_size=4096, step_rows=1500, window_rows=4096)
    with Proxy(server.port) as proxy:
        client = connect(proxy.address, name="gemma", dtype=torch.bfloat16, shared_memory=shared_memory)
        found = batches(client, 4)  # More than the ring's three slots.

        assert found[0].acts.nbytes == 37_748_736 and numbers(found) == list(range(4 * 4096))
        assert found[0].token_ids[0] == 255_999
        assert trainer(server.address, "gemma").shared_memory == shared_memory
        assert (proxy.bytes_down < 37_748_736) == shared_memory


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_is_reused_only_when_no_view_of_a_batch_is_left(endless, connect, dtype):
    client, kept, addresses = connect(endless.address, dtype=dtype), [], set()
    for number in range(60):
        acts = client.next().neg_()
        addresses.add(acts.data_ptr())
        if number % 10 == 0:
            kept.append(acts[3].detach())
    client.close()

    assert torch.equal(torch.stack(kept), -values(range(3, 480, 80)).to(dtype)) and len(addresses) < 40


def test_the_example_that_uses_only_the_stubs_reads_three_batches(endless):
    with channel_to(endless.address) as channel:
        found = read_batches(channel, 3)

    assert [batch.shape for batch in found] == [(8, 2, 4)] * 3
    assert np.concatenate(found).tobytes() == values(range(24)).float().numpy().tobytes()


@settings(max_examples=150)
@given(
    spans=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 8)), min_size=1, max_size=6),
    sites=st.sampled_from([[], [1], [1, 0]]),
    chunk_bytes=st.integers(1, 200),
)
def test_chunks_are_valid_messages_that_add_up_to_the_rows(spans, sites, chunk_bytes):
    pieces, expected = [], []
    for number, (size, start) in enumerate(spans):
        rows = np.arange(size) + 10 * number
        picked = RowLayout((4, 4)).pick(to_bits(values(rows).flatten(1)), sites)
        whole = Rows(0, 0, labels_of(rows), picked)
        pieces.append(whole[start % size :])
        expected += rows[start % size :].tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "MAX_CHUNK_BYTES", chunk_bytes)
        messages = list(sending.chunks(pieces))

    payloads = [pb.StreamResponse.FromString(message).chunk for message in messages]
    assert b"".join(payloads) == values(expected, sites or [0, 1]).view(torch.uint8).numpy().tobytes()
    assert all(0 < len(payload) <= chunk_bytes for payload in payloads)
    assert [bytes(wire.chunk_payload(message)) for message in messages] == payloads


@needs_rings
def test_a_trainer_that_cannot_reach_the_ring_gets_chunks(numbered, connect, monkeypatch):
    monkeypatch.setattr(wire, "ring_address", lambda socket_id: f"\0on-another-host/{socket_id.hex()}")
    server = numbered()

    assert numbers(batches(connect(server.address, name="remote"), 20)) == list(range(160))
    assert not trainer(server.address, "remote").shared_memory
    assert "Trainer 'remote' gets batches over gRPC and not shared memory: it did not reach" in server.stderr
    eventually(lambda: not rings_in(server.pid))


def serve_with_few_files(stream):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
    serve_numbered(stream)


@needs_rings
def test_256_trainers_that_start_together_keep_their_rings_under_a_limit_of_1024_files(spawn):
    server = spawn(serve_with_few_files, Numbered()).ready()
    with contextlib.ExitStack() as stack:
        request = subscribe(start=pb.Position(), wants_ring=True)
        channels = [stack.enter_context(channel_to(server.address)) for _ in range(256)]
        opened = [stack.enter_context(stream(channel, request)) for channel in channels]
        offers = [first(responses, "started") for responses, _ in opened]  # All are on offer at once.
        assert all(started.HasField("ring") for started in offers)
        for (responses, send), started in zip(opened, offers, strict=True):
            ring = carriers.attach_ring(started.ring, started.prefetch)
            send(pb.StreamRequest(ring_attached=pb.RingAttached()))
            send(credit(1))
            payload = np.zeros(len(FIRST_PAYLOAD), np.uint8)
            list(ring.read(first(responses, "header"), [payload]))
            assert payload.tobytes() == FIRST_PAYLOAD

        assert [each.shared_memory for each in status(server.address).trainers] == [True] * 256


def serve_without_memory_files(stream):
    os.memfd_create = lambda *arguments: os.open("/", os.O_WRONLY)
    serve_numbered(stream)


@needs_rings
def test_a_ring_that_cannot_be_made_is_logged_at_both_ends(spawn, connect, caplog):
    server = spawn(serve_without_memory_files, Numbered())

    assert numbers(batches(connect(server.address), 20)) == list(range(160))
    assert re.search(r"WARNING.*not shared memory: \[Errno", server.stderr) and "shared memory failed" in caplog.text


@needs_rings
def test_the_ring_goes_once_to_the_holder_of_its_secret_and_limits_credit(endless):
    with channel_to(endless.address) as channel, stream(channel, subscribe(wants_ring=True)) as (responses, send):
        started = first(responses, "started")
        offer, slots = started.ring, started.prefetch

        assert carriers.attach_ring(pb.RingOffer(socket_id=offer.socket_id, secret=bytes(32)), slots) is None
        assert carriers.attach_ring(offer, slots) is not None
        assert carriers.attach_ring(offer, slots) is None

        send(pb.StreamRequest(ring_attached=pb.RingAttached()))
        send(credit(slots + 1))
        with pytest.raises(grpc.RpcError) as error:
            list(responses)
        assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@needs_rings
def test_a_trainer_cannot_shrink_the_ring_under_the_server(endless):
    with channel_to(endless.address) as channel, stream(channel, subscribe(wants_ring=True)) as (responses, _):
        offer = first(responses, "started").ring
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.connect("\0activation-server/" + offer.socket_id.hex())
            link.sendall(offer.secret)
            (descriptor,) = socket.recv_fds(link, 1, 1)[1]

    with open(descriptor, "r+b") as memory, pytest.raises(PermissionError):
        memory.truncate(0)


@needs_rings
@pytest.mark.parametrize("victim", ["server", "trainer"])
def test_nothing_of_a_ring_outlives_a_killed_peer(numbered, spawn, victim):
    server = numbered(d_model=1024, batch_size=512, step_rows=100, step_seconds=0.01)
    reader = spawn(print_rows, (server.address, {}))
    eventually(lambda: printed_rows(reader))
    killed, survivor = (server, reader) if victim == "server" else (reader, server)
    assert "/memfd:activation-ring" in Path(f"/proc/{survivor.pid}/maps").read_text()  # It has no file to leave.
    killed.kill()

    eventually(lambda: not rings_in(survivor.pid), 30)
