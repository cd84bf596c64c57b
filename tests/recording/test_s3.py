"""Recordings on a real S3 protocol server, on loopback."""

import os
import re
import socket

import fsspec
import pytest
import s3fs
import torch

from activation_client import BufferClient, Recording, RecordingError
from activation_server.errors import InputError
from activation_server.recording.replay import ReplayStream
from activation_server.storage import outages
from activation_server.stream.rows import BEGINNING
from tests.recording.support import ROW_BYTES, Counting, contents, read_plainly, record_stream, run_record
from tests.servers import eventually, write_config
from tests.streams import read_rows


def run_moto(arguments):
    """While the file that is its argument exists, every request gets the status that is written there."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug import Request, Response, run_simple

    store = DomainDispatcherApplication(create_backend_app)

    def application(environ, respond):
        try:
            status = int(arguments[0].read_text())
        except (FileNotFoundError, ValueError):
            return store(environ, respond)
        Request(environ).get_data()
        return Response(status=status)(environ, respond)

    run_simple("127.0.0.1", 0, application, threaded=True)


@pytest.fixture
def fault(tmp_path):
    return tmp_path / "fault"


@pytest.fixture
def environment(launch, monkeypatch, fault):
    server = launch(fault, target=run_moto)
    endpoint = eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.stderr))[0]
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # Or botocore's own retries would hide a short outage.
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    yield environment
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_killed_recording_on_s3_ends_as_a_local_one_does_and_is_verified_and_replayed(
    environment, launch, settings, tmp_path
):
    store, url = s3fs.S3FileSystem(use_listings_cache=False), "s3://bucket/a run [1]"
    store.mkdir("bucket")
    settings, files = settings | {"epochs": "forever"}, ("--max-file-bytes", 50 * ROW_BYTES)
    config = write_config(tmp_path / "config.toml", settings)
    process = launch("record", config, "--out", url, "--rows", 10**9, *files, environment=environment)
    eventually(lambda: store.exists(f"{url}/train-000003.safetensors"))
    process.kill()
    with pytest.raises(RecordingError, match="unfinished"):
        Recording(url)
    rows = 56 * len(store.ls(url))
    run_record(settings, url, "--rows", rows)
    local = run_record(settings, tmp_path / "local", "--rows", rows, *files)
    replay = launch("serve", "--replay", url, "--port", 0, environment=environment)
    expected = read_plainly(local)["activations"]

    assert {path.rpartition("/")[2]: store.cat_file(path) for path in store.ls(url)} == contents(local)
    assert torch.equal(torch.cat([file.acts for file in Recording(url).files()]), expected)
    with BufferClient(replay.address, dtype=torch.bfloat16, device="cpu") as client:
        assert torch.equal(torch.cat(list(client)), expected)

    store.rm_file(f"{url}/train-000000.safetensors")
    store.pipe_file(f"{url}/train-000002.safetensors", store.cat_file(f"{url}/train-000001.safetensors"))
    verify = launch("verify", url, "--deep", environment=environment)
    assert verify.wait() == 1
    assert re.findall(r"train-(\d+).* is (missing|altered)", verify.stdout) == [
        ("000000", "missing"),
        ("000002", "altered"),
    ]

    with pytest.raises(RecordingError, match=r"s3://mistyped/x.*bucket does not exist"):
        run_record(settings, "s3://mistyped/x", "--rows", 8)
    assert store.ls("") == ["bucket"]


@pytest.fixture
def url(environment):
    s3fs.S3FileSystem().mkdir("bucket")
    return "s3://bucket/run"


def end_outage(fault):
    """Once it is being waited for. Returns the reason that was given."""
    reason = eventually(outages.current)
    fault.unlink()
    eventually(lambda: outages.current() is None)
    return reason


def test_a_recording_goes_through_outages_at_its_start_and_midway(url, fault, background, tmp_path):
    class Disturbed(Counting):
        def read(self, start):
            for step in super().read(start):
                if step.rows.first_row == 10:
                    fault.write_text("500")
                    background(end_outage, fault)
                yield step

    fault.write_text("503")
    recording = background(record_stream, Disturbed(30), url, 96)
    assert re.search(r"s3://bucket/run.* unreachable .*HTTP 503", end_outage(fault))
    recording.result(90)
    store = s3fs.S3FileSystem(use_listings_cache=False)

    stored = {path.rpartition("/")[2]: store.cat_file(path) for path in store.ls(url)}
    assert stored == contents(record_stream(Counting(30), tmp_path / "local", 96))


@pytest.mark.parametrize("activity", ["reading", "reshuffling"])
def test_a_replay_hands_back_its_thread_in_an_outage_and_goes_on_from_the_last_row(url, fault, background, activity):
    record_stream(Counting(40), url, 96)
    fault.write_text("429")
    opening = background(ReplayStream, url, 2)
    end_outage(fault)
    stream = opening.result(90)
    steps, taken = stream.read(BEGINNING), []
    while not taken or not taken[-1].activity.startswith(activity):
        taken.append(next(steps))

    fault.write_text("503")
    for step in steps:
        taken.append(step)
        if wait := step.waits_for:
            eventually(lambda wait=wait: wait.done() or outages.current())
            if not wait.done():
                break
    end_outage(fault)

    sequences = [row for step in [*taken, *steps] if step.rows for row in step.rows.labels["sequence"].tolist()]
    assert sequences == read_rows(stream)[0]["sequence"].tolist()
    assert sequences[:40] == sorted(sequences[40:]) == list(range(40))


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_by_the_store_is_not_waited_for(url, fault, caplog, status):
    stream = ReplayStream(record_stream(Counting(8), url, 96))
    fault.write_text(str(status))

    with pytest.raises(InputError, match="train-000000"):
        read_rows(stream)
    assert "Trying again" not in caplog.text


def test_a_store_that_refuses_connections_is_waited_for_up_to_the_limit(environment, monkeypatch):
    monkeypatch.setattr(outages, "LIMIT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        with pytest.raises(InputError, match=r"s3://bucket/run.* unreachable .*start again"):
            ReplayStream("s3://bucket/run")


def test_a_store_that_writes_by_renaming_gets_the_same_files(tmp_path):
    url = record_stream(Counting(7), f"memory://{tmp_path.name}", 48)
    store = fsspec.filesystem("memory")
    stored = {path.rpartition("/")[2]: store.cat_file(path) for path in store.ls(url, detail=False)}
    store.rm(url, recursive=True)

    assert stored == contents(record_stream(Counting(7), tmp_path / "local", 48))
