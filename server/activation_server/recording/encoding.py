"""Makes the bytes of shards and manifests. By hand, so that no library's version can change them."""

import json
from dataclasses import replace

import numpy as np
import torch

from activation_client.recording_format import FORMAT, KIND, TENSORS, Manifest
from activation_server.buffer.rows import Description, Position, Rows
from activation_server.harvest.hooks import Hook

LABEL_BYTES = sum(np.dtype(layout).itemsize for name, (_, layout) in TENSORS.items() if name != "activations")


def new_manifest(description: Description, max_shard_bytes: int) -> Manifest:
    return Manifest(
        complete=False,
        sites=[{"model": model, "hook": hook, "layer": Hook.parse(hook).block} for model, hook in description.sites],
        d_model=description.d_model,
        batch_size=description.batch_size,
        factors=description.factors,
        max_shard_bytes=max_shard_bytes,
        fingerprint=json.loads(json.dumps(description.fingerprint, sort_keys=True)),
        config=description.config,
        mean=description.mean.tolist(),
        std=description.std.tolist(),
        validation=[],
        train=[],
    )


def encode_manifest(manifest: Manifest) -> bytes:
    """A line for each key and for each shard."""
    fields = {"kind": KIND, "format": FORMAT, "rows": manifest.rows, **vars(manifest)}
    lines = []
    for key, value in fields.items():
        if key in ("train", "validation") and value:
            lines.append(f'"{key}": [\n' + ",\n".join(json.dumps(vars(shard)) for shard in value) + "\n]")
        else:
            lines.append(f'"{key}": {json.dumps(value, ensure_ascii=False)}')
    # A path that is not UTF-8 holds lone surrogates, which this writes as JSON's own escapes.
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode(errors="backslashreplace")


def encode_shard(parts: list[Rows], manifest: Manifest) -> np.ndarray:
    """A safetensors file, as uint8."""
    rows = sum(len(part.labels) for part in parts)
    entries, size = {}, 0
    for name, (dtype, layout) in TENSORS.items():
        shape = manifest.shape(name, rows)
        start, size = size, size + int(np.prod(shape)) * np.dtype(layout).itemsize
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header

    data = np.empty(len(header) + size, np.uint8)
    data[: len(header)] = np.frombuffer(header, np.uint8)
    rest = data[len(header) :]
    for name in TENSORS:
        for part in parts:
            values = part.acts.view(torch.int16).numpy() if name == "activations" else part.labels[name]
            rest[: values.nbytes].view(TENSORS[name][1]).reshape(values.shape)[...] = values
            rest = rest[values.nbytes :]
    return data


def slice_rows(rows: Rows, start: int, stop: int | None = None) -> Rows:
    return replace(rows, first_row=rows.first_row + start, labels=rows.labels[start:stop], acts=rows.acts[start:stop])


def end_of(rows: Rows) -> Position:
    last = rows.labels[-1]
    return Position(rows.epoch, int(last["page"]), int(last["offset"]) + 1, rows.first_row + len(rows.labels))
