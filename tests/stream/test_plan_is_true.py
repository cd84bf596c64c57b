"""The memory plan against the tensors that are alive during calibration and a few steps."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from activation_server.stream import live_setup
from activation_server.stream.memory_plan import harvest_needs
from tests import tiny
from tests.streams import read_rows, stream_of

HOOKS = ["blocks.*.hook_resid_pre", "blocks.*.hook_attn_out", "blocks.*.hook_resid_mid", "blocks.*.hook_mlp_out"]


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made on this thread have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        given = {
            StorageWeakRef(x.untyped_storage()) for x in tree_leaves(arguments) if isinstance(x, torch.nn.Parameter)
        }
        result = function(*arguments, **(keywords or {}))
        storages = [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        self._sizes |= {ref: each.nbytes() for each in storages if (ref := StorageWeakRef(each)) not in given}
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


@pytest.mark.parametrize(
    "changes",
    [
        {"hook_point": HOOKS},
        {"hook_point": HOOKS, "outlier_ratio": 1.5, "center": True, "validation_rows": 600, "dtype": "bfloat16"},
        {"hook_point": "blocks.1.hook_resid_pre"},
    ],
    ids=["52 sites", "52 sites with dropped rows", "one site"],
)
def test_calibration_and_the_harvest_stay_within_the_plan(settings, tmp_path, monkeypatch, changes):
    tokens = np.random.default_rng(0).integers(3, tiny.VOCAB_SIZE, (200, 64))
    tokens[:, 0] = tiny.BOS
    np.save(tmp_path / "tokens.npy", tokens)
    models = [tiny.save_model(tmp_path / "deep", tiny.random_model(num_hidden_layers=13))]
    sizes = {"seq_len": 64, "model_batch_size": 8, "batch_size": 128, "buffer_mult": 2, "norm_batches": 8}
    tracker, calibrate = LiveBytes(), live_setup.calibrate

    def tracked(*arguments):
        with tracker:
            return calibrate(*arguments)

    monkeypatch.setattr(live_setup, "calibrate", tracked)
    stream = stream_of(settings, models=models, data=[str(tmp_path / "tokens.npy")], max_passes=1, **sizes, **changes)
    with tracker:
        list(stream.validation())
        read_rows(stream, at_least=1200)

    needs = harvest_needs(stream.config, stream.harvester.plan, torch.device("cpu"), 1)[torch.device("cpu")]
    planned = needs["forward batch"] + needs["validation split"]
    assert planned / 4 < tracker.peak <= planned  # The plan allows for attention kernels that hold their scores.
