"""`serve --record`"""

import json

import pytest

from activation_client import BufferClient, Recording, RequestError
from tests.recording.support import ROW_BYTES, run_record
from tests.streams import batches, rows_of


def recorded_rows(folder):
    return rows_of(Recording(str(folder)).files())


def file_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def harvested_rows(launch, server):
    status = launch("status", server.address, "--json")
    assert status.wait() == 0
    return json.loads(status.stdout)["harvested_rows"]


@pytest.fixture
def follow(serve, tmp_path):
    flags = ("--record", tmp_path / "out", "--max-file-bytes", 50 * ROW_BYTES)
    return lambda **changes: serve(*flags, **{"window_bytes": 16 * ROW_BYTES, "stall_timeout": 0.3} | changes)


def test_late_and_lagging_trainers_are_fed_with_no_second_harvest(follow, launch, made, tmp_path):
    server = follow()
    clients, found = [], []
    for head_start in (40, 27, 14, 1):  # Each falls far out of the others' windows.
        clients.append(BufferClient(server.address, timeout=60))
        found.append(batches(clients[-1], head_start))
    for client, its_batches in zip(clients[::-1], found[::-1], strict=True):
        its_batches += batches(client)

    assert all(rows_of(each) == recorded_rows(made[1]) for each in found)
    assert harvested_rows(launch, server) == 464
    assert file_bytes(tmp_path / "out") == file_bytes(made[1])
    assert launch("verify", tmp_path / "out", "--deep").wait() == 0


def test_after_a_kill_the_trainer_and_the_recording_both_go_on_without_a_gap(follow, made, tmp_path):
    server = follow()
    with BufferClient(server.address) as client:
        found = batches(client, 23)
    server.kill()

    with BufferClient(follow().address) as resumed:
        resumed.load_state_dict(client.state_dict())
        found += batches(resumed)

    assert rows_of(found) == recorded_rows(tmp_path / "out") == recorded_rows(made[1])


def test_a_trainer_that_resumes_past_the_recordings_end_leaves_no_hole_in_it(follow, serve, made, tmp_path):
    with BufferClient(serve().address) as client:
        found = batches(client, 45)

    with BufferClient(follow().address) as resumed:
        resumed.load_state_dict(client.state_dict())
        found += batches(resumed)

    assert rows_of(found) == recorded_rows(tmp_path / "out") == recorded_rows(made[1])


def test_a_recording_that_was_ended_early_is_served_and_grown(follow, settings, made, tmp_path):
    run_record(settings, tmp_path / "out", "--max-file-bytes", 50 * ROW_BYTES, "--rows", 120)

    assert rows_of(batches(BufferClient(follow().address))) == recorded_rows(made[1])
    assert file_bytes(tmp_path / "out") == file_bytes(made[1])


def test_a_recording_of_more_epochs_or_another_stream_is_refused(follow, settings, tmp_path):
    run_record(settings | {"epochs": 2}, tmp_path / "out", "--max-file-bytes", 50 * ROW_BYTES)

    for changes, cause in (({}, "goes past epochs = 1"), ({"epochs": 2, "seed": 1}, "seed was 49 and is now 1")):
        server = follow(**changes)
        assert server.wait() == 1 and cause in server.stderr


def test_a_replay_refuses_prompts(launch, made):
    with pytest.raises(RequestError, match="has no models"):
        BufferClient(launch("serve", "--replay", made[1], "--port", 0).address).activations("hello")
