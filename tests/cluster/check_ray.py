"""Shards on a real Ray. Run by `make test-ray`, where there is no network but loopback."""

import json
import shutil
import signal

import pytest
import torch

from activation_client import AuthenticationError, BufferClient, RequestError, ServerError, StateMismatchError
from benchmarks.isolation import is_isolated
from tests import tiny
from tests.cluster.nodes import Cluster, descendants, is_alive, kill_all, listener
from tests.cluster.support import expected_rows, ragged
from tests.recording.support import ROW_BYTES, contents, manifest_of
from tests.rpc.calls import status
from tests.rpc.test_access import TOKEN, write_certificate
from tests.servers import eventually, write_config
from tests.streams import batches, hidden_states, rows_of

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    if not is_isolated():
        pytest.exit("Ray contacts other hosts, so run these with `make test-ray`.", 1)


@pytest.fixture(scope="module")
def cluster():
    nodes = Cluster()
    try:
        nodes.add("127.0.0.1")
        nodes.add("127.0.0.2")
        yield nodes
    finally:
        nodes.close()


@pytest.fixture
def settings(settings, tmp_path):
    """Outliers leave gaps in the pages, and four whole batches of validation."""
    return settings | ragged(tmp_path, 120) | {"shards": 2, "validation_rows": 40, "outlier_ratio": 1.3}


@pytest.fixture
def expected(settings, tmp_path):
    return expected_rows(settings | {"state_dir": tmp_path / "reference"})


@pytest.fixture
def on_cluster(serve, cluster):
    def start(*flags, environment=None, **changes):
        environment = cluster.environment | (environment or {})
        return serve("--ray-address", cluster.address, *flags, environment=environment, **changes)

    return start


def whole(rows, batch_size=8):
    return rows[: len(rows) // batch_size * batch_size]


def test_trainers_continue_through_killed_shards_a_lost_node_and_a_restart(
    on_cluster, cluster, settings, expected, connect
):
    server = on_cluster().ready()
    client = connect(server.address)
    found = batches(client, 10)

    for shard in (0, 1):
        listener(status(server.address).shards[shard].address).kill()
        found += batches(client, 30)
    before = status(server.address).shards
    cluster.kill("127.0.0.2")
    cluster.add("127.0.0.3")
    found += batches(client, 30)
    after = status(server.address).shards
    server.kill()
    shutil.rmtree(settings["state_dir"])
    server = on_cluster(port=server.port)
    found += batches(client)

    assert len(found) > 130 and rows_of(found) == whole(expected)
    assert sorted(shard.address.rpartition(":")[0] for shard in before) == ["", "127.0.0.2"]
    assert sorted(shard.address.rpartition(":")[0] for shard in after) == ["", "127.0.0.3"]
    assert [shard.restarts for shard in before] == [1, 1] and sorted(shard.restarts for shard in after) == [1, 2]


def test_the_client_works_as_with_one_server_under_token_and_tls(on_cluster, expected, connect, launch, pair, tmp_path):
    certificate, key = write_certificate(tmp_path / "own")
    flags = ["--tls-cert", certificate, "--tls-key", key, "--window-bytes", "1MiB"]
    server = on_cluster(*flags, environment={"ACTIVATION_TOKEN": TOKEN})
    address, access = f"localhost:{server.port}", {"tls": certificate, "token": TOKEN}
    ranks = [connect(address, batch_size=5, rank=rank, world_size=3, name=f"r{rank}", **access) for rank in range(3)]
    client, validation = connect(address, **access), connect(address, split="validation", **access)

    steps = list(zip(*(batches(rank, 2) for rank in ranks), strict=True))
    command = launch("status", address, "--json", "--tls", certificate, environment={"ACTIVATION_TOKEN": TOKEN})
    assert command.wait() == 0
    shown = json.loads(command.stdout)
    steps += zip(*map(batches, ranks), strict=True)

    assert rows_of([batch for step in steps for batch in step]) == whole(expected, 15)
    assert sorted(line["name"] for line in shown["trainers"]) == ["r0", "r1", "r2"]
    assert len(validation) == 4 and torch.equal(torch.cat(list(validation)), torch.cat(list(validation)))
    for batch in [*batches(client, 3), connect(address, split="validation", **access).next_batch()]:
        for row, sequence in enumerate(batch.sequence):
            ids, position = client.sequence(sequence).token_ids, batch.position[row]
            raw = torch.stack([hidden_states(model, [ids], 2)[0][position] for model in pair])
            torch.testing.assert_close(
                batch.acts[row], raw * client.normalisation_factor[:, None], rtol=2**-7, atol=1e-4
            )
            torch.testing.assert_close(client.activations(ids, normalize=False).acts[position], raw, rtol=0, atol=1e-4)
    with pytest.raises(RequestError, match="seq_len"):
        client.activations("x" * 99)
    with pytest.raises(RequestError, match="no sequence"):
        client.sequence(10_001)
    for target in (address, *(f"localhost{each['address']}" for each in shown["shards"] if each["address"][0] == ":")):
        with pytest.raises(AuthenticationError):
            connect(target, tls=certificate).next()
    assert TOKEN not in server.stderr


def test_a_recording_holds_the_live_order_whatever_is_killed(
    on_cluster, cluster, settings, expected, launch, connect, tmp_path
):
    config = write_config(tmp_path / "record.toml", settings | {"epochs": 6})
    flags = ["--ray-address", cluster.address, "--max-file-bytes", 100 * ROW_BYTES]

    def record(out):
        return launch("record", config, "--out", tmp_path / out, *flags, environment=cluster.environment)

    assert record("unbroken").wait() == 0
    broken = record("broken")
    eventually(lambda: list((tmp_path / "broken").glob("train-*.safetensors")))
    broken.signal(signal.SIGSTOP)
    next(each for each in descendants() if "ServingShard" in " ".join(each.cmdline())).kill()
    broken.signal(signal.SIGCONT)
    assert broken.wait() == 0 and "Ray has restarted it" in broken.stderr
    replayed = connect(launch("serve", "--replay", tmp_path / "unbroken", "--port", 0).address)
    found, live = batches(replayed, 31), connect(on_cluster().address)
    live.load_state_dict(replayed.state_dict())
    found += batches(live, 31)
    replayed.load_state_dict(live.state_dict())

    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")
    assert sum(shard["rows"] for shard in manifest_of(tmp_path / "broken")["train"]) == 6 * len(expected)
    assert rows_of(found + batches(replayed, 31)) == expected[: 93 * 8]


def test_recording_while_serving(on_cluster, expected, connect, tmp_path):
    server = on_cluster("--record", tmp_path / "out", "--max-file-bytes", 100 * ROW_BYTES)
    first, late = connect(server.address), connect(server.address)

    assert rows_of(batches(first)) == rows_of(batches(late)) == whole(expected)
    assert len(first.activations("abc").acts) == 4 and first.sequence(1).token_ids
    assert len(connect(server.address, split="validation")) == 4
    assert eventually(lambda: manifest_of(tmp_path / "out")["complete"])


def test_a_shards_error_reaches_the_operator_and_the_trainers(on_cluster, connect):
    server = on_cluster(hook_point="blocks.99.hook_resid_pre")

    with pytest.raises(ServerError, match=r"Shard \d: .*blocks\.99"):
        connect(server.address).next()
    assert server.wait() == 1 and "Traceback" not in server.stderr


def test_a_cluster_that_refuses_the_token_says_so(on_cluster):
    server = on_cluster(environment={"RAY_AUTH_TOKEN": "wrong"})

    assert server.wait() == 1 and "Ray cannot be joined" in server.stderr and "RAY_AUTH_TOKEN" in server.stderr


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_local_ray_stays_on_loopback_and_ends_with_the_front(serve, expected, connect, ending):
    server = serve("--shard-port", 7310, "--advertise", "localhost:{port}").ready()
    client = connect(server.address)
    found, processes = batches(client, 20), descendants(server.pid)
    listening = [each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    addresses = [shard.address for shard in status(server.address).shards]
    shards = list(map(listener, addresses))

    server.signal(ending)

    assert rows_of(found) == expected[:160] and addresses == ["localhost:7310", "localhost:7311"]
    assert len(listening) > 4 and {each.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
    assert server.wait() == (0 if ending == signal.SIGTERM else -ending) and "Traceback" not in server.stderr
    eventually(lambda: not any(map(is_alive, processes if ending == signal.SIGTERM else shards)))
    kill_all(processes)  # After kill -9, two of Ray's agents would idle for a minute.
    with BufferClient(serve(shards=1).address) as lone, pytest.raises(StateMismatchError, match="shards"):
        lone.load_state_dict(client.state_dict())
        lone.next()


def test_sequences_and_evaluations_come_from_every_shard_and_through_a_relay(on_cluster, launch, connect, pair):
    server = on_cluster(evaluation=True).ready()
    relay = launch("relay", server.address, "--port", 0).ready()
    losses = []

    for address in (server.address, relay.address):
        client = connect(address, normalize=False)
        blocks = list(client.sequences(4, batch_size=1))
        same = client.evaluate(lambda acts: acts, 6, split="train")
        zeros = client.evaluate(torch.zeros_like, 6, split="train")

        assert [int(block.sequence) for block in blocks] == [0, 1, 2, 3]
        for block in blocks:
            ids = block.token_ids[0, : block.length[0]].tolist()
            exact = hidden_states(pair[1], [ids], 2)[0]
            torch.testing.assert_close(block.acts[0, : len(ids), 1], exact, rtol=2**-7, atol=1e-4)
        torch.testing.assert_close(same.spliced_loss, same.loss, rtol=1e-3, atol=0)
        torch.testing.assert_close(zeros.spliced_loss, zeros.ablated_loss)
        assert (same.kl < zeros.kl / 100).all()
        [prediction] = client.evaluate(torch.zeros_like, prompts=["hello"], splice=1).predictions
        logits = tiny.random_model(seed=1)(torch.tensor([client.activations("hello").token_ids])).logits
        assert prediction.clean[0][0].token_id == logits[0, -1].argmax() and prediction.clean != prediction.spliced
        losses.append(same.loss)
    assert torch.equal(*losses)
