"""Trainers and servers are upgraded at different times. Release 0.2.0 and today must each say which to upgrade."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "f55faf5"
TODAY = Path(__file__).parents[2]
RECORDING = TODAY / "tests/recording/format-1"
SERVER = """
import sys, activation_server.__main__ as command
assert command.__file__.startswith(sys.argv[1]), command.__file__
command.main(sys.argv[2:])
"""
TRAINER = """
import sys, activation_client
assert activation_client.__file__.startswith(sys.argv[1]), activation_client.__file__
calls = [
    lambda client: client.next(),
    lambda client: client.info,
    lambda client: client.sequence(0),
    lambda client: client.activations("abc"),
    lambda client: list(client.sequences(1)),
    lambda client: client.evaluate(lambda acts: acts),
]
for call in calls:
    try:
        call(activation_client.BufferClient(sys.argv[2], device="cpu", timeout=60))
    except activation_client.ActivationError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    if not shutil.which("git") or subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=TODAY).returncode:
        pytest.skip(f"Release {RELEASE} is not in this checkout's git history. Use a full clone to check it.")
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE, "client", "server"], cwd=TODAY)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def environment_of(root):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "client"), str(root / "server")])}


def command_of(root, *arguments):
    return [sys.executable, "-c", SERVER, root, *arguments]


@contextlib.contextmanager
def listening(root, *arguments):
    """Gives the address."""
    command = command_of(root, *arguments, "--port", "0")
    with subprocess.Popen(command, env=environment_of(root), stdout=subprocess.PIPE) as process:
        try:
            line = process.stdout.readline().decode()
            assert line.startswith("listening on ")
            yield line.split()[-1]
        finally:
            process.kill()


def errors_of(root, address):
    """What each of the client's six calls raises, and then what `status` and `relay` print."""
    options = {"env": environment_of(root), "capture_output": True, "text": True, "timeout": 150}
    trainer = subprocess.run([sys.executable, "-P", "-c", TRAINER, root, address], check=True, **options)
    commands = [
        subprocess.run(command_of(root, *arguments), **options)
        for arguments in (["status", address], ["relay", address, "--port", "0"])
    ]
    assert [command.returncode for command in commands] == [1, 1]
    return trainer.stdout.splitlines() + [command.stderr for command in commands]


def test_todays_server_tells_the_released_client_to_upgrade(released):
    with listening(TODAY, "serve", "--replay", RECORDING) as address:
        assert ["Upgrade the client" in error for error in errors_of(released, address)] == [True] * 8


def test_todays_client_says_to_upgrade_the_released_server(released):
    with listening(released, "serve", "--replay", RECORDING) as address:
        assert ["Upgrade the server" in error for error in errors_of(TODAY, address)] == [True] * 8
