"""`activation_server.start` in a real Jupyter kernel. `make recipes` runs this."""

import os
import signal

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.servers import eventually, write_config

CELL = """
import activation_server
from activation_client import BufferClient

server = activation_server.start({config!r}, seed={seed})
buffer = BufferClient(server.address)
print(buffer.next_batch().token_ids.tolist())
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run(client, code):
    shown = {"stdout": "", "stderr": ""}

    def show(message):
        if message["msg_type"] == "stream":
            shown[message["content"]["name"]] += message["content"]["text"]

    reply = client.execute_interactive(code, output_hook=show, timeout=120)["content"]
    assert reply["status"] == "ok", reply
    return shown


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_cell_can_be_run_twice_edited_and_interrupted_and_a_killed_kernel_leaves_nothing(kernel, settings, tmp_path):
    manager, client = kernel
    config, parent = str(write_config(tmp_path / "config.toml", settings)), psutil.Process(manager.provisioner.pid)

    first, second = (run(client, CELL.format(config=config, seed=1)) for _ in range(2))

    assert "Estimating norms" in first["stderr"]
    assert "Using the norm estimate" in second["stderr"]
    assert first["stdout"] == second["stdout"] != ""
    (unedited,) = parent.children()

    assert run(client, CELL.format(config=config, seed=2))["stdout"] != first["stdout"]
    eventually(lambda: not is_running(unedited), 30)
    (server,) = parent.children()

    manager.interrupt_kernel()
    assert run(client, "print(len(list(buffer)))")["stdout"] == "63\n"

    os.kill(parent.pid, signal.SIGKILL)
    eventually(lambda: not is_running(server), 30)
