"""Follows each guide as a reader would, on the real models that it names. `make recipes` runs this."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recipes.pages import ROOT

SHOWN = {
    "diffing": [
        r"assistant",
        r"' tuple' +latent +\d+ is \d",
        r"clean: '.* -\d.*without latent \d+: '",
        r"gpt2: loss recovered.*70m: loss recovered",
    ],
    "sweeps": [r"(l1=[\d.]+ has trained on 51,200 rows.*){3}", r"harvested"],
    "transcoders": [
        r"KL with each MLP replaced: \[(\d[\d.e-]+,? ?){6}\]",
        r"L0 goes from 16.0 to 1[4-7]",
        r"\[256, 512\].*\[256, 2048\]",
    ],
    "evaluation": [r"loss recovered [5-9]\d%", r"(The strongest activation is on.*){2}"],
    "recordings": [r"98304 rows in three epochs", r"\[32768, 1, 512\]"],
    "scaling": [r"\[256, 1, 512\]"],
}


def with_free_ports(text):
    with contextlib.ExitStack() as probes:
        for port in set(re.findall(r"\b5006\d\b", text)):
            probe = probes.enter_context(socket.create_server(("127.0.0.1", 0)))
            text = text.replace(port, str(probe.getsockname()[1]))
    return text


def test_every_guide_is_followed():
    assert {path.stem for path in (ROOT / "docs/guides").iterdir()} == set(SHOWN)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("guide", SHOWN)
def test_a_guide_shows_what_it_says(guide, tmp_path):
    page = with_free_ports((ROOT / f"docs/guides/{guide}.md").read_text(encoding="utf-8"))
    script = "set -e\n"
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            script += re.sub(r"--steps \d+", "--steps 10", code)
        else:
            (tmp_path / re.match(r"# (\w+\.\w+)\n", code)[1]).write_text(code, encoding="utf-8")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "start_new_session": True}

    with (tmp_path / "output").open("wb") as file:
        shell = subprocess.Popen(["bash", "-c", script], stdout=file, stderr=file, **options)
    try:
        shell.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "output").read_text(encoding="utf-8")

    assert shell.returncode == 0, output[-4000:]
    assert [shown for shown in SHOWN[guide] if not re.search(shown, output, re.DOTALL)] == [], output[-4000:]
