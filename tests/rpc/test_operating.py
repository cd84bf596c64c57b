"""Health, reflection, metrics and `activation-server status`."""

import contextlib
import http.client
import json
import re
import signal
import socket

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from activation_client import ActivationError
from tests.proxy import Proxy
from tests.rpc.calls import channel_to, health, status, trainer
from tests.servers import eventually
from tests.sharing.trainers import print_status_to_closed_pipe
from tests.streams import batches

SERVICE, PROBED = "activation_client.v2.ActivationService", "activation_client.v1.ActivationService"
ODD_NAME = '[red]a[/b] :smile: \x1b[2J\n"\\ \u202eé'
ESCAPED_NAME = r'[red]a[/b] :smile: \x1b[2J\n"\ \u202eé'


def read_on(client):
    with contextlib.suppress(ActivationError):
        for _ in client:
            pass


def test_health_turns_to_serving_once_the_models_are_loaded(numbered, tmp_path):
    server = numbered(gate=tmp_path / "gate")
    assert [health(server.address, name) for name in ("", PROBED)] == [HealthCheckResponse.NOT_SERVING] * 2
    assert "listening" not in server.stdout

    (tmp_path / "gate").touch()
    assert [health(server.ready().address, name) for name in ("", PROBED)] == [HealthCheckResponse.SERVING] * 2


def test_reflection_describes_the_service(endless):
    with channel_to(endless.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        methods = {method.name for method in DescriptorPool(database).FindServiceByName(SERVICE).methods}

        assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    assert {"GetInfo", "Stream", "GetSequence", "GetStatus"} <= methods


def test_metrics_count_rows_and_keep_names_as_text(serve, connect):
    server = serve("--metrics-port", 0, window_bytes="1MiB")
    connect(server.address, name=ODD_NAME, max_rows=288).next()
    eventually(lambda: status(server.address).sent_rows == 9 * 8 and status(server.address).passes[0].end_row == 512)
    port = int(re.search(r"Metrics are at http://127\.0\.0\.1:(\d+)/metrics", server.stderr)[1])
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
    samples = {sample.name.removeprefix("activation_server_"): sample for f in families for sample in f.samples}

    # One batch was read, and eight more were prefetched.
    expected = {"ready": 1, "trainers": 1, "harvested_rows_total": 512, "sent_rows_total": 72}
    expected |= {"trainer_position_rows": 72, "trainer_lag_rows": 512 - 72, "trainer_done_ratio": 72 / 288}
    expected |= {"source_rows_total": 512, "stream_info": 1, "evaluations": 0}
    assert {name: samples[name].value for name in expected} == expected
    assert samples["stream_info"].labels["hooks"] == "blocks.2.hook_resid_pre"
    assert samples["trainer_lag_rows"].labels["name"] == ESCAPED_NAME
    assert "\x1b[2J" not in server.stderr


def test_control_characters_in_a_path_are_escaped_in_the_log_and_in_errors(serve, tmp_path):
    raw, escaped = "\x1b[2J\nforged", r"\x1b[2J\nforged"
    first = serve(state_dir=tmp_path / raw).ready()
    [factors] = (tmp_path / raw).glob("factors/*.json")
    factors.write_text("damaged")
    second = serve(state_dir=tmp_path / raw)

    assert second.wait() == 1
    assert all(escaped in line for line in second.stderr.splitlines() if "forged" in line)
    assert re.search(f"INFO .*{re.escape(escaped)}", second.stderr)
    assert re.search(f"error: .*{re.escape(escaped)}", second.stderr)
    assert "\x1b[2J" not in first.stderr + second.stderr


def test_status_shows_each_trainers_place_and_its_name_as_plain_text(numbered, connect, launch):
    address = numbered().address
    batches(connect(address, name=ODD_NAME, batch_size=100), 10)
    connect(address, name="from a path \udcff", on_gap="skip").next()
    eventually(lambda: status(address).passes[0].end_row == 1800 + 200)
    plain, as_json = launch("status", address), launch("status", address, "--json")
    assert (plain.wait(), as_json.wait()) == (0, 0)

    assert re.search(re.escape(ESCAPED_NAME) + r" +0 +1,800 +200 ", plain.stdout)
    assert "\x1b" not in plain.stdout and r"from a path \udcff" in plain.stdout
    assert re.search(r"passes +rows 1,600 to 2,000 \(buffer 100% full, 2 trainers\)", plain.stdout)
    assert re.search(r"dropped +3 outlier rows", plain.stdout) and re.search(r"memory +host \d", plain.stdout)
    assert re.search(r"outliers +2 of '\\n' at site 1", plain.stdout)
    report = json.loads(as_json.stdout)
    odd = report["trainers"][0]
    assert (odd["name"], odd["split"], odd["position"]["row"], odd["lag_rows"]) == (ODD_NAME, "train", 1800, 200)
    assert report["harvested_rows"] == 2000 and report["harvested_rows_per_second"] > 0


@pytest.mark.parametrize("flags", [["--json"], []])
def test_watch_goes_on_through_the_servers_death(numbered, launch, flags):
    server = numbered().ready()
    watch = launch("status", server.address, "--watch", *flags, environment={} if flags else {"FORCE_COLOR": "1"})
    eventually(lambda: "serving" in watch.stdout)
    server.kill()
    eventually(lambda: "cannot be reached" in watch.stdout)
    watch.signal(signal.SIGINT)

    assert watch.wait() == 130 and "Traceback" not in watch.stderr


@pytest.mark.parametrize("flags", [["--json"], []])
def test_watch_ends_quietly_when_its_reader_has_gone(endless, spawn, flags):
    watch = spawn(print_status_to_closed_pipe, [endless.address, "--watch", *flags])
    watch.wait()

    assert "Traceback" not in watch.stderr


def test_status_of_no_server_is_one_line_of_error(launch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        command = launch("status", f"127.0.0.1:{unused.getsockname()[1]}")

        assert command.wait() == 1 and re.fullmatch(r"error: .*cannot be reached.*\n", command.stderr)


def test_the_bottleneck_is_none_without_trainers_and_the_harvester_when_it_is_slow(numbered, connect, background):
    address = numbered(step_seconds=0.1).ready().address
    assert status(address).bottleneck == "none"
    background(read_on, connect(address))
    eventually(lambda: status(address).sent_rows > 160)

    assert status(address).bottleneck == "harvester"


def test_the_bottleneck_is_the_wire_when_it_is_slow(numbered, connect):
    server = numbered(d_model=1024, batch_size=64, step_rows=256, window_rows=4096).ready()
    eventually(lambda: status(server.address).harvested_rows >= 2048)
    with Proxy(server.port, bytes_per_second=2e6) as proxy:
        batches(connect(proxy.address, shared_memory=False), 6)

        assert status(server.address).bottleneck == "wire"


def test_the_bottleneck_is_the_trainer_when_it_is_slow(numbered, connect):
    address = numbered().ready().address
    connect(address, name="slow").next()

    eventually(lambda: trainer(address, "slow").bottleneck == status(address).bottleneck == "trainer")
