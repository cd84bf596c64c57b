"""`record`: what it writes, what it refuses, and how it continues."""

import errno
import fcntl
import itertools
import os
import re

import pytest
import torch

from activation_client import Recording, RecordingError
from activation_server.errors import InputError
from activation_server.recording.destination import DRAFT, Destination
from activation_server.recording.writer import Writer
from activation_server.stream.rows import BEGINNING, Position
from tests.recording.support import (
    ROW_BYTES,
    Counting,
    contents,
    edit_manifest,
    manifest_of,
    read_plainly,
    record_stream,
    run_record,
)
from tests.servers import eventually, write_config

FILES_OF_50 = ("--max-file-bytes", 50 * ROW_BYTES)


@pytest.mark.parametrize(("rows", "cap", "expected"), [(6, 48, [2, 2, 2]), (5, 64, [2, 2, 1]), (3, 24, [1, 1, 1])])
def test_files_fill_to_their_cap_and_the_manifest_has_their_true_rows(tmp_path, rows, cap, expected):
    folder = record_stream(Counting(rows), tmp_path / "out", cap)

    assert [file["rows"] for file in manifest_of(folder)["train"]] == expected
    assert [len(file.acts) for file in Recording(folder).files()] == expected
    assert manifest_of(folder)["complete"] and len(Recording(folder)) == rows
    assert read_plainly(folder)["token_id"].tolist() == [255_999] * rows


def test_the_bytes_do_not_depend_on_how_the_rows_arrive_and_a_file_has_one_epoch(tmp_path):
    first, *others = (record_stream(Counting(9, 8, 3, step_rows=n), tmp_path / str(n), 96) for n in (1, 3, 4, 100))

    assert all(contents(other) == contents(first) for other in others)
    files = [(file["end"][0], file["rows"]) for file in manifest_of(first)["train"]]
    assert files == [(0, 4), (0, 4), (0, 1), (1, 4), (1, 4), (2, 3)]
    assert read_plainly(first)["sequence"].tolist() == list(range(20))


def test_a_recording_grown_row_by_row_is_each_time_the_one_made_at_once(tmp_path):
    for rows in range(1, 15):
        grown = record_stream(Counting(6, 8), tmp_path / "grown", 96, rows)
        assert contents(grown) == contents(record_stream(Counting(6, 8), tmp_path / str(rows), 96, rows))


@pytest.mark.parametrize("start_rows", [None, 5])
def test_a_failure_at_any_write_loses_nothing_that_was_listed_and_a_rerun_mends_it(tmp_path, monkeypatch, start_rows):
    expected, real_replace = contents(record_stream(Counting(7, 6), tmp_path / "unbroken", 72)), os.replace
    for failing in itertools.count():
        folder, writes = tmp_path / str(failing), itertools.count()
        if start_rows:
            record_stream(Counting(7, 6), folder, 72, start_rows)

        def replace(*paths, writes=writes, failing=failing):
            if next(writes) == failing:
                raise OSError(5, "Input/output error")
            real_replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            try:
                record_stream(Counting(7, 6), folder, 72)
                break
            except InputError as error:
                assert "Input/output error" in str(error)
        if (folder / "manifest.json").exists():
            assert all(s["bytes"] == (folder / s["file"]).stat().st_size for s in manifest_of(folder)["train"])
        assert contents(record_stream(Counting(7, 6), folder, 72)) == expected
    assert failing >= 8


def test_kill_9_and_a_rerun_end_with_the_bytes_of_an_unbroken_run(launch, settings, tmp_path):
    settings = settings | {"epochs": "forever"}
    config, folder = write_config(tmp_path / "config.toml", settings), tmp_path / "killed"
    process = launch("record", config, "--out", folder, "--rows", 10**9, *FILES_OF_50)
    eventually((folder / "train-000012.safetensors").exists)
    with pytest.raises(InputError, match="Another process is recording"):
        run_record(settings, folder, "--rows", 10**9)
    process.kill()
    rows = manifest_of(folder)["rows"] + 77
    verify = launch("verify", folder, "--deep")

    assert verify.wait() == 1 and "unfinished" in verify.stderr and not verify.stdout
    with pytest.raises(RecordingError, match="unfinished"):
        Recording(folder)
    run_record(settings, folder, "--rows", rows)
    assert contents(folder) == contents(run_record(settings, tmp_path / "unbroken", "--rows", rows, *FILES_OF_50))
    assert re.search(r"Expect up to 1,000,000,000 rows and 164\.8 GiB", process.stderr)  # 156 bytes a row.


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line_and_a_rerun_ends_with_the_same_bytes(launch, settings, made, tmp_path):
    folder = run_record(settings, tmp_path / "out", "--rows", 120, *FILES_OF_50)
    (folder / DRAFT).symlink_to("/dev/full")
    process = launch("record", write_config(tmp_path / "config.toml", settings), "--out", folder)

    assert process.wait() == 1 and "Traceback" not in process.stderr
    assert re.search(r"error: .*No space left on device.*run the same command again", process.stderr)
    assert re.search(r"Expect about 464 rows and 87\.8 KiB", process.stderr) and "Recording:" in process.stderr
    assert len(Recording(folder)) == 120
    assert contents(run_record(settings, folder)) == contents(made[1])


def test_an_unfinished_recording_can_be_ended_where_it_is_and_leftovers_go(settings, recording, tmp_path):
    edit_manifest(recording, lambda m: m.update(complete=False, rows=150, train=m["train"][:3]))
    (recording / DRAFT).write_bytes(b"half a file")
    expected = contents(run_record(settings, tmp_path / "short", "--rows", 150, *FILES_OF_50))

    assert contents(run_record(settings, recording, "--rows", 150)) == expected


def test_a_finished_recording_is_not_written_again(settings, recording):
    before = {path.name: path.stat().st_ino for path in recording.iterdir()}
    run_record(settings, recording)

    assert {path.name: path.stat().st_ino for path in recording.iterdir()} == before


def test_continuing_keeps_the_recorded_factors_and_config_when_the_estimate_and_keys_change(settings, made, tmp_path):
    folder = run_record(settings, tmp_path / "out", "--rows", 100, *FILES_OF_50)
    edit_manifest(folder, lambda manifest: manifest["config"].update(a_key_of_another_release=1))
    run_record(settings | {"norm_batches": 1, "state_dir": str(tmp_path / "elsewhere")}, folder)

    assert torch.equal(read_plainly(folder)["activations"], read_plainly(made[1])["activations"])
    assert Recording(folder).config == manifest_of(made[1])["config"] | {"a_key_of_another_release": 1}


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"seed": 50}, (), "seed was 49 and is now 50"),
        ({"normalize": "none"}, (), r"factors was .* and is now \[1.0, 1.0\]"),
        ({}, ("--max-file-bytes", "1MiB"), "--max-file-bytes was 6400 and is now 1048576"),
        ({}, ("--max-file-bytes", 127), "less than one row of 128 bytes"),
        ({}, ("--rows", 463), "already holds 464 rows"),
        ({"epochs": "forever"}, (), "would never end"),
    ],
)
def test_another_recordings_folder_is_refused_and_left_as_it_was(settings, made, recording, changes, flags, message):
    with pytest.raises(InputError, match=message):
        run_record(settings | changes, recording, *flags)
    assert contents(recording) == contents(made[1])


def test_factors_are_compared_when_an_earlier_release_spelled_the_fingerprint_otherwise(settings, recording):
    edit_manifest(recording, lambda manifest: manifest["fingerprint"].update(packing=False))
    with pytest.raises(InputError, match="the list of factors was"):
        run_record(settings | {"normalize": "none"}, recording)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "train-000000.safetensors"])
def test_a_folder_that_holds_something_else_is_refused_before_the_models_are_looked_at(settings, tmp_path, name):
    (folder := tmp_path / "out").mkdir()
    (folder / name).write_text("{}")

    with pytest.raises((InputError, RecordingError), match="not a recording"):
        run_record(settings | {"models": [str(tmp_path)]}, folder)
    with pytest.raises(RecordingError, match="is a file"):
        run_record(settings, folder / name)
    assert contents(folder) == {name: b"{}"}


def test_a_folder_has_one_recorder_at_a_time_and_none_if_it_cannot_be_locked(tmp_path, monkeypatch):
    (first := Destination(tmp_path)).claim()
    for _ in range(2):  # One that was refused must leave the lock as it is.
        with pytest.raises(InputError, match="Another process is recording"):
            record_stream(Counting(5), tmp_path, 48)
    first.close()

    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="cannot be locked: No locks available"):
        patch.setattr(fcntl, "flock", flock)
        record_stream(Counting(5), tmp_path, 48)
    assert not (tmp_path / "manifest.json").exists()
    assert len(contents(record_stream(Counting(5), tmp_path, 48))) == 4


def test_a_recording_that_has_lost_a_file_is_not_continued(settings, recording):
    (recording / "train-000002.safetensors").unlink()
    with pytest.raises(RecordingError, match=r"train-000002.* is missing"):
        run_record(settings, recording)


@pytest.mark.parametrize("name", ["a b [1]*", "x::y", "数据"])
def test_a_folders_name_is_only_a_name(tmp_path, name):
    assert len(Recording(record_stream(Counting(5), tmp_path / name, 48))) == 5


def test_a_large_manifest_is_rewritten_less_often(tmp_path, monkeypatch):
    stream, written = Counting(40), []
    stream.description.config["padding"] = "x" * (1 << 20)
    real_write = Destination.write
    monkeypatch.setattr(Destination, "write", lambda *given: (written.append(given[1]), real_write(*given)))

    assert len(Recording(record_stream(stream, tmp_path / "out", 24))) == 40
    assert 4 <= written.count("manifest.json") <= 12


def test_a_reader_follows_the_writer_from_any_stored_position(tmp_path):
    stream, destination = Counting(10, 10, step_rows=2), Destination(tmp_path)
    writer = Writer(destination, destination.claim(), stream, 96)
    steps = [step.rows for step in stream.read(BEGINNING)]
    for rows in steps[:5]:
        writer.append(rows)
    eventually(lambda: writer.stored.row == 8)
    following = (step.rows for step in writer.reader.read(Position(0, 0, 3, row=2)) if step.rows)
    found = [next(following)]
    with pytest.raises(ValueError, match="do not follow"):
        writer.append(steps[6])
    for rows in steps[5:]:
        writer.append(rows)
    writer.finish()
    found += following
    destination.close()

    assert [row for rows in found for row in rows.labels["sequence"].tolist()] == list(range(2, 20))
    assert [rows.first_row for rows in found] == [2, 4, 8, 10, 14, 18]
