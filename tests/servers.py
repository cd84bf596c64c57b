"""Real server processes for tests. They are forked from one that has done the imports, which saves seconds each."""

import json
import multiprocessing
import os
import re
import signal
import time
from pathlib import Path

import pytest

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.preloaded"])


def eventually(probe, seconds=90):
    """The first true result of `probe()`. The limit only ends a hang."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"{probe} never came true"
        time.sleep(0.02)
    return result


def times_out_saying(call, words):
    """Makes the call until its timeout gives that reason. On a loaded machine, it may pass before there is one."""

    def gives_reason():
        with pytest.raises(TimeoutError) as error:
            call()
        return words in str(error.value)

    eventually(gives_reason)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def write_config(path, settings):
    path.write_text("".join(f"{key} = {as_toml(value)}\n" for key, value in settings.items()))
    return path


def _run_redirected(target, argument, stem, environment, cwd):
    os.chdir(cwd)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(stem + suffix, os.O_WRONLY | os.O_APPEND), descriptor)
    target(argument)


def _main(argv):
    from activation_server.__main__ import main

    main(argv)


class Process:
    """`activation-server ARGUMENTS`, or `target(arguments)`, with its output in files that start with `stem`."""

    def __init__(self, stem, arguments, environment=None, target=_main, cwd="."):
        self._stem = str(stem)
        for suffix in (".out", ".err"):
            Path(self._stem + suffix).write_bytes(b"")
        if target is _main:
            arguments = [str(argument) for argument in arguments]
        self._process = PROCESSES.Process(
            target=_run_redirected, args=(target, arguments, self._stem, environment or {}, cwd)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return Path(self._stem + ".out").read_text()

    @property
    def stderr(self):
        return Path(self._stem + ".err").read_text()

    @property
    def exit_code(self):
        """None while it runs."""
        return self._process.exitcode

    @property
    def address(self):
        """Waits until the port is bound, which is before the models are loaded."""
        return self._find(lambda: re.search(r"Bound to (\S+)\. ", self.stderr) or self._listening())

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def ready(self):
        self._find(self._listening)
        return self

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self, seconds=90):
        self._process.join(seconds)
        assert self._process.exitcode is not None, f"still running:\n{self.stderr}"
        return self._process.exitcode

    def kill(self):
        if self._process.is_alive():
            self.signal(signal.SIGKILL)
        self._process.join()

    def _listening(self):
        return re.search(r"listening on (\S+)\n", self.stdout)

    def _find(self, search):
        eventually(lambda: search() or not self._process.is_alive())
        assert search(), f"exited with {self._process.exitcode}:\n{self.stderr}"
        return search()[1]
