"""Trainers and servers are upgraded at different times, so each must work with the other's release 92aa616."""

import contextlib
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


def command_of(root, *arguments):
    return [sys.executable, "-c", SERVER, root, *arguments, "--port", "0"]


@contextlib.contextmanager
def listening(root, *arguments):
    """Gives the address."""
    command = command_of(root, *arguments)
    with subprocess.Popen(command, cwd=INPUTS, env=environment_of(root), stdout=subprocess.PIPE) as process:
        try:
            line = process.stdout.readline().decode()
            assert line.startswith("listening on ")
            yield line.split()[-1]
        finally:
            process.kill()


def train(root, address):
    command = [sys.executable, "-m", "tests.golden.trainer", address, root]
    subprocess.run(command, cwd=TODAY, env=environment_of(root), check=True, timeout=150)


def test_the_released_client_gets_its_stream_from_todays_server_and_through_a_relay(roots, tmp_path):
    with listening(TODAY, "serve", "mixed.toml", "--state-dir", tmp_path, "--data-port", "0") as address:
        train(roots["released"], address)
        with listening(TODAY, "relay", address) as relay:
            train(roots["released"], relay)


def test_the_released_server_serves_todays_client_and_a_relay_says_to_upgrade_it(roots, tmp_path):
    with listening(roots["released"], "serve", "mixed.toml", "--state-dir", tmp_path) as address:
        train(TODAY, address)
        command = command_of(TODAY, "relay", address)
        relay = subprocess.run(command, env=environment_of(TODAY), capture_output=True, text=True, timeout=150)

    assert relay.returncode == 1 and "Upgrade that server" in relay.stderr
