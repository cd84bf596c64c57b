"""Conversations and short token rows, which release 0.2.0 did not pack unless it was told to.

As a script, this writes outputs/unpacked/ with that release's code, in the way that make_outputs.py describes.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import activation_server
from tests.golden import expected
from tests.golden.release_0_2 import old_defaults
from tests.golden.release_0_2.expected import OUTPUTS

SAVED = OUTPUTS / "unpacked"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
)


def write_config(folder, name):
    """The release marked `corrected` as read anew, for its system column. It read `plain` as release 0.1 did."""
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"n": 7}}}]}
    talks = [[{"role": "user", "content": f"say {number}"}, call] for number in range(40)]
    records = {
        "corrected": [{"system": "Be brief.", "messages": talk} for talk in talks],
        "plain": [{"messages": talk} for talk in talks],
        "ids": [{"input_ids": [2, *range(70, 75 + number % 9)]} for number in range(80)],
    }
    (folder / "data.jsonl").write_bytes("".join(json.dumps(record) + "\n" for record in records[name]).encode())
    (folder / "template.jinja").write_text(TEMPLATE)
    files = {"data": [str(folder / "data.jsonl")], "chat_template": str(folder / "template.jinja")}
    return old_defaults.SETTINGS | files | {"seq_len": 80, "buffer_mult": 20, "state_dir": str(folder / "state")}


if __name__ == "__main__":
    if not Path(activation_server.__file__).with_name("tokens").joinpath("corrections.py").exists():
        sys.exit(f"error: {activation_server.__file__} is not the release's.")
    SAVED.mkdir()
    for name in ("corrected", "plain", "ids"):
        with (
            tempfile.TemporaryDirectory() as folder,
            activation_server.start(**write_config(Path(folder), name)) as server,
            expected.client_of(server.address) as client,
        ):
            old_defaults.read(client)
            (SAVED / f"{name}.json").write_text(json.dumps(client.state_dict(), indent=1) + "\n")
            np.savez_compressed(SAVED / f"{name}.npz", **old_defaults.read(client))
