"""The direct carrier: payloads on a socket of their own, through the data port."""

import contextlib
import re
import socket
import threading

import grpc
import psutil
import pytest
import torch

from activation_client.core import wire
from activation_client.stream import carriers
from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.options import ClusterOptions
from activation_server.commands.status_screen import screen
from activation_server.transport import data_port
from activation_server.transport.access import Access
from tests.cluster.numbered import NumberedShard, in_order, serve_front
from tests.numbered import Numbered, numbers, serve_numbered, values
from tests.proxy import Proxy
from tests.rpc.calls import channel_to, credit, first, status, stream, subscribe, trainer
from tests.rpc.test_access import write_certificate
from tests.servers import Process, eventually
from tests.streams import batches

D_MODEL, BATCH_SIZE = 256, 64
BATCH_BYTES = BATCH_SIZE * 2 * D_MODEL * 2
ATTACHED = pb.StreamRequest(direct_attached=pb.DirectAttached())


def data_port_of(server):
    return int(re.search(r"The data port is \S+:(\d+)\.", server.ready().stderr)[1])


def listening_ports(server):
    return {each.laddr.port for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    rows = Numbered(d_model=D_MODEL, batch_size=BATCH_SIZE, step_rows=1000, window_rows=4000, data_port=0)
    process = Process(tmp_path_factory.mktemp("direct") / "server", rows, target=serve_numbered)
    yield process.ready()
    process.kill()


@pytest.fixture
def remote(server, connect):
    """Makes a client of `server` that has no ring."""
    return lambda **options: connect(server.address, shared_memory=False, **options)


@pytest.fixture
def divert(monkeypatch):
    """`divert(port)` leads this process's direct sockets there."""
    attach = carriers.attach_direct

    def divert(port):
        def attach_there(offer, host):
            return attach(pb.DirectOffer(port=port, secret=offer.secret, reply=offer.reply), host)

        monkeypatch.setattr(carriers, "attach_direct", attach_there)

    return divert


@contextlib.contextmanager
def offered(server, **fields):
    """A call's offer, its responses, and a way to send more."""
    request = subscribe(start=pb.Position(), wants_direct=True, **fields)
    with channel_to(server.address) as channel, stream(channel, request) as (responses, send):
        yield first(responses, "started").direct, responses, send


def knock(port, secret):
    link = socket.create_connection(("127.0.0.1", port), timeout=60)
    link.sendall(secret)
    return link


def read(link, size):
    """Fewer bytes if the server closes it."""
    data = b""
    while len(data) < size and (more := link.recv(size - len(data))):
        data += more
    return data


def answer_to(port, secret):
    with knock(port, secret) as link:
        return read(link, 16)


@pytest.mark.parametrize("direct", [True, False])
def test_payloads_leave_the_grpc_stream_unless_the_trainer_refuses(server, connect, direct):
    with Proxy(server.port) as proxy:
        client = connect(proxy.address, name=str(direct), shared_memory=False, direct=direct)

        assert numbers(batches(client, 40)) == list(range(40 * BATCH_SIZE))
        assert trainer(server.address, str(direct)).direct == direct
        assert (proxy.bytes_down < 10 * BATCH_BYTES) == direct


def test_picked_sites_and_ranks_get_their_own_part(remote):
    acts = remote(sites=[1], rank=1, world_size=2, batch_size=700, dtype=torch.bfloat16).next()

    assert torch.equal(acts, values(range(700, 1400), [1], D_MODEL))


@pytest.mark.skipif(not wire.HAS_RINGS, reason="rings are for Linux")
def test_the_ring_comes_first(server, connect):
    (client := connect(server.address, name="near")).next()
    line = trainer(server.address, "near")
    client.close()

    assert line.shared_memory and not line.direct


def test_without_the_flag_no_port_is_opened_and_without_asking_none_is_offered(server, endless):
    assert listening_ports(endless) == {endless.port}
    assert listening_ports(server) == {server.port, data_port_of(server)}
    with channel_to(server.address) as channel, stream(channel, subscribe(), credit(1)) as (responses, _):
        assert not first(responses, "started").HasField("direct") and first(responses, "chunk")


def test_a_secret_works_once_and_only_while_it_is_on_offer(server):
    with offered(server) as (offer, responses, send):
        assert answer_to(offer.port, bytes(32)) == b""
        with knock(offer.port, offer.secret[:5]) as link:
            link.sendall(offer.secret[5:])
            assert read(link, 16) == offer.reply
            assert answer_to(offer.port, offer.secret) == b""
            send(ATTACHED)
            send(credit(1))
            payload = read(link, first(responses, "header").payload_bytes)
        assert payload == values(range(BATCH_SIZE), d_model=D_MODEL).view(torch.uint8).numpy().tobytes()

    with offered(server) as (offer, responses, send):
        send(credit(1))
        assert first(responses, "chunk") and answer_to(offer.port, offer.secret) == b""

    with offered(server) as (offer, responses, send), pytest.raises(grpc.RpcError) as error:
        send(ATTACHED)
        list(responses)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT and answer_to(offer.port, offer.secret) == b""


def serve_impatiently(rows):
    data_port.SECRET_SECONDS = 0.2
    serve_numbered(rows)


def test_a_silent_connection_is_closed(spawn):
    assert answer_to(data_port_of(spawn(serve_impatiently, Numbered(data_port=0))), b"") == b""


def test_silent_connections_are_bounded_and_keep_no_trainer_out(server, remote):
    process, port = psutil.Process(server.pid), data_port_of(server)
    files, threads = process.num_fds(), process.num_threads()
    with contextlib.ExitStack() as stack:
        for _ in range(3 * data_port.MAX_UNPROVEN):
            stack.enter_context(knock(port, b""))
        (client := remote(name="among strangers")).next()

        assert trainer(server.address, "among strangers").direct
        assert process.num_fds() < files + data_port.MAX_UNPROVEN + 10 and process.num_threads() < threads + 10
        client.close()


def test_trainers_that_do_not_read_hold_up_no_other_and_leave_no_thread(server, remote):
    process, stalled = psutil.Process(server.pid), 40  # More than a default pool of threads.
    with contextlib.ExitStack() as links, contextlib.ExitStack() as calls:
        for _ in range(stalled):
            offer, responses, send = calls.enter_context(offered(server, batch_size=3000))
            link = links.enter_context(knock(offer.port, offer.secret))
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            assert read(link, 16) == offer.reply
            send(ATTACHED)
            send(credit(3))
            first(responses, "header")
        with remote() as client:
            assert numbers(batches(client, 20)) == list(range(20 * BATCH_SIZE))
        threads = process.num_threads()
        calls.close()

        eventually(lambda: process.num_threads() <= threads - stalled)


@pytest.mark.parametrize("there", ["nothing", "silence", "another program"])
def test_a_trainer_that_cannot_reach_the_port_gets_chunks(server, endless, remote, divert, monkeypatch, caplog, there):
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if there == "silence":
            monkeypatch.setattr(carriers, "CONNECT_SECONDS", 0.1)
            other.listen()
        divert(endless.port if there == "another program" else other.getsockname()[1])
        client = remote(name=there)

        assert numbers(batches(client, 3)) == list(range(3 * BATCH_SIZE))
    assert not trainer(server.address, there).direct and "cannot be reached" in caplog.text
    assert f"Trainer {there!r} gets batches over gRPC, because it did not reach port" in server.stderr
    client.close()


@pytest.mark.parametrize("fault", ["cut_at", "stall_at"])
def test_a_socket_that_fails_inside_a_batch_is_replaced(server, remote, divert, monkeypatch, fault):
    monkeypatch.setattr(carriers, "STALL_SECONDS", 1.0)
    with Proxy(data_port_of(server)) as proxy:
        setattr(proxy, fault, 5.5 * BATCH_BYTES)
        divert(proxy.port)
        client = remote(name=fault)

        assert numbers(batches(client, 20)) == list(range(20 * BATCH_SIZE))
        assert getattr(proxy, fault) is None and trainer(server.address, fault).direct
        client.close()


def test_sockets_that_never_carry_a_batch_are_given_up(server, remote, monkeypatch, caplog):
    attach = carriers.attach_direct

    def attach_and_cut(offer, host):
        (direct := attach(offer, host)).cancel()
        return direct

    monkeypatch.setattr(carriers, "attach_direct", attach_and_cut)

    assert numbers(batches(remote(), 3)) == list(range(3 * BATCH_SIZE)) and "keep failing" in caplog.text


def test_closing_a_client_ends_a_stalled_read(server, remote, divert):
    before = set(threading.enumerate())
    with Proxy(data_port_of(server)) as proxy:
        proxy.stall_at = 2.5 * BATCH_BYTES
        divert(proxy.port)
        (client := remote()).next()
        eventually(lambda: proxy.stall_at is None)
        client.close()

        assert "activation-client" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_each_shard_sends_on_its_own_port(spawn, connect, tmp_path):
    lengths = (333, 210)
    shards = [
        spawn(serve_numbered, NumberedShard(n_rows=rows, shard=shard, shards=2, data_port=0))
        for shard, rows in enumerate(lengths)
    ]
    (tmp_path / "addresses").write_text(" ".join(f":{shard.port}" for shard in shards))
    client = connect(spawn(serve_front, tmp_path / "addresses").address, batch_size=25, shared_memory=False)
    found = batches(client, 1)

    assert [status(shard.address).trainers[0].direct for shard in shards] == [True, True]
    assert numbers(found + batches(client)) == in_order(*lengths)[:525]
    for asked, given in [(None, None), (0, 0), (7000, 7003)]:
        assert ClusterOptions().access_of(3, Access(data_port=asked), None).data_port == given


def test_the_flag_opens_the_port_but_not_with_tls_or_if_it_is_taken(server, serve, connect, tmp_path):
    certificate, key = write_certificate(tmp_path / "own")
    encrypted = serve("--data-port", 0, "--tls-cert", certificate, "--tls-key", key)
    second = serve("--data-port", data_port_of(server))

    assert len(connect(f"localhost:{encrypted.port}", tls=certificate, shared_memory=False).next()) == 8
    assert listening_ports(encrypted) == {encrypted.port} and "--data-port is not opened" in encrypted.stderr
    assert second.wait() == 1 and "another --data-port" in second.stderr and "Traceback" not in second.stderr


@pytest.mark.parametrize(
    ("line", "advises"),
    [
        ({"bottleneck": "wire"}, True),
        ({"bottleneck": "wire", "direct": True}, False),
        ({"bottleneck": "trainer"}, False),
    ],
)
def test_the_status_recommends_it_to_trainers_that_grpc_limits(line, advises):
    shown = "\n".join(screen(pb.GetStatusResponse(state="serving", models=["model"], trainers=[line])))

    assert ("--data-port" in shown) == advises and shown.endswith("direct") == ("direct" in line)
