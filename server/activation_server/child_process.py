"""`activation_server.start`: a server in a child process, for a script or a notebook.

The package imports this module, so whatever is slow to import is imported where it is used.
"""

import codecs
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from activation_server.errors import InputError, explain, missing_extra

if TYPE_CHECKING:
    from activation_server.config import Config

_STOP_SECONDS = 10.0
_unscoped: "weakref.WeakSet[Server]" = weakref.WeakSet()
"""Servers that run outside a `with` block."""


def start(config: str | os.PathLike[str] | None = None, **keys: Any) -> "Server":
    """Starts a server on a free loopback port, and returns when it is ready. Its log goes to `sys.stderr`.

    A notebook's cell can be run again: if a server with this config is running outside a `with` block, that one is
    restarted at its old address, and no `with` block ends it.

    Args:
        config: A TOML file. With no file, `models` or `data`, the demo runs.
        keys: Config keys, which override the file's.

    Raises:
        activation_client.RequestError: The config, its models or its data cannot be used.
        activation_client.ServerError: The server ended for another reason.
    """
    checked = _checked(config, keys)
    server = next((each for each in _unscoped if each._config == checked), None) or Server(checked)
    server._is_shared = server in _unscoped
    server._restart()
    return server


class Server:
    """What `start` returns. It ends with its `with` block, `close()` or this process, however that ends.

    It also ends once nothing refers to it or to its `address`, as when a cell is edited and run again.
    """

    def __init__(self, config: "Config") -> None:
        self._config = config
        self._port = 0
        self._is_shared = False
        """An earlier `start` returned it too, so a `with` block must leave it running."""
        self._stop: weakref.finalize | None = None

    @property
    def address(self) -> str:
        """`HOST:PORT`, for a `BufferClient`."""
        address = _Address(f"127.0.0.1:{self._port}")
        address.server = self
        return address

    def close(self) -> None:
        """Returns when the server's memory is free."""
        _unscoped.discard(self)
        if self._stop:
            self._stop()

    def __enter__(self) -> Self:
        if not self._is_shared:
            _unscoped.discard(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_shared:
            self.close()

    def __repr__(self) -> str:
        return f"<Server at {self.address}{'' if self._stop and self._stop.alive else ', closed'}>"

    def _restart(self) -> None:
        self.close()
        child = _Child()
        self._stop = weakref.finalize(self, child.stop)  # Also runs at exit.
        try:
            self._port = child.serve(self._config, self._port)
        except BaseException:
            self.close()
            raise
        _unscoped.add(self)


class _Address(str):
    """Keeps its server alive, so that `BufferClient(start(...).address)` works."""

    server: Server

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class _Child:
    """The server's process. It is sent its config on its input, and answers on a pipe of its own."""

    def __init__(self) -> None:
        self._parent, (ours, theirs) = os.getpid(), os.pipe()
        self._result = open(ours, "rb")  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as child; child._main({self._parent}, {theirs})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs],
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                start_new_session=True,  # Or interrupting a cell, which signals the kernel's group, would stop it.
            )
        finally:
            os.close(theirs)
        self._printer = threading.Thread(target=self._print_log, name="activation-server log", daemon=True)
        self._printer.start()

    def serve(self, config: "Config", port: int) -> int:
        """Returns the port, once the server is ready."""
        from activation_client import ServerError

        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pickle.dump((config, port), pipe)
        result = None
        with self._result, contextlib.suppress(EOFError):
            result = pickle.load(self._result)
        if isinstance(result, int):
            return result
        status = self._process.wait()
        self._printer.join(_STOP_SECONDS)
        raise result or ServerError(f"The server ended with status {status} before it was ready. See its log.")

    def stop(self) -> None:
        if os.getpid() != self._parent:  # A fork of the parent has let go of its copy.
            return
        self._process.terminate()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()

    def _print_log(self) -> None:
        """A notebook shows what goes through `sys.stderr`, and not what a child writes to its descriptor."""
        assert self._process.stdout
        with self._process.stdout as pipe:
            for text in codecs.iterdecode(iter(lambda: os.read(pipe.fileno(), 65536), b""), "utf-8", "replace"):
                with contextlib.suppress(OSError, ValueError):  # The pipe must be emptied even so.
                    print(text, end="", file=sys.stderr, flush=True)


def _checked(file: str | os.PathLike[str] | None, keys: dict[str, Any]) -> "Config":
    from activation_client import RequestError

    if message := missing_extra():
        raise RequestError(message)
    from activation_server.commands.settings import demo_config
    from activation_server.config.loading import read_file, validate

    if not isinstance(file, str | os.PathLike | None):
        raise RequestError(f"config must be a file's path, not a {type(file).__name__}. Give keys as start(**keys).")
    try:
        if file is None and not keys.keys() & {"models", "data"}:
            return demo_config(_plain(keys))
        return validate(({} if file is None else read_file(Path(file))) | _plain(keys))
    except InputError as error:
        raise RequestError(str(error)) from None


def _plain(value: Any) -> Any:
    """With paths and tuples as a TOML file would have them."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _main(parent: int, descriptor: int) -> NoReturn:
    """The child's side. It writes the port to `descriptor`, or else the error for the parent to raise."""
    from activation_client import RequestError, ServerError
    from activation_server.__main__ import exit_after

    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    config, port = pickle.load(sys.stdin.buffer)

    def tell(result: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # The parent reads only the first.
            os.write(descriptor, pickle.dumps(result))

    def run() -> None:
        from activation_server.commands.serve import serve_on_loopback

        try:
            serve_on_loopback(config, port, tell)
        except Exception as error:
            tell((RequestError if isinstance(error, InputError) else ServerError)(explain(error)))
            raise

    exit_after(run)


def _end_with(parent: int) -> None:
    """Waiting for a pipe to close would not do, because the parent's forks hold it open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os._exit(1)
