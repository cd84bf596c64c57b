"""The GPU service's entry point."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "docker" / "require-gpu.sh"


def test_without_a_usable_gpu_it_says_why_and_starts_nothing():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    result = subprocess.run(["sh", SCRIPT, "echo", "started"], env=environment, capture_output=True, text=True)

    assert (result.returncode, result.stdout) == (1, "")
    assert "CUDA" in result.stderr.splitlines()[0] and "driver 580" in result.stderr
