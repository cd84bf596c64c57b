import numpy as np
import pytest
import torch

from tests import tiny
from tests.streams import hidden_states


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture
def address(serve):
    """Its sites' factors are far from 1 and from each other, so that a wrong or missing one shows."""
    return serve(epochs="forever", batch_size=64, buffer_mult=2, model_batch_size=64, normalize=[8, 0.05]).address


@pytest.fixture
def raw(pair, token_file):
    """The second model's own activations, [rows, d_model]."""
    return torch.stack(hidden_states(pair[1], np.load(token_file), 2))[:, 1:].reshape(-1, tiny.D_MODEL)
