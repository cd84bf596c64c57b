"""Runs the examples as scripts, in a process that has already imported torch."""

import itertools
import os
import runpy
import signal
import sys

import torch

from activation_client import BufferClient
from tests.recipes.pages import ROOT

EXAMPLES = ROOT / "examples"


def run_script(arguments):
    """$KILL_AT_BATCH and $KILL_IN_SAVE, counted from 1, make it die as it would by `kill -9`."""
    if number := os.environ.get("KILL_AT_BATCH"):
        for name in ("next", "next_batch"):
            method = getattr(BufferClient, name)
            setattr(BufferClient, name, _dying(method, int(number), method))
    if number := os.environ.get("KILL_IN_SAVE"):
        torch.save = _dying(torch.save, int(number), _write_a_little)
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [str(EXAMPLES / arguments[0]), *map(str, arguments[1:])]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _dying(function, number, last_act):
    calls = itertools.count(1)

    def wrapper(*arguments):
        if next(calls) < number:
            return function(*arguments)
        last_act(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    return wrapper


def _write_a_little(_, file):
    file.write(b"PK")
    file.flush()
