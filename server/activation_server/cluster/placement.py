"""Starts Ray or joins it, and asks it for the shards."""

import contextlib
import importlib.util
import logging
import os
import re
import secrets
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from activation_server.cluster.options import ClusterOptions
from activation_server.cluster.shard import Assignment, ServingShard
from activation_server.config import Config
from activation_server.errors import InputError, one_line
from activation_server.storage.private_folder import private_folder
from activation_server.transport.access import Access

log = logging.getLogger(__name__)


_HEAD = """
import logging, sys, ray
# No rows go through the object store, and one of the default size does not fit a container's /dev/shm.
started = ray.init(
    "local", num_cpus=int(sys.argv[1]), object_store_memory=128 << 20, include_dashboard=False,
    log_to_driver=False, logging_level=logging.ERROR,
)
print(started.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""
"""A local Ray's first process. It lives until its input is closed, as it is when the front ends in any way."""
_STOP_SECONDS = 15.0
_heads: list[subprocess.Popen[str]] = []


def prepare_for_ray(options: ClusterOptions, shards: int) -> None:
    """Sets the variables that Ray reads on import. Call it before there are other threads, which may read them too."""
    if shards == 1:
        return
    if not importlib.util.find_spec("ray"):
        raise InputError("More than one shard needs the [ray] extra. In the repository, run: pip install '.[ray]'")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # Or SIGTERM prints a stack trace.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Or the shards' lines come late, and out of order.
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if not options.ray_address:
        # Otherwise Ray listens on every interface, and finds its own address by way of a public one.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray runs the code of whoever reaches it. This token keeps out the host's other users.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())


def place_shards(config: Config, options: ClusterOptions, access: Access) -> tuple[list[Any], str]:
    """The actors, and what each needs. `prepare_for_ray` must have been called."""
    if options.ray_address:
        cpus = options.shard_cpus or 1
        _join(options.ray_address)
    else:
        cpus = options.shard_cpus or max(1, (psutil.cpu_count(logical=False) or 1) // config.shards)
        _join(_start_locally(config.state_dir, cpus * config.shards))
    import ray

    available = int(ray.cluster_resources().get("GPU", 0))
    gpus = gpus_per_shard(config, available > 0)
    if not options.ray_address and gpus * config.shards > available:
        raise InputError(
            f"{config.shards} shards need {gpus * config.shards} GPUs, and this host has {available}. "
            "Lower shards, give --ray-address, or set device = 'cpu'."
        )
    variables = {"OMP_NUM_THREADS": str(cpus), "TQDM_DISABLE": "1"}  # Ray forwards whole lines, and a bar has none.
    if not options.ray_address:
        variables["HOME"] = str(Path.home())
    actor = ray.remote(ServingShard).options(
        num_cpus=cpus, num_gpus=gpus, max_restarts=-1, runtime_env={"env_vars": variables}
    )
    front_node = ray.util.get_node_ip_address()
    assignments = [Assignment(config, shard, options, access, front_node, Path.cwd()) for shard in range(config.shards)]
    return [actor.remote(assignment) for assignment in assignments], f"{gpus} GPU and {cpus} CPU"


def leave_ray() -> None:
    """Ends the shards, and a local Ray."""
    if (ray := sys.modules.get("ray")) and hasattr(ray, "shutdown") and ray.is_initialized():
        ray.shutdown()
    while _heads:
        with contextlib.suppress(subprocess.TimeoutExpired):
            _heads.pop().communicate(timeout=_STOP_SECONDS)


def gpus_per_shard(config: Config, cluster_has_gpus: bool) -> int:
    """Ray shows a shard only its own GPUs, so 'cuda:1' is its second."""
    default = ["cuda" if cluster_has_gpus else "cpu"]
    devices = [device for model in config.models for device in config.devices_of(model) or default]
    devices.append(config.buffer_device or "cpu")
    matches = [re.fullmatch(r"cuda(?::(\d+))?", device) for device in devices]
    return max((1 + int(match[1] or 0) for match in matches if match), default=0)


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"Ray cannot be joined at {address!r}: {one_line(error)}") from error


def _start_locally(state_dir: Path, cpus: int) -> str:
    """Returns its address. It starts in another process, because it needs another HOME."""
    # Even with statistics off, Ray asks the clouds' metadata addresses where it is, unless it finds this file.
    try:
        home = private_folder(state_dir.absolute(), "ray-home")
        if not (bootstrap := home / "ray_bootstrap_config.yaml").exists():
            bootstrap.write_text("{}\n")
    except OSError as error:
        raise InputError(f"state_dir cannot be written: {error}") from error
    head = subprocess.Popen(
        [sys.executable, "-P", "-c", _HEAD, str(cpus)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()},
        start_new_session=True,  # Ctrl-C is the front's to handle.
    )
    _heads.append(head)
    if not (head.stdout and (address := head.stdout.readline().strip())):
        raise InputError("A local Ray could not be started. The lines above this one say why.")
    return address
