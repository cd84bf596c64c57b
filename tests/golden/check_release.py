"""Trainers and servers are upgraded at different times, so each must work with the other's release 92aa616."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.golden.expected import INPUTS, RELEASE

TODAY = Path(__file__).parents[2]
SERVER = """
import sys, activation_server.__main__ as command
assert command.__file__.startswith(sys.argv[1]), command.__file__
command.main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    if not shutil.which("git") or subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=TODAY).returncode:
        pytest.skip(f"Release {RELEASE} is not in this checkout's git history. Use a full clone to check it.")
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE, "client", "server"], cwd=TODAY)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return {"released": folder, "today": TODAY}


def environment_of(root):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "client"), str(root / "server")])}


@pytest.mark.parametrize(("client", "server"), [("released", "today"), ("today", "released")])
def test_a_client_gets_the_released_stream_from_the_other_releases_server(roots, tmp_path, client, server):
    serve = [sys.executable, "-c", SERVER, roots[server], "serve", "mixed.toml", "--port", "0", "--state-dir", tmp_path]
    serve += ["--data-port", "0"] * (server == "today")
    with subprocess.Popen(serve, cwd=INPUTS, env=environment_of(roots[server]), stdout=subprocess.PIPE) as process:
        try:
            line = process.stdout.readline().decode()
            assert line.startswith("listening on ")
            train = [sys.executable, "-m", "tests.golden.trainer", line.split()[-1], roots[client]]
            subprocess.run(train, cwd=TODAY, env=environment_of(roots[client]), check=True, timeout=150)
        finally:
            process.kill()
