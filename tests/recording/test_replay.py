"""`serve --replay`, against the live stream that was recorded."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from activation_client import BufferClient, ServerError, StateMismatchError
from activation_client.core.recording_folder import Folder
from activation_server.errors import InputError
from activation_server.recording.replay import ReplayStream
from activation_server.stream.rows import BEGINNING, Position, PositionError
from tests.recording.support import (
    ROW_BYTES,
    Counting,
    edit_manifest,
    flip_bit,
    read_plainly,
    record_stream,
    run_record,
)
from tests.streams import acts_of, batches, places, read_rows, rows_of


def resumed(address, state, count=None):
    with BufferClient(address) as client:
        client.load_state_dict(json.loads(json.dumps(state)))
        return rows_of(batches(client, count))


def head(address, count):
    with BufferClient(address, start="beginning") as client:
        return rows_of(batches(client, count)), client.state_dict()


def after(labels, epochs, row):
    return Position(int(epochs[row - 1]), int(labels["page"][row - 1]), int(labels["offset"][row - 1]) + 1, row)


def test_replay_in_a_new_process_is_the_live_stream_and_states_load_both_ways(serve, launch, recording):
    live, replay = serve(), launch("serve", "--replay", recording, "--port", 0)
    live, replay = live.address, replay.address
    whole, _ = head(live, None)

    assert len(whole) == 464 and head(replay, None)[0] == whole
    assert resumed(replay, head(live, 13)[1]) == resumed(live, head(replay, 13)[1]) == whole[104:]
    assert head(live, 58)[1] == head(replay, 58)[1]
    with BufferClient(live, split="validation") as ours, BufferClient(replay, split="validation") as theirs:
        assert rows_of(batches(ours, 5)) == rows_of(batches(theirs))
        assert ours.info.to_json() == theirs.info.to_json()
        assert ours.sequence(3) == theirs.sequence(3)


def test_a_state_in_a_later_epoch_survives_a_restart_and_the_recordings_end_leads_on_live(
    serve, launch, settings, tmp_path
):
    short = run_record(settings, tmp_path / "short", "--rows", 96)
    first, second = (launch("serve", "--replay", short, "--port", 0, "--epochs", 3) for _ in range(2))
    live = serve(epochs="forever")
    whole, _ = head(first.address, None)

    assert len(whole) == 288 and resumed(second.address, head(first.address, 17)[1]) == whole[136:]
    assert resumed(live.address, head(first.address, 12)[1], 3) == head(live.address, 15)[0][96:]
    with pytest.raises(StateMismatchError, match="recording ends at row 96"):
        resumed(second.address, head(live.address, 80)[1], 1)


def test_a_state_just_past_the_recorded_rows_is_refused_by_every_other_stream(serve, launch, settings, tmp_path):
    short, longer = (run_record(settings, tmp_path / str(rows), "--rows", rows) for rows in (96, 104))
    replay, other = (launch("serve", "--replay", folder, "--port", 0, "--epochs", 2) for folder in (short, longer))
    live = serve()
    reshuffled, harvested = head(replay.address, 14)[1], head(live.address, 14)[1]
    head(other.address, 14)  # So that each server has a pass near these rows, which a trainer could join.

    for server, state, message in [
        (live, reshuffled, "reshuffled epoch"),
        (other, reshuffled, "another recording"),
        (replay, harvested, "recording ends at row 96"),
    ]:
        with pytest.raises(StateMismatchError, match=message):
            resumed(server.address, state, 1)


@pytest.mark.parametrize("rows_per_file", [1, 7, 30, 100])
def test_later_epochs_hold_every_row_once_in_a_new_order_and_can_be_entered_anywhere(
    tmp_path, monkeypatch, rows_per_file
):
    for module in ("reader", "replay"):
        monkeypatch.setattr(f"activation_server.recording.{module}._STEP_BYTES", 24 * 6)
    folder = str(record_stream(Counting(25, 15), tmp_path / "out", 24 * rows_per_file))
    labels, epochs, acts = read_rows(ReplayStream(folder, epochs=3))
    orders = labels["sequence"].reshape(3, 40).tolist()
    positions = [after(labels, epochs, row) for row in range(1, 121)]

    assert orders[0] == sorted(orders[1]) == sorted(orders[2]) == list(range(40))
    assert len(set(map(tuple, orders))) == 3 and sorted(set(positions)) == positions
    assert torch.equal(acts.float(), torch.from_numpy(labels["sequence"].astype("f4"))[:, None, None].expand(-1, 2, 6))
    for start in [*positions[:: 5 if rows_per_file > 1 else 23], *positions[38:41], *positions[78:81], positions[-1]]:
        rest = [step.rows for step in ReplayStream(folder, epochs=3).read(start) if step.rows]
        assert [row for rows in rest for row in rows.labels.tolist()] == labels[start.row :].tolist()
        assert [rows.first_row for rows in rest] == np.cumsum([start.row, *(len(r.labels) for r in rest)])[:-1].tolist()
    assert read_rows(ReplayStream(folder, "forever"), at_least=200)[0][:120].tolist() == labels.tolist()


def test_a_reshuffled_batch_mixes_files_and_parts_old_neighbours(tmp_path):
    folder = str(record_stream(Counting(2000, step_rows=500), tmp_path / "out", 24 * 200))
    order = read_rows(ReplayStream(folder, epochs=2))[0]["sequence"][2000:]

    assert min(len(set(batch // 200)) for batch in order.reshape(-1, 40)) >= 3
    assert np.count_nonzero(np.diff(order) == 1) < 20


def test_positions_that_a_recording_never_leads_to_are_refused(tmp_path):
    ours, longer = (ReplayStream(str(record_stream(Counting(n), tmp_path / str(n), 96)), epochs=2) for n in (10, 11))
    labels, epochs, _ = read_rows(longer)

    ours.check(after(labels, epochs, 10))
    for position, message in [
        (after(labels, epochs, 11), "recording ends at row 10"),
        (Position(1, 0, 1, 11), "recording ends at row 10"),
        (after(labels, epochs, 12), "another recording"),
    ]:
        with pytest.raises(PositionError, match=message):
            next(ours.read(position))


def test_no_row_of_an_altered_file_is_served_and_trainers_are_told_which(launch, recording):
    sound = places(read_plainly(recording))[:150]
    flip_bit(recording / "train-000003.safetensors")
    server, found = launch("serve", "--replay", recording, "--port", 0, "--window-bytes", 1000), []
    with BufferClient(server.address) as client, pytest.raises(ServerError, match=r"train-000003.* is altered"):
        while True:
            found.append(client.next_batch())

    assert [row[:2] for row in rows_of(found)] == sound[: 8 * len(found)]
    assert server.wait() == 1 and "Traceback" not in server.stderr


def test_a_file_that_is_altered_after_the_first_epoch_is_not_served_in_the_second(recording):
    stream = ReplayStream(str(recording), epochs=2)
    labels, epochs, _ = read_rows(stream, BEGINNING)
    flip_bit(recording / "train-000009.safetensors")
    with pytest.raises(InputError, match=r"train-000009.* is altered"):
        read_rows(stream, after(labels, epochs, 464))


def zero(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def cut(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("damage", [flip_bit, zero, cut])
def test_a_file_that_is_damaged_while_it_is_being_served_spoils_no_row(recording, monkeypatch, damage):
    monkeypatch.setattr("activation_server.recording.reader._STEP_BYTES", 10 * ROW_BYTES)
    sound, stream = read_plainly(recording)["activations"].clone(), ReplayStream(str(recording), epochs=2)
    found = []

    with pytest.raises(InputError, match=r"train-000000.* is (altered|cut short)"):
        for rows in (step.rows for step in stream.read(BEGINNING) if step.rows):
            found.append(rows)
            if len(found) == 1:
                damage(recording / "train-000000.safetensors")

    assert torch.equal(acts_of(stream, found)[:464], sound)


@pytest.mark.parametrize(("damage", "fault"), [(zero, "is altered"), (cut, "is cut short")])
def test_a_file_that_is_damaged_in_the_middle_of_its_read_gives_no_row(recording, monkeypatch, damage, fault):
    read_into = Folder._read_into

    def read_and_damage(*arguments):
        read_into(*arguments)
        damage(recording / "train-000000.safetensors")

    monkeypatch.setattr("activation_client.core.recording_format._BYTES_AT_ONCE", 4096)
    monkeypatch.setattr(Folder, "_read_into", read_and_damage)
    with pytest.raises(InputError, match=f"train-000000.* {fault}"):
        next(step for step in ReplayStream(str(recording)).read(BEGINNING) if step.rows)


def test_an_unfinished_or_cut_recording_is_refused_at_the_start(recording):
    (recording / "train-000009.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"train-000009.* is cut short"):
        ReplayStream(str(recording))
    edit_manifest(recording, lambda manifest: manifest.update(complete=False))
    with pytest.raises(InputError, match="unfinished"):
        ReplayStream(str(recording))


def test_replay_refuses_keys_that_it_could_not_honour(launch, recording):
    cases = {("--seed", 1): "takes no --seed", ("a.toml",): "takes no config file", ("--epochs", 0): "epochs"}
    for process, message in [(launch("serve", "--replay", recording, *flags), text) for flags, text in cases.items()]:
        assert process.wait() == 1 and message in process.stderr and len(process.stderr.splitlines()) == 1


def test_replay_imports_neither_transformers_nor_datasets(recording, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "activation_server", "serve", "--replay", recording]
    command += ["--port", "0", "--batch-size", "29"]
    with (
        (tmp_path / "imports").open("w") as imports,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=imports, text=True) as server,
    ):
        try:
            with BufferClient(server.stdout.readline().split()[-1], dtype=torch.bfloat16, device="cpu") as client:
                found = list(client)
        finally:
            server.kill()
    imported = {
        line.rpartition("|")[2].strip().split(".")[0] for line in (tmp_path / "imports").read_text().splitlines()
    }

    assert len(found) == 16 and torch.equal(torch.cat(found), read_plainly(recording)["activations"])
    assert "torch" in imported and not imported & {"transformers", "transformer_lens", "datasets", "peft"}
