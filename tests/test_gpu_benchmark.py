"""Keeps the GPU benchmark working on machines without one. `--tiny` runs the parts that are left out here."""

import re
import signal

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import parts


def test_the_tiny_mode_checks_values_and_reports_every_ratio(tmp_path, capsys):
    assert parts.main("gemma", "tiny", str(tmp_path), "--model-batch-size", "3") == 0

    report = capsys.readouterr().out
    assert "with model_batch_size 3" in report
    assert len(re.findall(r"\) rows/s", report)) == 7
    assert len(re.findall(r"at least [\d.]+: (met|MISSED)", report)) == 3
    assert float(re.search(r"error against float32.* served ([\d.]+)", report)[1]) < 0.02


def test_every_part_can_be_named():
    assert set(command.PARTS) == {"tests", *parts.MEASUREMENTS}


def test_a_part_that_fails_does_not_stop_the_next(capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)

    with pytest.raises(SystemExit, match="failed: gpt2, packed"):
        command.main(["--tiny", "--limit", "0", "gpt2", "packed"])
    assert capsys.readouterr().out.count("FAILED: stopped after 0 s") == 2
