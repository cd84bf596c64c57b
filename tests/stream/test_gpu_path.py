"""The steps that a harvest takes only beside a GPU, checked without one."""

import itertools
import threading

import pytest
import torch

from activation_client.core.layout import ELEMENT
from activation_server.buffer import slots
from activation_server.buffer.deal import Dealer
from activation_server.harvest.scaling import Scaler
from activation_server.stream import live
from activation_server.stream.rows import BEGINNING
from tests.streams import read_rows, stream_of

GPU = torch.device("meta")
"""Its tensors have no values, so whatever would wait for a GPU raises: `item`, `nonzero`, `equal`, `cpu`, `numpy`."""


@pytest.fixture
def as_beside_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(live, "batches_ahead", lambda device: 2)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("outlier_ratio", [None, 5])
@pytest.mark.parametrize("buffer_device", [GPU, torch.device("cpu")])
def test_the_launching_thread_neither_waits_for_the_gpu_nor_deals_nor_copies(
    settings, monkeypatch, as_beside_a_gpu, packing, outlier_ratio, buffer_device
):
    stream = stream_of(settings, packing=packing, outlier_ratio=outlier_ratio, model_batch_size=4, norm_batches=1)
    layout, launches, threads = stream.description.layout, [], {}

    def noting_the_thread(name, function):
        return lambda *given: threads.setdefault(name, set()).add(threading.current_thread()) or function(*given)

    def run(groups):
        launches.append(groups)
        return torch.empty(len(groups), 9, layout.width, device=GPU)

    def download(acts, marks):
        assert acts.is_meta and marks.is_meta
        arrived = [torch.zeros(acts.shape, dtype=ELEMENT), torch.zeros(marks.shape, dtype=marks.dtype)]
        return noting_the_thread("wait", lambda: arrived)

    as_beside_a_gpu()
    stream.harvester.run = stream.harvester.run_packed = run
    stream.scaler = Scaler(layout, [1.0, 1.0], outlier_ratio and [9.0, 9.0], GPU)
    stream._buffers = slots.BufferPool(1, 64, layout.width, buffer_device)
    monkeypatch.setattr(slots, "download", download)
    monkeypatch.setattr(slots.Slots, "_gather", noting_the_thread("copy", slots.Slots._gather))
    monkeypatch.setattr(Dealer, "deal", noting_the_thread("deal", Dealer.deal))
    read_rows(stream)  # So that the next pass finds all of the data at hand.
    launches.clear()
    steps = stream.read(BEGINNING)

    first = next(step for step in steps if step.rows is not None)
    assert len(launches) == 3
    assert sum(len(step.rows or ()) for step in itertools.chain([first], steps)) == 512
    assert threads.keys() == {"wait", "copy", "deal"}
    assert threading.current_thread() not in set.union(*threads.values())


def test_the_gpus_kernels_and_lookahead_give_the_cpus_rows(settings, monkeypatch, as_beside_a_gpu):
    stream = stream_of(settings, outlier_ratio=1.3, epochs=2, model_batch_size=3)
    labels, epochs, acts = read_rows(stream)

    def exchange(self, move, fresh):
        left = self._exchange_on_device(move, list(fresh or ()))
        return lambda: self._keep_fit(*left)

    as_beside_a_gpu()
    monkeypatch.setattr(slots.Slots, "exchange", exchange)
    abandoned = stream.read(BEGINNING)
    list(itertools.islice(abandoned, 5))
    abandoned.close()  # Its buffer goes to the next pass with moves still under way.
    found = read_rows(stream)

    assert 500 < len(labels) < 1024
    assert found[0].tolist() == labels.tolist() and found[1].tolist() == epochs.tolist() and torch.equal(found[2], acts)
