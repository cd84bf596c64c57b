"""Trainers behind a relay, before each kind of upstream."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from activation_client import (
    AuthenticationError,
    EndOfStream,
    RequestError,
    ServerError,
    StateMismatchError,
    StreamTimeoutError,
)
from activation_client.core.state import State
from activation_client.stream.shard_order import ShardOrder
from activation_client.v1 import activations_pb2 as pb
from activation_server.rpc import session
from tests.cluster.numbered import in_order
from tests.cluster.test_reading import Service
from tests.numbered import Numbered, numbers, serve_numbered
from tests.proxy import Proxy
from tests.rpc.calls import status
from tests.rpc.test_access import write_certificate
from tests.servers import eventually, times_out_saying
from tests.sharing.test_schedule import STEP, TICK, World
from tests.streams import batches, rows_of

RECORDING = Path(__file__).parents[1] / "recording" / "format-1"


@pytest.fixture
def relay(launch):
    """Starts a relay. It does not wait for it."""
    return lambda address, *flags, **options: launch("relay", address, "--port", 0, *flags, **options)


def moved(state, **place):
    loaded = State.from_dict(state)
    return State("train", pb.Position(**place), loaded.identity).to_dict()


def resumed(client, state):
    client.load_state_dict(json.loads(json.dumps(state)))
    return client


def serve_as_if_remote(stream):
    session.HAS_RINGS = False
    serve_numbered(stream)


def test_rows_cross_the_link_once_and_the_last_reach_smaller_batches(spawn, relay, connect, background):
    server = spawn(serve_as_if_remote, Numbered(n_rows=103, d_model=4096, batch_size=16)).ready()
    with Proxy(server.port) as link:
        first = relay(link.address, "--min-trainers", 3).ready()
        second = relay(first.address, "--batch-size", 5).ready()
        early = background(batches, connect(first.address, batch_size=1))
        eventually(lambda: any("1 of min_trainers = 3" in line.waiting for line in status(first.address).trainers))
        assert not status(server.address).trainers
        others = [connect(first.address, batch_size=10, shared_memory=False), connect(second.address)]
        reading = [early, *(background(batches, client) for client in others)]

        assert [numbers(each.result(90)) for each in reading] == [list(range(rows)) for rows in (103, 100, 100)]
        assert 103 * 16384 < link.bytes_down < 1.2 * 103 * 16384


def test_only_passes_with_trainers_are_the_upstreams_trainers(endless, relay, connect):
    address = relay(endless.address, "--window-bytes", 20_000).ready().address
    assert not status(address).passes
    client = connect(address)
    found = batches(client, 3)
    assert [line.name.split()[0] for line in status(endless.address).trainers] == ["relay"]
    client.close()
    eventually(lambda: not status(endless.address).trainers)

    found += batches(resumed(connect(address), client.state_dict()), 50)
    assert numbers(found) == list(range(53 * 8)) and len(status(address).passes) == 1


def test_a_pass_that_waits_or_is_refused_holds_up_no_other(numbered, relay, connect, background):
    server = numbered(n_rows=10**6, max_passes=3).ready()
    with Proxy(server.port) as link:
        address = relay(link.address, "--window-bytes", 4000).ready().address
        reader = connect(address)
        found = batches(reader, 2)
        with pytest.raises(StateMismatchError, match="There is no page 200000"):
            resumed(connect(address), moved(reader.state_dict(), page=200_000, row=2 * 10**6)).next()
        far = resumed(connect(address, name="far"), moved(reader.state_dict(), page=50_000, row=500_000))
        assert numbers(batches(far, 1)) == list(range(500_000, 500_008))
        silenced = link.silence_latest()
        rest = background(batches, far, 100)
        eventually(lambda: any(line.waiting for line in status(address).trainers if line.name == "far"))

        assert numbers(found + batches(reader, 100)) == list(range(102 * 8)) and not rest.done()
        silenced.set()
        assert numbers(rest.result(90)) == list(range(500_008, 500_808))


def test_either_end_may_be_killed_and_another_stream_is_an_error(
    numbered, relay, connect, background, tmp_path, monkeypatch, caplog
):
    gate, flags = tmp_path / "gate", ("--window-bytes", 2000)
    server = numbered()
    port, upstream = server.port, server.address
    server.kill()
    first = relay(upstream, *flags)
    client = connect(first.address)
    eventually(lambda: "cannot be reached" in status(first.address).state)
    times_out_saying(connect(first.address, timeout=0.5).next, f"the upstream {upstream}: the server cannot be reached")
    server = numbered(port=port, gate=gate)
    eventually(lambda: "loading the weights" in status(first.address).state)
    gate.touch()
    found = batches(client, 5)

    first.kill()
    second = relay(upstream, *flags, "--port", first.port).ready()
    found += batches(client, 20)
    server.kill()
    server = numbered(port=port, factor=2.0)
    with pytest.raises(StateMismatchError, match=r"the factors were .* restart the relay"):
        while True:
            found.append(client.next_batch())
    with pytest.raises(StateMismatchError, match="restart the relay"):
        connect(second.address).sequence(0)
    assert second.stderr.count("A pass cannot go on") < 5  # Not again and again for the trainer that has paused.

    server.kill()
    gate.unlink()
    server = numbered(port=port, gate=gate, exits_while_loading=True)
    monkeypatch.setattr("activation_client.core.reminder.FIRST_SECONDS", 0.0)
    monkeypatch.setattr("activation_client.core.reminder.EVERY_SECONDS", 0.0)
    failing = background(connect(second.address).next)
    eventually(lambda: "loading the weights" in caplog.text)
    gate.touch()
    with pytest.raises(ServerError, match=f"the upstream {upstream}: .*a library gave up"):
        failing.result(90)

    for n_rows in (800, 880):  # The end that the relay has seen is not the end for good.
        server.kill()
        server = numbered(port=port, n_rows=n_rows)
        found += batches(client := resumed(connect(second.address), client.state_dict()))
        assert numbers(found) == list(range(n_rows))


def test_a_new_trainer_gets_no_old_window_once_the_upstream_has_another_config(serve, relay, connect):
    base = {"validation_rows": 16, "epochs": 2, "window_bytes": "1MiB"}
    server = serve(**base).ready()
    port, address = server.port, relay(server.address).ready().address
    two_epochs = rows_of(batches(connect(address)))

    for change in ({"seed": 1}, {"hook_point": "blocks.1.hook_resid_pre"}, {"epochs": 1}):
        server.kill()
        server = serve(port=port, **base | change)
        for options in ({"start": "beginning"}, {"start": "live"}, {"split": "validation"}):
            client = connect(address, **options)
            for call in (client.next, lambda client=client: client.info):
                with pytest.raises(StateMismatchError, match="restart the relay"):
                    call()

    server.kill()
    serve(port=port, **base | {"epochs": 3})
    client = connect(address)
    found = rows_of(batches(client))
    assert client.info.config["epochs"] == 3 and 2 * len(found) == 3 * len(two_epochs)
    assert found[: len(two_epochs)] == two_epochs


def test_trainers_hear_the_upstreams_reason_and_time_out_only_if_it_is_down(numbered, relay, connect, background):
    server = numbered(min_trainers=2).ready()
    address = relay(server.address).ready().address
    reading = background(connect(address, timeout=1.5).next)
    eventually(lambda: any("1 of min_trainers = 2" in line.waiting for line in status(address).trainers))
    with pytest.raises(TimeoutError):
        reading.result(1.7)
    assert not reading.done()
    server.kill()

    with pytest.raises(StreamTimeoutError, match=f"the upstream {server.address}: the server cannot be reached"):
        reading.result(90)


def test_states_go_to_and_fro_before_shards_with_true_row_counts(spawn, relay, connect, tmp_path):
    lengths = (333, 47, 210)
    shards = Service(spawn, tmp_path / "addresses", lengths, {"window_rows": 40, "max_passes": 3})
    address = relay(shards.address, "--window-bytes", 2000).ready().address
    found, state = [], None
    for turn in range(6):
        with connect(address if turn % 2 else shards.address, batch_size=1 if turn == 5 else 19) as client:
            found += batches(resumed(client, state) if state else client, None if turn == 5 else 5)
            state = client.state_dict()
        assert state["position"]["row"] == len(numbers(found))

    assert numbers(found) == in_order(*lengths)
    assert connect(address).sequence(3 * 300).token_ids == [300]
    with pytest.raises(RequestError, match="There is no sequence 901"):
        connect(address).sequence(3 * 300 + 1)


def test_rows_are_counted_truly_where_only_some_shards_took_the_guessed_counts():
    order = ShardOrder([50, 50], knows_row=True)
    for shard, row in enumerate((50, 30)):
        order.add(shard, pb.Offer(runs=[pb.Offer.Run(start=pb.Position(page=shard, row=row), rows=10)]))

    assert order.next(4).rows == 4 and order.position.row == 104


@pytest.mark.parametrize(("link_share", "passes"), [(0.1, 2), (0.8, 1)])
def test_a_slow_trainer_gets_its_own_pass_only_while_the_link_has_room(link_share, passes):
    """Steps take no time, because their rows were fetched ahead. The slow trainer reads a step's rows in four ticks."""
    world = World(reads_link=True)
    finish_step, seconds = world.schedule.finish_step, link_share * 4 * TICK
    world.schedule.finish_step = lambda pass_, runs, rows, now: finish_step(
        pass_, runs, rows, pass_.stepped_at, seconds
    )

    fast, slow = world.train({world.join(0): 1, world.join(0): 4}, seconds=20)

    assert len(world.schedule.passes) == passes and slow > 10 * STEP
    assert passes == 2 or fast - slow <= world.window + STEP


def test_a_replay_is_passed_on_with_its_reshuffles_by_a_relay_that_imports_no_model_library(launch, connect):
    replay = launch("serve", "--replay", RECORDING, "--epochs", 3, "--port", 0).ready()
    direct = connect(replay.address, batch_size=1)
    expected, states = [], []
    with contextlib.suppress(EndOfStream):
        while True:
            expected += rows_of([direct.next_batch()])
            states.append(direct.state_dict())
    command = [sys.executable, "-X", "importtime", "-m", "activation_server", "relay", replay.address, "--port", "0"]
    with (
        tempfile.TemporaryFile("w+") as imports,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=imports, text=True) as process,
    ):
        try:
            address = process.stdout.readline().split()[-1]
            late = len(expected) * 2 // 3 + 3
            client = resumed(connect(address, batch_size=1), states[late - 1])
            assert rows_of(batches(client)) == expected[late:]
            assert client.state_dict() == states[-1]
            assert rows_of(batches(connect(address, batch_size=1))) == expected
            held_out = [batches(connect(each, split="validation", batch_size=1)) for each in (address, replay.address)]
            assert rows_of(held_out[0]) == rows_of(held_out[1]) != []
            foreign = states[late]["position"] | {"page": states[late]["position"]["page"] ^ 1 << 30}
            with pytest.raises(StateMismatchError, match="another recording"):
                resumed(connect(address), moved(states[late], **foreign)).next()
            with pytest.raises(RequestError, match="has no models"):
                client.activations("abc")
            with pytest.raises(ServerError, match="format 1"):
                client.sequence(0)
        finally:
            process.kill()
        imports.seek(0)
        packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}
    assert "grpc" in packages and not packages & {"transformers", "datasets"}


def test_a_slow_lookup_holds_up_neither_batches_nor_other_lookups(numbered, relay, connect, background, tmp_path):
    server = numbered(gate=tmp_path / "gate", gate_at="tracing").ready()
    address = relay(server.address).ready().address
    traced = background(connect(address).sequence, 7)
    eventually(lambda: "tracing" in server.stdout)

    with pytest.raises(RequestError, match="has no models"):
        connect(address).activations("abc")
    assert numbers(batches(connect(address), 2)) == list(range(16)) and not traced.done()
    (tmp_path / "gate").touch()
    assert traced.result(90).token_ids == [7]


def test_each_end_has_its_own_token_and_certificate(launch, relay, connect, tmp_path):
    (far, far_key), (near, near_key) = write_certificate(tmp_path / "far"), write_certificate(tmp_path / "near")
    arguments = ("serve", "--replay", RECORDING, "--port", 0, "--tls-cert", far, "--tls-key", far_key)
    upstream = f"localhost:{launch(*arguments, environment={'ACTIVATION_TOKEN': 'far'}).ready().port}"
    both = {"ACTIVATION_TOKEN": "near", "ACTIVATION_UPSTREAM_TOKEN": "far"}
    good = relay(upstream, "--upstream-tls", far, "--tls-cert", near, "--tls-key", near_key, environment=both)
    same = relay(upstream, "--upstream-tls", far, environment={"ACTIVATION_TOKEN": "far"})
    refused = {
        "ACTIVATION_UPSTREAM_TOKEN": relay(upstream, "--upstream-tls", far, environment={"ACTIVATION_TOKEN": "near"}),
        "PEM file as --upstream-tls": relay(upstream, "--upstream-tls", near, environment=both),
        "the relay's own address": relay(upstream, "--port", upstream.partition(":")[2]),
        "must be HOST:PORT": relay("localhost"),
    }

    assert len(connect(f"localhost:{good.ready().port}", token="near", tls=near).next()) and same.ready()
    with pytest.raises(AuthenticationError):
        connect(f"localhost:{good.port}", token="far", tls=near).next()
    for words, process in refused.items():
        assert process.wait() == 1 and words in process.stderr
