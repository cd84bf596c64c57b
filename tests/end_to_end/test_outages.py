"""Whole servers whose models and data are on a hub that fails or moves."""

import itertools
import re
import signal
import time

import pytest

from activation_client import StateMismatchError
from activation_server.errors import InputError
from activation_server.storage import outages
from activation_server.stream.rows import BEGINNING, Position
from tests import tiny
from tests.hub import CUT, Hub, parquet, read_little_ahead, run_reading_little_ahead
from tests.recording.support import run_record
from tests.rpc.calls import trainer
from tests.servers import eventually, write_config
from tests.streams import batches, places, read_rows, rows_of, stream_of
from tests.tokens.helpers import numbered

FILES = {f"train-{number}.parquet": parquet(numbered(20, f"f{number}-"), 20) for number in range(6)}


@pytest.fixture
def hub(pair, tmp_path, monkeypatch):
    read_little_ahead(monkeypatch)
    with Hub() as hub, hub.in_this_process(tmp_path / "cache"):
        hub.model_commit = hub.commit("lab/model", pair[0], kind="models")
        hub.data_commit = hub.commit("lab/web", FILES)
        yield hub


@pytest.fixture
def settings(settings):
    return settings | {"models": ["lab/model"], "data": ["lab/web"], "norm_batches": 2, "model_batch_size": 4}


@pytest.fixture
def serve(hub, spawn, settings, tmp_path):
    numbers = itertools.count()

    def serve(**changes):
        config = write_config(tmp_path / f"config-{next(numbers)}.toml", settings | changes)
        arguments = [hub.endpoint, tmp_path / "cache", "serve", config, "--port", 0, "--window-bytes", 4096]
        return spawn(run_reading_little_ahead, arguments)

    return serve


def test_a_trainer_goes_through_outages_at_the_start_and_midway_and_gets_the_same_rows(
    hub, serve, connect, background, tmp_path
):
    hub.fail(503)
    server = serve()
    client = connect(server.address, start="beginning", name="patient", timeout=2)
    eventually(lambda: "Trying again" in server.stderr)
    hub.recover()
    first = batches(client, 2)

    hub.fail(503)
    rest = background(batches, client)
    eventually(lambda: "Hub has been unreachable" in trainer(server.address, "patient").waiting)
    time.sleep(2.5)
    hub.recover()
    disturbed = rows_of(first + rest.result(90))

    assert disturbed == rows_of(batches(connect(serve(state_dir=tmp_path / "calm").address)))


def test_a_download_of_weights_that_breaks_off_is_finished(hub, settings, pair):
    hub.fail(CUT, times=1, matching="GET .*safetensors")
    disturbed = read_rows(stream_of(settings), at_least=8)[2]

    assert hub.failed == 1
    assert disturbed.equal(read_rows(stream_of(settings, models=[pair[0]]), at_least=8)[2])


def test_a_server_that_waits_for_the_hub_can_be_stopped(hub, serve):
    hub.fail(503)
    server = serve()
    eventually(lambda: "Trying again" in server.stderr)
    server.signal(signal.SIGTERM)

    assert server.wait() == 0


def test_the_lines_in_the_log_and_the_refusal_bring_a_stream_back_even_with_the_hub_down(hub, serve, connect, pair):
    server = serve()
    client = connect(server.address)
    batches(client, 3)
    state, expected = client.state_dict(), rows_of(batches(client, 3))
    server.kill()
    hub.commit("lab/model", pair[1], kind="models")
    hub.commit("lab/web", FILES | {"notes.md": b"new"})

    moved = connect(serve().address)
    with pytest.raises(StateMismatchError) as refusal:
        moved.load_state_dict(state)
        moved.next_batch()
    for text in (server.stderr, str(refusal.value)):
        assert dict(re.findall(r"'(lab/\w+)'[^\"]*? revision = \"(\w+)\"", text)) == {
            "lab/model": hub.model_commit,
            "lab/web": hub.data_commit,
        }

    hub.fail(503)
    models = [{"name": "lab/model", "revision": hub.model_commit}]
    pinned = connect(serve(models=models, data=[{"path": "lab/web", "revision": hub.data_commit}]).address)
    pinned.load_state_dict(state)
    assert rows_of(batches(pinned, 3)) == expected


def test_the_refusal_to_continue_a_recording_gives_the_line_that_pins_an_adapter(hub, settings, tmp_path):
    commits = []
    settings |= {"models": [{"name": "lab/model", "adapter": "lab/lora"}]}

    def record_with_new_adapter(seed):
        tiny.save_adapter(tmp_path / "lora", tiny.random_model(), seed)
        commits.append(hub.commit("lab/lora", tmp_path / "lora", kind="models"))
        run_record(settings, tmp_path / "out", "--rows", 16)

    record_with_new_adapter(0)
    with pytest.raises(InputError) as refusal:
        record_with_new_adapter(1)

    assert re.findall(r'set (\w+) = "(\w+)"', str(refusal.value)) == [("adapter_revision", commits[0])]


@pytest.mark.parametrize("start", [BEGINNING, Position(0, 200, 0, 1600)], ids=["harvest", "seek"])
def test_a_pass_hands_back_its_thread_while_the_hub_is_down(hub, settings, tmp_path, start):
    stream = stream_of(settings)
    hub.fail(503)
    steps, taken = stream.read(start), []
    while not outages.current():
        taken.append(step := next(steps))
        eventually(lambda: step.waits_for is None or step.waits_for.done() or outages.current())
    while not (taken[-1].waits_for and not taken[-1].waits_for.done()):
        taken.append(next(steps))
    hub.recover()
    found = [place for step in [*taken, *steps] if step.rows for place in places(step.rows.labels)]

    assert found == places(read_rows(stream_of(settings, state_dir=tmp_path / "calm"), start)[0])
