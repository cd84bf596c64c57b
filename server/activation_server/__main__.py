"""The `activation-server` command."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from activation_server.errors import InputError, missing_extra, printable
from activation_server.logging_setup import log, log_to_stderr


def main(argv: list[str] | None = None) -> NoReturn:
    if message := missing_extra():
        sys.exit(f"error: {message}")
    from activation_server.commands.parser import build_parser

    arguments = build_parser().parse_args(argv)
    exit_after(lambda: importlib.import_module(f"activation_server.commands.{arguments.command}").run(arguments))


def exit_after(command: Callable[[], object]) -> NoReturn:
    # As a container's first process it would otherwise ignore this. Once it serves, it stops more gently.
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    log_to_stderr()
    try:
        code = _run(command)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
        sys.stderr.flush()
    # A thread may be deep in a download or a forward pass, and would abort the interpreter's own shutdown.
    # Everything on disk is written so that it survives kill -9.
    os._exit(code)


def _run(command: Callable[[], object]) -> int:
    from tqdm.contrib.logging import logging_redirect_tqdm

    from activation_client import ActivationError

    try:
        with logging_redirect_tqdm([log]):
            command()
    except (InputError, ActivationError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except Exception:
        log.exception("Stopped by an unexpected error")
        return os.EX_SOFTWARE  # Not 1, so that what restarts the server can tell a crash from a bad config.
    return 0


if __name__ == "__main__":
    main()
