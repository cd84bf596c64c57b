"""What release 92aa616 served from inputs/, and how a stream is compared with it. Either release's client can do so."""

import json
from pathlib import Path

import numpy as np
import torch

from activation_client import BufferClient, EndOfStream

RELEASE = "92aa616"
INPUTS, OUTPUTS = Path(__file__).parent / "inputs", Path(__file__).parent / "outputs"
PROMPT = "hello, 漢字"
LABELS = ("sequence", "position", "token_ids")
ROWS_WITH_VALUES = 96
ROWS_BEFORE_STATE = 48

# Of a row's norm. CPUs round differently, once for the wire and, in bfloat16 models, at every step.
ROUNDING = {"tokens": 2**-4, "mixed": 2**-7, "validation": 2**-7}


def client_of(address, **options):
    return BufferClient(address, **{"device": "cpu", "start": "beginning", "timeout": 90} | options)


def read_to_end(client, labels=LABELS):
    """Arrays of each label, and of `acts`."""
    batches = []
    try:
        while True:
            batches.append(client.next_batch())
    except EndOfStream:
        return {name: torch.cat([getattr(batch, name) for batch in batches]).numpy() for name in (*labels, "acts")}


def released(name):
    return json.loads((OUTPUTS / f"{name}.json").read_bytes())


def released_rows(name):
    with np.load(OUTPUTS / f"{name}.npz") as arrays:
        return dict(arrays)


def assert_values(found, expected, rounding):
    assert found.shape == expected.shape
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() <= rounding, errors.max()


def assert_rows(found, name, first=0):
    """`found` is the released stream from row `first` to its end."""
    expected = released_rows(name)
    for label in LABELS:
        np.testing.assert_array_equal(found[label], expected[label][first:], err_msg=label)
    values = expected["acts"][first:]
    assert_values(found["acts"][: len(values)], values, ROUNDING[name])
