"""What happens to a forward batch: its size under "auto", its marks, and its way through the slots."""

import math

import numpy as np
import pytest
import torch

from activation_client.core.host_memory import HostMemory
from activation_client.core.layout import RowLayout, from_bits
from activation_server.buffer.deal import Move
from activation_server.buffer.slots import Slots
from activation_server.config.loading import validate
from activation_server.harvest.forward_batch import automatic_size
from activation_server.harvest.scaling import FIT, NON_FINITE, OUTLIER, Scaler
from activation_server.startup import open_live
from tests.streams import read_rows, stream_of


@pytest.mark.parametrize(
    ("d_model", "sites", "keys", "on_gpu", "expected"),
    [
        (768, 1, {}, True, 32),
        (768, 1, {"seq_len": 128}, True, 256),
        (768, 12, {}, True, 8),
        (1024, 1, {}, True, 16),
        (2304, 2, {}, True, 4),
        (4096, 2, {"seq_len": 128}, True, 32),
        (4096, 2, {"seq_len": 8192}, True, 1),
        (768, 1, {"buffer_mult": 16}, True, 8),
        (768, 1, {"batch_size": 1, "buffer_mult": 1}, True, 1),
        (768, 1, {}, False, 4),
    ],
)
def test_auto_gives_the_documented_sizes(d_model, sites, keys, on_gpu, expected):
    config = validate({"models": ["a"], "hook_point": "b", "data": ["c"]} | keys)

    assert automatic_size(config, d_model, 2 * sites * d_model, on_gpu) == expected


def test_auto_is_the_default_and_serves_the_same_stream_and_shows_its_number(settings):
    keys = {key: value for key, value in settings.items() if key != "model_batch_size"} | {"buffer_mult": 32}
    auto, usual = open_live(validate(keys), print).stream, stream_of(keys, model_batch_size=4)

    assert auto.description.config["model_batch_size"] == 256 // 8 // 9
    assert auto.description.fingerprint == usual.description.fingerprint
    assert read_rows(auto)[0].tolist() == read_rows(usual)[0].tolist()


@pytest.mark.parametrize("limits", [None, [5.0, 5.0, math.inf]])
def test_a_mark_names_the_first_site_that_is_not_finite_once_scaled(limits):
    scaler = Scaler(RowLayout((1, 1, 1)), [1.0, 1.0, 2.0**100], limits, torch.device("cpu"))
    edge, outlier = 2.0**28 - 2.0**19, OUTLIER + 1 if limits else FIT
    rows = [[1, 1, 1], [1, 6, 1], [6, math.nan, math.inf], [-math.inf, 1, math.nan], [1, 1, edge], [1, 1, edge - 16]]

    marks = scaler.marks(torch.tensor(rows))

    assert marks.tolist() == [FIT, outlier, NON_FINITE + 1, NON_FINITE, NON_FINITE + 2, FIT]
    assert [int(scaler.marks(torch.tensor([row], dtype=torch.float32))) for row in rows] == marks.tolist()
    assert scaler.scale(torch.tensor(rows)).isfinite().all(dim=1).tolist() == (marks < NON_FINITE).tolist()


def as_on_a_gpu(slots, move, fresh):
    return slots._keep_fit(*slots._exchange_on_device(move, fresh))


@pytest.mark.parametrize("exchange", [Slots._exchange_on_host, as_on_a_gpu])
def test_rows_leave_their_slots_before_new_ones_come_in_and_unfit_ones_are_not_copied(exchange):
    slots, kept = Slots(3, 2, torch.device("cpu"), HostMemory()), []

    def step(numbers, *indices):
        """A negative number is an outlier."""
        column = torch.tensor(numbers, dtype=torch.int32)
        fresh = [torch.stack([column, 2 * column], dim=1).bfloat16(), (column < 0).int() * OUTLIER] if numbers else []
        values, marks = exchange(slots, Move(None, *(np.array(each, np.int64) for each in indices)), fresh)
        kept.append(values)
        return marks.tolist()

    assert step([10, -11], [], [], [], [2, 1]) == []
    assert step([12, 13], [2, 0], [1], [0], [0, 2]) == [FIT, FIT]
    assert step([-14, 15, 16], [0, 1, 0], [0, 2], [0, 1], [0, 0, 1]) == [OUTLIER, OUTLIER, FIT]
    assert step([], [1, 2], [], [], []) == [FIT, FIT]
    assert [from_bits(rows).tolist() for rows in kept] == [[], [[10, 20], [12, 24]], [[15, 30]], [[16, 32], [13, 26]]]
