"""The saved form of a client's place."""

import pytest
import torch

from activation_client import BufferClient, StateMismatchError
from tests.numbered import numbers
from tests.streams import batches

# States in this form are in people's checkpoints. It must load for as long as format 1 is claimed.
AFTER_24_ROWS = {
    "format": 1,
    "split": "train",
    "position": {"epoch": 0, "page": 2, "offset": 4, "row": 24},
    "fingerprint": {"seed": "49"},
    "factors": [1.0, 1.0],
    "rows": 24,
    "skipped_rows": 0,
    "check": 4096861140,
}


def test_format_1_is_written_and_read(endless, connect):
    writer, reader = connect(endless.address), connect(endless.address, batch_size=3)
    batches(writer, 3)
    reader.load_state_dict(AFTER_24_ROWS)

    assert writer.state_dict() == AFTER_24_ROWS
    assert numbers(batches(reader, 2)) == list(range(24, 30))


def test_loading_a_state_discards_what_was_prefetched(endless, connect, tmp_path):
    client = connect(endless.address)
    torch.save(client.state_dict(), tmp_path / "unused.pt")
    batches(client, 10)
    client.load_state_dict(AFTER_24_ROWS)
    assert numbers(batches(client, 1)) == list(range(24, 32))

    client.load_state_dict(torch.load(tmp_path / "unused.pt", weights_only=True))
    assert numbers(batches(client, 1)) == list(range(8))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "not a state"),
        ({"model": 1}, "not a state"),
        (AFTER_24_ROWS | {"format": 2}, "format 2"),
        *[({k: v for k, v in AFTER_24_ROWS.items() if k != key}, "damaged") for key in list(AFTER_24_ROWS)[1:]],
        *[
            (AFTER_24_ROWS | change, "damaged")
            for change in [
                {"position": None},
                {"position": [0, 2, 4, 24]},
                {"position": {"epoch": 0, "page": 3, "offset": 4, "row": 24}},
                {"position": {"epoch": 0, "page": -2, "offset": 4, "row": 24}},
                {"position": {"epoch": 0, "page": 2.5, "offset": 4, "row": 24}},
                {"rows": float("inf")},
                {"rows": 25},
                {"split": "validation"},
                {"fingerprint": None},
                {"fingerprint": {"seed": 49}},
                {"factors": ["1.0", "1.0"]},
            ]
        ],
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(state, message):
    client = BufferClient("127.0.0.1:0")
    client.load_state_dict(AFTER_24_ROWS)
    with pytest.raises(StateMismatchError, match=message):
        client.load_state_dict(state)

    assert client.state_dict() == AFTER_24_ROWS


def test_a_state_of_the_other_split_is_refused():
    with pytest.raises(StateMismatchError, match="split 'train', not 'validation'"):
        BufferClient("127.0.0.1:0", split="validation").load_state_dict(AFTER_24_ROWS)


@pytest.mark.parametrize("factors", [[1.0, 1.005], [1.0], [1.0, float("nan")]])
def test_factors_that_differ_by_more_than_one_rounding_are_refused(endless, connect, factors):
    client = connect(endless.address)
    client.load_state_dict(AFTER_24_ROWS | {"factors": factors})

    with pytest.raises(StateMismatchError, match=r"factors were .* and are now \[1.0, 1.0\]"):
        client.next()


def test_factors_cannot_drift_by_one_tolerance_at_each_restart(numbered, connect):
    near, far = numbered(factor=1.003), numbered(factor=1.006)
    first, second = connect(near.address), connect(far.address)
    first.load_state_dict(AFTER_24_ROWS)
    assert numbers(batches(first, 1)) == list(range(24, 32))

    second.load_state_dict(first.state_dict())
    with pytest.raises(StateMismatchError, match="factors"):
        second.next()
