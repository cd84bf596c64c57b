"""Builds the image and runs commands in it, with Docker or, where no engine runs, with buildah."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
IMAGE = "localhost/activation-server-check"


def output_of(*command):
    return subprocess.check_output(command, text=True).strip()


def flags(name, values):
    return [part for value in values for part in (name, value)]


class Docker:
    """The server listens on the container's own network, and its port is published on the host's loopback."""

    host = "0.0.0.0"

    def build(self, *arguments):
        subprocess.run(
            ["docker", "build", *arguments, "-f", "docker/Dockerfile", "-t", IMAGE, "."], cwd=ROOT, check=True
        )
        self.config = json.loads(output_of("docker", "inspect", IMAGE))[0]["Config"]

    @contextlib.contextmanager
    def container(self, arguments, folder, port, environment):
        """Makes the container that `start` runs. With no `port`, it has no network."""
        network = ["--publish", f"127.0.0.1:{port}:{port}"] if port else ["--network", "none"]
        options = [*network, "--volume", f"{folder}:/workspace:ro", *flags("--env", environment)]
        self._name = output_of("docker", "create", "--init", *options, IMAGE, *arguments)
        try:
            yield ["docker", "start", "--attach", self._name]
        finally:
            output_of("docker", "rm", "--force", self._name)

    def beside(self, command):
        """The command line that runs `command` in the running container."""
        return ["docker", "exec", self._name, *command]

    def terminate(self, process):
        output_of("docker", "kill", "--signal", "TERM", self._name)


class Buildah:
    """The server runs in a chroot, as the image's user, and listens on the host's loopback. This needs root."""

    host = "127.0.0.1"

    def __init__(self, base):
        self._base = base
        os.environ["BUILDAH_ISOLATION"] = "chroot"

    def build(self, *arguments):
        options = ["--layers", "--format", "docker", "--from", self._base, *arguments]  # OCI has no HEALTHCHECK.
        subprocess.run(["buildah", "bud", *options, "-f", "docker/Dockerfile", "-t", IMAGE, "."], cwd=ROOT, check=True)
        self.config = json.loads(output_of("buildah", "inspect", "--type", "image", IMAGE))["Docker"]["config"]

    @contextlib.contextmanager
    def container(self, arguments, folder, port, environment):
        self._name = output_of("buildah", "from", "--pull-never", IMAGE)
        self._options = ["--network", "host", "--volume", f"{folder}:/workspace:ro", *flags("--env", environment)]
        command = self.beside([*self.config["Entrypoint"], *(arguments or self.config["Cmd"])])
        try:
            yield command if port else ["unshare", "--net", *command]
        finally:
            output_of("buildah", "rm", self._name)

    def beside(self, command):
        return ["buildah", "run", *self._options, self._name, "--", *command]

    def terminate(self, process):
        """buildah passes on no signal, so it goes to the server: the first descendant that is not buildah's own."""
        descendants = psutil.Process(process.pid).children(recursive=True)
        next(child for child in descendants if not child.cmdline()[0].startswith("buildah")).send_signal(signal.SIGTERM)
