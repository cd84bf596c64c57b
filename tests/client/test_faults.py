"""Servers that stop, hang or vanish, and links that fail."""

import contextlib
import signal
import time

import pytest

from activation_client import ServerError, StreamTimeoutError
from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub
from tests.numbered import numbers
from tests.proxy import Proxy
from tests.rpc.calls import SERVING, channel_to, health, status
from tests.servers import eventually
from tests.sharing.trainers import print_rows, printed_rows
from tests.streams import batches, rows_of


def read_until_timeout(client):
    """The row numbers that still came, and the error's message."""
    found = []
    with pytest.raises(StreamTimeoutError) as error:
        for _ in range(1000):
            found.append(client.next_batch())
    return numbers(found), str(error.value)


def read_patiently(client, count):
    """Row numbers. A short timeout may pass on a loaded machine too, and loses nothing."""
    found = []
    while len(found) < count:
        with contextlib.suppress(StreamTimeoutError):
            found.append(client.next_batch())
    return numbers(found)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_command_cleanly_and_its_trainer_goes_on_with_the_next(serve, connect, number):
    server = serve()
    port, client = server.port, connect(server.address)
    found = batches(client, 2)
    server.signal(number)

    assert server.wait() == 0 and "Traceback" not in server.stderr
    serve(port=port)
    assert len(set(rows_of(found + batches(client)))) == client.state_dict()["rows"] == 512


@pytest.mark.parametrize(
    ("number", "stuck_at"), [(signal.SIGTERM, "loading"), (signal.SIGINT, "loading"), (signal.SIGTERM, 0)]
)
def test_a_signal_stops_a_server_whose_worker_is_stuck(numbered, connect, background, tmp_path, number, stuck_at):
    server = numbered(gate=tmp_path / "never", gate_at=stuck_at)
    background(connect(server.address).next)
    if stuck_at == "loading":
        eventually(lambda: status(server.address).state == "loading the weights")
    else:
        eventually(lambda: status(server.address).trainers)
    server.signal(number)

    assert server.wait() == 0 and "Traceback" not in server.stderr


def test_a_signal_stops_a_server_cleanly_in_the_middle_of_many_writes(numbered, connect, background):
    server = numbered(d_model=512, step_rows=100, min_trainers=24)
    for number in range(24):
        background(list, map(len, connect(server.address, batch_size=100, shared_memory=bool(number % 2))))
    eventually(lambda: status(server.address).sent_rows > 24 * 1000)
    server.signal(signal.SIGTERM)

    assert server.wait() == 0 and "Traceback" not in server.stderr


def test_a_slow_trace_delays_neither_batches_nor_stopping(numbered, connect, background, tmp_path):
    server = numbered(gate=tmp_path / "never", gate_at="tracing", d_model=2048).ready()
    for _ in range(40):
        background(connect(server.address, timeout=5).sequence, 0)
    eventually(lambda: server.stdout.count("tracing") >= 5)

    assert numbers(batches(connect(server.address, batch_size=256), 2)) == list(range(512))
    server.signal(signal.SIGTERM)
    assert server.wait() == 0


def test_a_signal_stops_a_server_that_is_blocked_writing_to_a_dead_link(numbered, connect):
    server = numbered(d_model=2048, step_rows=256).ready()
    with Proxy(server.port) as proxy:
        client = connect(proxy.address, batch_size=1024, shared_memory=False)
        client.next()
        proxy.flowing.clear()
        time.sleep(0.5)  # For the sockets' buffers to fill.
        server.signal(signal.SIGTERM)

        assert server.wait() == 0 and "Traceback" not in server.stderr


def test_a_library_that_exits_during_loading_stops_the_server(numbered):
    server = numbered(exits_while_loading=True)

    assert server.wait() == 1 and "a library gave up" in server.stderr


def test_a_trainer_that_waits_for_loading_gets_the_error_that_ends_it(
    numbered, connect, background, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("activation_client.core.reminder.FIRST_SECONDS", 0.0)
    monkeypatch.setattr("activation_client.core.reminder.EVERY_SECONDS", 0.0)
    server = numbered(gate=tmp_path / "gate", exits_while_loading=True)
    waiting = background(connect(server.address).next)
    eventually(lambda: "loading the weights" in caplog.text)
    (tmp_path / "gate").touch()

    with pytest.raises(ServerError, match=r"The server has stopped: .*a library gave up"):
        waiting.result()
    assert server.wait() == 1


@pytest.mark.parametrize("method", ["GetInfo", "GetSequence", "GetActivations"])
def test_a_call_to_a_server_that_is_loading_is_told_that_all_is_well(numbered, tmp_path, method):
    with channel_to(numbered(gate=tmp_path / "gate").address) as channel:
        response = getattr(ActivationServiceStub(channel), method)(getattr(pb, f"{method}Request")(), timeout=60)
        [response] = response if method == "GetActivations" else [response]

    assert response.waiting.healthy and "starting" in response.waiting.reason


def test_a_frozen_server_gives_a_typed_error_and_nothing_is_lost(numbered, connect):
    server = numbered().ready()
    client = connect(server.address, timeout=2)
    rows = read_patiently(client, 2)
    server.signal(signal.SIGSTOP)
    rows += read_until_timeout(client)[0]
    with pytest.raises(StreamTimeoutError):
        _ = connect(server.address, timeout=0.5).info
    server.signal(signal.SIGCONT)
    rows += read_patiently(client, 20)

    assert rows == list(range(len(rows)))


def test_a_pulled_cable_gives_a_typed_error_and_nothing_is_lost(endless, connect):
    with Proxy(endless.port) as proxy:
        client = connect(proxy.address, timeout=2, shared_memory=False)
        rows = read_patiently(client, 2)
        proxy.flowing.clear()
        more, message = read_until_timeout(client)
        proxy.flowing.set()
        rows += more + read_patiently(client, 20)

    assert rows == list(range(len(rows))) and proxy.address in message


def test_a_silent_stream_is_opened_again(numbered, connect, background, monkeypatch):
    monkeypatch.setattr("activation_client.stream.prefetch._SILENT_SECONDS", 0.5)
    server = numbered().ready()
    client = connect(server.address)
    found = batches(client, 1)
    server.signal(signal.SIGSTOP)
    reading = background(batches, client, 30)
    time.sleep(1.5)
    server.signal(signal.SIGCONT)

    assert numbers(found + reading.result()) == list(range(31 * 8))
    assert server.stderr.count("has connected") >= 2


def test_connections_reset_in_the_middle_of_batches_lose_nothing(numbered, connect):
    server = numbered(d_model=512, step_rows=100).ready()
    with Proxy(server.port) as proxy:
        client, found = connect(proxy.address, batch_size=100, shared_memory=False), []
        for _ in range(4):
            proxy.cut_at = proxy.bytes_down + 500_000
            while proxy.cut_at:
                found.append(client.next_batch())
        found += batches(client, 10)

    assert numbers(found) == list(range(100 * len(found))) and server.stderr.count("has connected") == 5


def test_only_a_stall_times_out_and_not_a_slow_stream(numbered, connect, tmp_path):
    server = numbered(step_rows=8, step_seconds=0.2, gate=tmp_path / "never", gate_at=8 * 15).ready()
    rows, message = read_until_timeout(connect(server.address, timeout=1.5))

    assert rows == list(range(8 * 15)) and "1.5 s" in message


@pytest.mark.parametrize(
    ("phase", "words"), [("loading", "loading the weights"), ("filling", "filling the buffer, 50%")]
)
def test_a_wait_longer_than_the_timeout_is_explained_and_survived(
    numbered, connect, background, tmp_path, caplog, monkeypatch, phase, words
):
    monkeypatch.setattr("activation_client.core.reminder.FIRST_SECONDS", 2.5)
    server = numbered(gate=tmp_path / "gate", gate_at=phase)
    reading = background(batches, connect(server.address, timeout=2), 1)
    eventually(lambda: words in caplog.text or reading.done())
    (tmp_path / "gate").touch()

    assert numbers(reading.result()) == list(range(8)) and server.stderr.count("has connected") == 1


def test_a_trainer_goes_on_by_itself_after_many_failed_attempts(numbered, connect, background):
    server = numbered()
    port, client = server.port, connect(server.address)
    found = batches(client, 3)
    server.kill()
    reading = background(batches, client, 30)
    time.sleep(1)
    numbered(port=port)

    assert numbers(found + reading.result()) == list(range(33 * 8))


def test_trainers_killed_one_after_another_leave_nothing_behind(numbered, connect, spawn):
    server = numbered(d_model=512, step_rows=100, counts_pieces=True).ready()
    for number in range(40):  # asyncio's own pool has at most 32 threads.
        options = {"batch_size": 600, "shared_memory": bool(number % 2)}
        victim = spawn(print_rows, (server.address, options))
        eventually(lambda victim=victim: printed_rows(victim))
        victim.kill()
    eventually(lambda: not status(server.address).trainers)
    eventually(lambda: not status(server.address).dropped["pieces"], 10)

    assert health(server.address) == SERVING and "Traceback" not in server.stderr
    assert numbers(batches(connect(server.address), 2)) == list(range(16))
