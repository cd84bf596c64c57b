"""Jobs of two ranks under torchrun. `python -m tests.ranks SCRIPT ARGUMENTS` is one rank."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

from tests.servers import eventually


def two_ranks(script, *arguments, torchrun_flags=(), environment=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *torchrun, *torchrun_flags, "-m", "tests.ranks", script, *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        list(map(str, command)),
        cwd=Path(__file__).parents[1],
        env=os.environ | loopback | (environment or {}),
        capture_output=True,
        text=True,
        timeout=150,
    )


def _gloo_has_ended():
    """A gloo worker that frees a tensor while Python exits aborts the process. That is rare, so look for the worker."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread has just ended, so look again.
        return all(name.read_text() != "pt_gloo_runloop\n" for name in Path("/proc/self/task").glob("*/comm"))


def _run_as_rank():
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
    eventually(_gloo_has_ended, seconds=20)


if __name__ == "__main__":
    _run_as_rank()
