"""Runs a command where there is no network but loopback: `python -m benchmarks.isolation COMMAND...`

Ray contacts other hosts by default, even with its statistics off, so its tests and benchmarks run only in here.
It needs Linux, and permission to make a user namespace.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_QUIET_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it finds its own address by way of a public one.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Or `ray start` reports that statistics are off.
}


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(command: list[str]) -> list[str]:
    return ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-m", __spec__.name, "--inside", *command]


def _run_inside(command: list[str]) -> int:
    if not is_isolated():
        sys.exit("error: the namespace has more interfaces than loopback")
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    models = os.environ.get("HF_HOME") or str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    with tempfile.TemporaryDirectory(prefix="ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # Or it probes the clouds' metadata addresses.
        own = {"HOME": home, "RAY_TMPDIR": home, "HF_HOME": os.path.expanduser(models), "HF_HUB_OFFLINE": "1"}
        return subprocess.run(command, env=os.environ | _QUIET_RAY | own).returncode


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        sys.exit(_run_inside(sys.argv[2:]))
    os.execvp("unshare", isolated(sys.argv[1:]))
