"""The `activation-server` command."""

import argparse
import importlib.util
import os
import signal
import sys
from typing import NoReturn

from activation_server.errors import InputError, printable
from activation_server.logging_setup import log, log_to_stderr


def main(argv: list[str] | None = None) -> NoReturn:
    # A trainer's environment may have some of the extra's packages for its own reasons, so one name is not enough.
    if not all(map(importlib.util.find_spec, ("pydantic", "grpc_health", "transformers"))):
        sys.exit("error: This command needs the [server] extra. In the repository, run: pip install '.[server]'")
    from activation_server.commands.parser import build_parser

    # As a container's first process it would otherwise ignore this. Once it serves, it stops more gently.
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    arguments = build_parser().parse_args(argv)
    log_to_stderr()
    try:
        code = _run(arguments)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    sys.stdout.flush()
    sys.stderr.flush()
    # A thread may be deep in a download or a forward pass, and would abort the interpreter's own shutdown.
    # Everything on disk is written so that it survives kill -9.
    os._exit(code)


def _run(arguments: argparse.Namespace) -> int:
    from tqdm.contrib.logging import logging_redirect_tqdm

    from activation_client import ActivationError

    try:
        with logging_redirect_tqdm([log]):
            importlib.import_module(f"activation_server.commands.{arguments.command}").run(arguments)
    except (InputError, ActivationError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except Exception:
        log.exception("Stopped by an unexpected error")
        return 1
    return 0


if __name__ == "__main__":
    main()
