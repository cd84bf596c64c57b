"""The demo, on tiny models. Its processes each import torch afresh, so `make recipes` runs it, not `make test`."""

import contextlib
import json
import os
import signal

import psutil
import pytest

from tests.examples.scripts import run_script
from tests.servers import eventually, write_config


@pytest.fixture
def demo(launch, settings, tmp_path):
    """Starts the demo on tiny models, and returns it with its server and three trainers."""
    children = []

    def demo(*flags):
        config = write_config(tmp_path / "demo.toml", settings | {"validation_rows": 64, "window_bytes": "1MiB"})
        arguments = ["--config", config, "--out", tmp_path / "demo", "--batch-size", 8, "--latents", 48, *flags]
        process = launch("demo.py", *arguments, target=run_script)
        parent = psutil.Process(process.pid)
        children.extend(eventually(lambda: len(found := parent.children()) >= 4 and found))
        return process, children

    yield demo
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


def test_three_trainers_share_one_harvest_and_nothing_is_left_running(demo, tmp_path):
    process, children = demo("--steps", 56)

    assert process.wait(170) == 0, process.stderr
    penalties = [json.loads(path.read_text())["l1"] for path in tmp_path.glob("demo/*/*/metrics.json")]
    assert sorted(penalties) == [0.5, 1, 2]
    assert "harvested 448 rows" in process.stdout  # 512, less the validation split.
    assert not any(child.is_running() for child in children)


def test_a_trainer_that_dies_stops_the_others_and_the_server(demo):
    process, children = demo()
    os.kill(next(child.pid for child in children if "--l1" in child.cmdline()), signal.SIGKILL)

    assert process.wait() == 1 and "stopped with status -9" in process.stderr
    assert not any(child.is_running() for child in children)
