"""What the compose files run: who may connect, and what is started again."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.rpc.test_access import is_refused

ROOT = Path(__file__).parents[2]
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
HAS_COMPOSE = shutil.which(COMPOSE[0]) and not subprocess.run([*COMPOSE, "version"], capture_output=True).returncode


@pytest.mark.skipif(not HAS_COMPOSE, reason="this reads the files with Docker Compose")
@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "docker/host-network.yaml"]])
@pytest.mark.parametrize(
    ("variables", "refused"),
    [
        ({}, False),
        ({"ACTIVATION_HOST": "127.0.0.1"}, False),
        ({"ACTIVATION_HOST": "0.0.0.0"}, True),
        ({"ACTIVATION_HOST": "192.0.2.1", "ACTIVATION_UPSTREAM_TOKEN": "theirs"}, True),
        ({"ACTIVATION_HOST": "0.0.0.0", "ACTIVATION_TOKEN": "secret"}, False),
        ({"ACTIVATION_HOST": "0.0.0.0", "ACTIVATION_ARGS": "--no-token"}, False),
    ],
)
def test_only_a_service_that_is_published_on_loopback_needs_no_token(monkeypatch, files, variables, refused):
    command = [*COMPOSE, *(f"--file={file}" for file in files), "--env-file", os.devnull, "--profile", "*", "config"]
    environment = os.environ | variables | {"ACTIVATION_UPSTREAM": "localhost:1"}
    services = json.loads(subprocess.check_output([*command, "--format=json"], cwd=ROOT, env=environment))["services"]

    assert len(services) == 3
    for service in services.values():
        inside = {name: value for name, value in service["environment"].items() if value}
        assert is_refused(monkeypatch, service["command"], inside) == refused
        assert service["entrypoint"][-2:] == ["keep-running", "activation-server"]


def test_the_images_own_command_needs_a_token(monkeypatch):
    command = json.loads((ROOT / "docker/Dockerfile").read_text().rpartition("\nCMD ")[2])

    assert is_refused(monkeypatch, command, {"ACTIVATION_HOST": "127.0.0.1"})


def keep_running(script, long_run_seconds, folder):
    environment = os.environ | {"LONG_RUN_SECONDS": str(long_run_seconds)}
    command = ["sh", ROOT / "docker/keep-running.sh", "sh", "-c", script]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("ending", "long_run_seconds", "runs", "status"),
    [("kill -9 $$", 0, 6, 0), ("exit 70", 0, 6, 0), ("exit 70", 600, 1, 70), ("exit 1", 0, 1, 1), ("exit 2", 0, 1, 2)],
)
def test_only_a_crash_after_a_long_run_is_restarted_with_no_limit(tmp_path, ending, long_run_seconds, runs, status):
    script = f"echo run | tee -a runs; [ $(wc -l < runs) = 6 ] || {ending}"
    with keep_running(script, long_run_seconds, tmp_path) as process:
        assert (process.stdout.read().count("run"), process.wait()) == (runs, status)


def test_stopping_reaches_the_server_and_waits_for_it(tmp_path):
    script = "trap 'sleep 0.1; echo stopped; exit 0' TERM; echo run; while :; do sleep 0.05; done"
    with keep_running(script, 0, tmp_path) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)

        assert (process.wait(), process.stdout.read()) == (0, "stopped\n")
