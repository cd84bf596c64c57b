"""Writes outputs/ with the code of release 92aa616, and refuses any other. From the repository's root:

    git clone . build/released && git -C build/released checkout 92aa616
    PYTHONPATH=$PWD/build/released/client:$PWD/build/released/server .venv/bin/python -m tests.golden.make_outputs

A failing golden test means that users' saved files have stopped working. Making the outputs again is never the fix.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import activation_client
import activation_server
from tests.golden import expected
from tests.golden.expected import INPUTS, OUTPUTS, client_of, read_to_end

# Reading less far ahead leaves a token log that ends in mid-epoch, as one of real data does.
SERVER = """
from activation_server.__main__ import main
from activation_server.tokens import logged
logged.AHEAD_SEQUENCES = 16
main()
"""


@contextlib.contextmanager
def serving(config, *flags):
    command = [sys.executable, "-c", SERVER, "serve", config, "--port", "0", *flags]
    with subprocess.Popen(command, cwd=INPUTS, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def save(name, value):
    (OUTPUTS / f"{name}.json").write_bytes(json.dumps(value, indent=1).encode() + b"\n")


def save_stream(name, address, **options):
    with client_of(address, **options) as client:
        rows = read_to_end(client)
    np.savez_compressed(OUTPUTS / f"{name}.npz", **rows | {"acts": rows["acts"][: expected.ROWS_WITH_VALUES]})


def save_answers(name, address):
    with client_of(address) as client:
        info, sequence = client.info, vars(client.sequence(5))
        save(name, {"fingerprint": info.fingerprint, "factors": info.factors, "sequence 5": sequence})


def save_users_files():
    flags = ["--state-dir", OUTPUTS / "state_dir", "--prompt-cache", OUTPUTS / "prompt_cache"]
    with serving("mixed.toml", *flags) as address, client_of(address) as client:
        found = client.activations(expected.PROMPT, normalize=False)
        np.savez_compressed(OUTPUTS / "prompt.npz", token_ids=found.token_ids, acts=found.acts.numpy())
        for _ in range(expected.ROWS_BEFORE_STATE // client.info.batch_size):
            client.next()
        save("state", client.state_dict())


def main():
    for package in (activation_client, activation_server):
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(package.__file__).parent, text=True)
        if not commit.startswith(expected.RELEASE):
            sys.exit(f"error: {package.__file__} is not the release's.\n\n{__doc__}")
    shutil.rmtree(OUTPUTS, ignore_errors=True)
    OUTPUTS.mkdir()
    for name in ("tokens", "mixed"):
        with tempfile.TemporaryDirectory() as folder, serving(f"{name}.toml", "--state-dir", folder) as address:
            save_answers(name, address)
            save_stream(name, address)
            if name == "mixed":
                save_stream("validation", address, split="validation")
    save_users_files()


if __name__ == "__main__":
    main()
