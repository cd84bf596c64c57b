"""The format: its specification, its fixture, and the damage that readers must notice."""

import argparse
import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from activation_client import Recording, RecordingError, RequestError, Site
from activation_client.core import recording_format
from activation_client.core.recording_format import checksum
from activation_server.commands import record, verify
from activation_server.commands.parser import build_parser
from activation_server.errors import InputError
from activation_server.recording.replay import ReplayStream
from tests.recording.support import Counting, contents, edit_manifest, flip_bit, read_plainly, record_stream, run_record
from tests.streams import hidden_states, places, read_rows, stream_of

FIXTURE = Path(__file__).parent / "format-1"
SPECIFICATION = recording_format.__doc__


def specified_code(folder):
    names = {"folder": folder}
    for block in re.findall(r"```python\n(.*?)```", SPECIFICATION, re.DOTALL):
        exec(block, names)
    return names


def test_the_specified_code_reads_the_live_streams_rows_with_only_json_and_safetensors(settings, recording):
    code, stream = specified_code(recording), stream_of(settings)
    files, (labels, _, acts) = list(code["read_files"](recording)), read_rows(stream)
    manifest = json.loads((recording / "manifest.json").read_text())

    assert torch.equal(torch.cat([file["activations"] for file in files]), acts)
    for name in labels.dtype.names:
        assert torch.cat([file[name] for file in files]).tolist() == labels[name].tolist()
    for file in manifest["train"] + manifest["validation"]:
        assert code["checksum"]((recording / file["file"]).read_bytes()) == file["checksum"]
    assert code["manifest_checksum"](manifest) == manifest["checksum"]
    assert manifest["sites"] == [
        {"model": m, "hook": "blocks.2.hook_resid_pre", "layer": 2, "width": 32} for m in settings["models"]
    ]
    assert (manifest["format"], manifest["rows"], manifest["config"]["seq_len"]) == (2, 464, 9)
    assert set(re.findall(r"`(\w+)`", SPECIFICATION)) >= {*manifest, *manifest["train"][0], *files[0]}


def test_recorded_values_over_the_factors_are_the_models_own(settings, recording, token_file):
    found, stream = Recording(recording, "validation"), stream_of(settings)
    (file,) = found.files()
    sequences = [stream.trace(id).token_ids for id in file.sequence.tolist()]
    raw = torch.stack([torch.stack(hidden_states(model, sequences, 2)) for model in settings["models"]], dim=2)

    assert (len(found), found.n_files, file.acts.dtype) == (44, 1, torch.bfloat16)
    expected = raw[torch.arange(44), file.position] * torch.tensor(found.factors)[:, None]
    torch.testing.assert_close(file.acts.float(), expected, rtol=2**-8, atol=1e-4)
    assert file.token_ids.tolist() == [ids[at] for ids, at in zip(sequences, file.position.tolist(), strict=True)]


def test_the_format_1_fixture_opens_and_replays_in_the_order_that_it_always_has():
    found, plain = Recording(FIXTURE), read_plainly(FIXTURE)
    labels, _, acts = read_rows(ReplayStream(str(FIXTURE), epochs=2))

    assert (len(found), len(Recording(FIXTURE, "validation")), found.d_model, found.n_files) == (48, 8, 32, 5)
    assert found.sites == (Site("base", "blocks.2.hook_resid_pre"), Site("chat", "blocks.2.hook_resid_pre"))
    assert torch.equal(torch.cat([file.acts for file in found.files()]), plain["activations"])
    assert torch.equal(acts[:48], plain["activations"]) and places(labels[:48]) == places(plain)
    # Pinned when format 1 was made. Never make the fixture again: saved states and recordings depend on these.
    assert (
        hashlib.sha256(b"".join(data for _, data in sorted(contents(FIXTURE).items()))).hexdigest()[:16]
        == "0cf71b9713c8bb2e"
    )
    assert places(labels[48:54]) == [(5, 8), (0, 6), (2, 7), (2, 1), (3, 3), (0, 3)]
    assert labels["page"][48] == 6420598418833408


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097, (4 << 20) + 4096, (9 << 20) + 13])
def test_the_checksum_is_the_pages_at_any_size(size):
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    assert checksum(data) == specified_code(FIXTURE)["checksum"](data.tobytes())


def test_the_checksum_notices_damage_that_a_plain_sum_would_not():
    words = np.random.default_rng(0).integers(0, 2**63, (8, 512), np.uint64)
    swapped_words, swapped_lines, two_signs = words.copy(), words[[1, 0, *range(2, 8)]], words.copy()
    swapped_words[0, :2] = words[0, 1::-1]
    two_signs[3, [5, 9]] ^= np.uint64(1 << 63)

    assert len({checksum(w.view(np.uint8).ravel()) for w in (words, swapped_words, swapped_lines, two_signs)}) == 4


def test_a_flipped_bit_anywhere_in_a_file_is_refused(tmp_path):
    folder = record_stream(Counting(2), tmp_path / "out", 48)
    found, path = Recording(folder), folder / "train-000000.safetensors"
    for byte in range(path.stat().st_size):
        flip_bit(path, byte)
        with pytest.raises(RecordingError, match="altered"):
            found.file(0)
        flip_bit(path, byte)
    assert found.file(0).sequence.tolist() == [0, 1]


def test_verify_names_each_missing_cut_and_altered_file(launch, recording, made):
    (recording / "train-000001.safetensors").unlink()
    (recording / "validation-000000.safetensors").write_bytes(b"cut")
    flip_bit(recording / "train-000007.safetensors")
    sound, quick, deep = (launch("verify", *a) for a in [(made[1], "--deep"), (recording,), (recording, "--deep")])

    def named(process):
        assert process.wait() == 1 and "Traceback" not in process.stderr
        return re.findall(r"File (\S+)\.safetensors .* is (missing|cut|altered)", process.stdout)

    assert sound.wait() == 0 and sound.stdout.startswith("complete: 464 rows and 44 validation rows in 11 files")
    assert named(quick) == [("validation-000000", "cut"), ("train-000001", "missing")]
    assert named(deep) == [*named(quick), ("train-000007", "altered")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=3), "format 3, and this version reads 1 to 2"),
        (lambda m: m.pop("factors"), "'factors' is missing"),
        (lambda m: m["factors"].pop(), "2 sites, and the factors"),
        (lambda m: m.update(factors=[1.0, float("nan")]), "factors"),
        (lambda m: m.update(complete="false"), "complete is 'false'"),
        (lambda m: m.update(sites=None), "damaged"),
        (lambda m: m.update(d_model=16), "not every site's width"),
        (lambda m: m["mean"][0].pop(), "mean and std"),
        (lambda m: m["train"].pop(), "rows is 464, and its files hold 450"),
        (lambda m: m["train"].pop(3), "out of order"),
        (lambda m: m["train"][0].update(file="../train-000000.safetensors"), "out of order"),
        (lambda m: (m["train"][0].update(rows=49), m.update(rows=463)), r"\[50\], and the manifest says I64 \[49\]"),
        (lambda m: m["train"][0].update(end=[0, 0, 1]), "does not end where the manifest says"),
    ],
)
def test_a_damaged_or_later_manifest_is_refused_with_the_cause(recording, change, message):
    edit_manifest(recording, change)
    with pytest.raises(RecordingError, match=message):
        Recording(recording).file(0)


def test_keys_that_a_later_release_adds_are_ignored(recording):
    edit_manifest(recording, lambda m: [t.update(new=1) for t in (m, m["config"], m["sites"][0], m["train"][0])])
    assert len(read_rows(ReplayStream(str(recording)))[0]) == 464


def test_what_is_not_a_recording_is_refused(recording, tmp_path):
    (recording / "manifest.json").write_bytes((recording / "manifest.json").read_bytes()[:-9])
    for path, message in [(tmp_path, "no manifest.json"), (recording, "damaged"), ("", "empty"), ("x://y", "x://y")]:
        with pytest.raises(RecordingError, match=message):
            Recording(path)
    with pytest.raises(RequestError, match="no validation split"):
        Recording(record_stream(Counting(2), tmp_path / "plain", 48), "validation")


def test_a_replay_knows_the_sequence_of_every_row_of_both_splits(settings, recording):
    live, replay = stream_of(settings), ReplayStream(str(recording))
    ids = {id for split in ("train", "validation") for id in read_plainly(recording, split)["sequence"].tolist()}

    assert len(ids) == 64 and all(replay.trace(id) == live.trace(id) for id in ids)
    for unknown in (58, 2**40, 2**48 + 6):
        with pytest.raises(IndexError):
            replay.trace(unknown)


def test_an_unfinished_format_1_recording_is_not_continued_and_can_be_ended(settings, tmp_path, caplog):
    folder = shutil.copytree(FIXTURE, tmp_path / "old")
    edit_manifest(folder, lambda m: m.update(complete=False, train=m["train"][:2], rows=20))
    before, absent = contents(folder), settings | {"models": [str(tmp_path / "gone")]}

    with pytest.raises(InputError, match=r"format 1, which can be replayed but not continued.*--rows 20"):
        run_record(absent, folder)
    assert contents(folder) == before
    with caplog.at_level("INFO"):
        record.run(build_parser().parse_args(["record", "--out", str(folder), "--rows", "20"]))

    assert "demo" not in caplog.text
    assert torch.equal(read_rows(ReplayStream(str(folder)))[2], read_plainly(FIXTURE)["activations"][:20])
    assert set(Recording(folder).file(1).source_index.tolist()) == {-1}
    with pytest.raises(InputError, match="format 1, which holds rows and not their sequences"):
        ReplayStream(str(folder)).trace(0)


def test_a_change_to_any_digit_or_letter_of_a_manifests_values_is_refused(tmp_path):
    folder = record_stream(Counting(2), tmp_path / "out", 48)
    text = (path := folder / "manifest.json").read_text()
    key = range(start := text.rindex('"checksum"'), start + len('"checksum"'))  # Without it, no value is other.

    for at in (found.start() for found in re.finditer(r"\w", text) if found.start() not in key):
        path.write_text(text[:at] + ("3" if text[at] != "3" else "4") + text[at + 1 :])
        with pytest.raises(RecordingError):
            Recording(folder)
    path.write_text(json.dumps(json.loads(text), indent=4, sort_keys=True), newline="\r\n")
    assert Recording(folder).factors == (1.0, 0.5)


def test_a_manifest_with_no_checksum_opens_and_is_continued(settings, made, recording, capsys):
    edit_manifest(recording, lambda manifest: manifest.pop("checksum"))
    verify.run(argparse.Namespace(recording=recording, deep=True))
    edit_manifest(recording, lambda m: m.update(complete=False, rows=150, train=m["train"][:3]))

    assert "has no checksum" in capsys.readouterr().out
    assert contents(run_record(settings, recording)) == contents(made[1])
