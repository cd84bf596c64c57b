"""Writes outputs/ with the code of release 0.2.0, and refuses any other. From the repository's root:

    mkdir -p build/released && git archive f55faf5 client server | tar -x -C build/released
    export PYTHONPATH=$PWD/build/released/client:$PWD/build/released/server
    .venv/bin/python -m tests.golden.release_0_2.make_outputs

A failing golden test means that users' saved files have stopped working. Making the outputs again is never the fix.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import activation_server
from tests.golden.expected import ROWS_BEFORE_STATE, client_of
from tests.golden.release_0_2.expected import CONFIGS, INPUTS, OUTPUTS, read_to_end


def save_outputs(name):
    folder = OUTPUTS / name
    folder.mkdir(parents=True)
    flags = ["--port", "0", "--state-dir", folder / "state_dir", "--record", folder / "recording"]
    command = [sys.executable, "-m", "activation_server", "serve", f"{name}.toml", *flags]
    with subprocess.Popen(command, cwd=INPUTS, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            with client_of(address) as client:
                np.savez_compressed(folder / "rows.npz", **read_to_end(client))
            with client_of(address) as client:
                for _ in range(ROWS_BEFORE_STATE // client.info.batch_size):
                    client.next()
                (folder / "state.json").write_text(json.dumps(client.state_dict(), indent=1) + "\n")
        finally:
            server.terminate()


if __name__ == "__main__":
    if not Path(activation_server.__file__).with_name("tokens").joinpath("corrections.py").exists():
        sys.exit(f"error: {activation_server.__file__} is not the release's.\n\n{__doc__}")
    for name in CONFIGS:
        save_outputs(name)
