"""Keeps the GPU script working on machines without one."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_tiny_mode_checks_values_and_reports_every_ratio():
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)

    assert len(re.findall(r"\d rows/s|\) rows/s", report)) == 7
    assert len(re.findall(r"at least [\d.]+: (met|MISSED)", report)) == 3
    assert float(re.search(r"error against float32: served ([\d.]+)", report)[1]) < 0.02
