"""The container image, from its build to its stop. `make check-image` runs this, and `.ci/run` does not.

`IMAGE_BASE` chooses buildah, and names the image to build on. `IMAGE_BUILD_ARGS` are more flags for the build.
"""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess

import psutil
import pytest

from tests.golden.expected import INPUTS, assert_rows, client_of, read_to_end
from tests.packaging.engines import Buildah, Docker

TOKEN = "a-secret-for-this-check"

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def engine():
    engine = Buildah(base) if (base := os.environ.get("IMAGE_BASE")) else Docker()
    engine.build(*shlex.split(os.environ.get("IMAGE_BUILD_ARGS", "")))
    return engine


@pytest.fixture
def start(engine, tmp_path):
    """Starts the image with the golden tests' tiny models and data in its working folder."""
    folder = shutil.copytree(INPUTS, tmp_path / "workspace")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)  # The image has a user of its own.

    def kill(process):
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()

    with contextlib.ExitStack() as stack:

        def start(*arguments, port=None, environment=()):
            command = stack.enter_context(engine.container(arguments, folder, port, environment))
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            stack.callback(kill, stack.enter_context(process))
            return process

        yield start


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_it_serves_the_released_stream_as_its_own_user_and_stops_on_sigterm(engine, start):
    port = free_port()
    environment = [f"ACTIVATION_TOKEN={TOKEN}", f"HEALTH_ADDRESS=127.0.0.1:{port}"]
    server = start(
        "serve", "mixed.toml", "--host", engine.host, "--port", str(port), port=port, environment=environment
    )
    for line in server.stdout:
        print(line, end="")
        if line.startswith("listening on "):
            break
    assert server.poll() is None
    health_check = engine.beside(engine.config["Healthcheck"]["Test"][1:])

    with client_of(f"127.0.0.1:{port}", token=TOKEN) as client:
        assert_rows(read_to_end(client), "mixed")
    assert subprocess.check_output(health_check, text=True) == "SERVING\n"
    assert subprocess.check_output(engine.beside(["id", "-u"]), text=True) == "1000\n"

    engine.terminate(server)
    log = server.communicate(timeout=60)[0]
    assert server.returncode == 0, log


def test_its_own_command_refuses_to_serve_without_a_token(start):
    server = start()
    log = server.communicate(timeout=300)[0]

    assert server.returncode == 1 and "ACTIVATION_TOKEN" in log and "--no-token" in log, log
