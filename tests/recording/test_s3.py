"""Recordings on a real S3 protocol server, on loopback."""

import os
import re

import fsspec
import pytest
import s3fs
import torch

from activation_client import BufferClient, Recording, RecordingError
from tests.recording.support import ROW_BYTES, Counting, contents, read_plainly, record_stream, run_record
from tests.servers import eventually, write_config


def run_moto(_):
    from moto.server import main

    main(["--host", "127.0.0.1", "--port", "0"])


@pytest.fixture
def environment(launch, monkeypatch):
    server = launch(target=run_moto)
    endpoint = eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.stderr))[0]
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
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
    settings, shards = settings | {"epochs": "forever"}, ("--max-shard-bytes", 50 * ROW_BYTES)
    config = write_config(tmp_path / "config.toml", settings)
    process = launch("record", config, "--out", url, "--rows", 10**9, *shards, environment=environment)
    eventually(lambda: store.exists(f"{url}/train-000003.safetensors"))
    process.kill()
    with pytest.raises(RecordingError, match="unfinished"):
        Recording(url)
    rows = 56 * len(store.ls(url))
    run_record(settings, url, "--rows", rows)
    local = run_record(settings, tmp_path / "local", "--rows", rows, *shards)
    replay = launch("serve", "--replay", url, "--port", 0, environment=environment)
    expected = read_plainly(local)["activations"]

    assert {path.rpartition("/")[2]: store.cat_file(path) for path in store.ls(url)} == contents(local)
    assert torch.equal(torch.cat([shard.acts for shard in Recording(url).shards()]), expected)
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


def test_a_store_that_writes_by_renaming_gets_the_same_files(tmp_path):
    url = record_stream(Counting(7), f"memory://{tmp_path.name}", 48)
    store = fsspec.filesystem("memory")
    stored = {path.rpartition("/")[2]: store.cat_file(path) for path in store.ls(url, detail=False)}
    store.rm(url, recursive=True)

    assert stored == contents(record_stream(Counting(7), tmp_path / "local", 48))
