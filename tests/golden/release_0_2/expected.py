"""What release 0.2.0 (f55faf5) served and stored for each config in inputs/."""

from pathlib import Path

import numpy as np

from tests.golden import expected

INPUTS, OUTPUTS = Path(__file__).parent / "inputs", Path(__file__).parent / "outputs"
CONFIGS = ("text", "chat", "tokens")
LABELS = (*expected.LABELS, "source_index", "role")


def read_to_end(client):
    return expected.read_to_end(client, LABELS)


def released_rows(name):
    with np.load(OUTPUTS / name / "rows.npz") as arrays:
        return dict(arrays)


def assert_rows(found, name, first=0, rounding=2**-7):
    """`found` is the released stream from row `first` to its end. `rounding` is a share of a row's norm."""
    rows = released_rows(name)
    for label in LABELS:
        np.testing.assert_array_equal(found[label], rows[label][first:], err_msg=label)
    expected.assert_values(found["acts"], rows["acts"][first:], rounding)
