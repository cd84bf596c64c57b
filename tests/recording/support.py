"""Makes recordings in the test's own process, and reads them as core/recording_format.py says to."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from activation_client.core.layout import LABELS, RowLayout, to_bits
from activation_server.commands import record as record_command
from activation_server.commands.parser import build_parser
from activation_server.recording.destination import Destination
from activation_server.recording.recorder import record
from activation_server.recording.writer import Writer
from activation_server.stream.interface import Description, Step
from activation_server.stream.rows import Rows
from tests.servers import write_config

ROW_BYTES = 128  # Of the tiny pair.


def run_record(settings, out, *flags, config=None):
    config = write_config(config or Path(settings["state_dir"] + ".toml"), settings)
    record_command.run(build_parser().parse_args(["record", str(config), "--out", str(out), *map(str, flags)]))
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def checksum_of(manifest):
    values = json.dumps({key: manifest[key] for key in manifest.keys() - {"checksum"}}, sort_keys=True, separators=",:")
    return hashlib.sha256(values.encode()).hexdigest()[:16]


def edit_manifest(folder, change):
    """As a writer would, so with the checksum to match."""
    manifest = manifest_of(folder)
    change(manifest)
    if "checksum" in manifest:
        manifest["checksum"] = checksum_of(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def flip_bit(path, byte=-3):
    data = bytearray(path.read_bytes())
    data[byte] ^= 1
    path.write_bytes(data)


def read_plainly(folder, split="train"):
    files = [load_file(folder / file["file"]) for file in manifest_of(folder)[split]]
    return {name: torch.cat([file[name] for file in files]) for name in files[0]}


class Counting:
    """A stream of 24-byte rows, in which row r is sequence r and all its values are r % 256."""

    def __init__(self, *rows_in_epochs, step_rows=5):
        self._epochs, self._step_rows = rows_in_epochs, step_rows
        sites, zeros = [("a", "hook_embed"), ("b", "blocks.3.hook_resid_pre")], np.zeros(12, np.float32)
        self.description = Description(sites, RowLayout((6, 6)), 2, [1.0, 0.5], zeros, zeros + 1, {"seed": 0}, {})

    def read(self, start):
        before = 0
        for epoch, count in enumerate(self._epochs):
            for first in range(max(0, start.row - before), count, self._step_rows):
                here = np.arange(first, min(first + self._step_rows, count))
                labels = np.zeros(len(here), LABELS)
                labels["page"], labels["offset"] = here // 3, here % 3 * 2  # As if filters had left gaps.
                labels["sequence"], labels["token_id"] = before + here, 255_999
                acts = torch.from_numpy((before + here) % 256).bfloat16()[:, None].expand(-1, 12)
                yield Step("counting", Rows(epoch, before + first, labels, to_bits(acts.contiguous())))
            before += count

    def validation(self):
        yield from ()

    def trace(self, sequence):
        raise IndexError(sequence)


def record_stream(stream, out, max_file_bytes, max_rows=None):
    destination = Destination(out)
    try:
        writer = Writer(destination, destination.claim(), stream, max_file_bytes)
        try:
            record(stream, writer, max_rows)
        finally:
            writer.close()
    finally:
        destination.close()
    return out
