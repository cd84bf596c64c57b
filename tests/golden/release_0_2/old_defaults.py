"""Sources that release 0.2.0 read with defaults that have changed since. Some are large, so they are made each time.

As a script, this writes outputs/old_defaults/ with that release's code, in the way that make_outputs.py describes.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import activation_server
from tests.golden import expected
from tests.golden.release_0_2.expected import LABELS, OUTPUTS

SAVED = OUTPUTS / "old_defaults"
BATCHES = 12
"""Before the state, and again after it."""
SETTINGS = {
    "models": [str(expected.INPUTS / "base")],
    "hook_point": "blocks.1.hook_resid_pre",
    "seq_len": 8,
    "batch_size": 16,
    "buffer_mult": 4,
    "norm_batches": 4,
    "dtype": "float32",
    "device": "cpu",
}


def write_sources(folder):
    """A text file, a file past the document buffer, one with a renamed column, and a token file that was sampled."""
    records = [{"text": f"record {number}", "padding": "x" * 250} for number in range(66_000)]
    renamed = [{"text" if number < 50 else "body": f"entry {number}"} for number in range(100)]
    (folder / "book.txt").write_bytes("".join(f"line {number} of a book\n" for number in range(100)).encode())
    for name, lines in {"large.jsonl": records, "renamed.jsonl": renamed}.items():
        (folder / name).write_bytes("".join(json.dumps(line) + "\n" for line in lines).encode())
    (folder / "ids.bin").write_bytes((68 + np.arange(9_000_000) % 23).astype("<u2").tobytes())
    data = [{"path": str(folder / name)} for name in ("book.txt", "large.jsonl", "renamed.jsonl", "ids.bin")]
    data[-1] |= {"dtype": "uint16", "tokenizer": SETTINGS["models"][0]}
    return data


def read(client):
    batches = [client.next_batch() for _ in range(BATCHES)]
    return {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in (*LABELS, "acts")}


if __name__ == "__main__":
    if not Path(activation_server.__file__).with_name("tokens").joinpath("corrections.py").exists():
        sys.exit(f"error: {activation_server.__file__} is not the release's.")
    SAVED.mkdir()
    with (
        tempfile.TemporaryDirectory() as folder,
        activation_server.start(**SETTINGS, data=write_sources(Path(folder)), state_dir=folder) as server,
        expected.client_of(server.address) as client,
    ):
        read(client)
        (SAVED / "state.json").write_text(json.dumps(client.state_dict(), indent=1) + "\n")
        np.savez_compressed(SAVED / "rows.npz", **read(client))
