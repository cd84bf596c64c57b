"""The recipe that needs no other library."""

import pytest
import torch
from torch.utils.data import DataLoader

from activation_client import BufferClient
from tests.recipes.pages import run_code


@pytest.fixture
def recipe():
    return run_code("recipes.md", "PyTorch DataLoader")


def test_a_loader_gives_the_stream_once_and_the_client_keeps_its_place(recipe, serve):
    address = serve().address
    with BufferClient(address) as client:
        whole = torch.stack(list(client))
    with BufferClient(address) as client:
        loader = recipe["loader_for"](client)
        head = [acts for _, acts in zip(range(5), loader, strict=False)]
        state = client.state_dict()
        tail = list(loader)
    with BufferClient(address) as client:
        client.load_state_dict(state)
        resumed = client.next()

    assert torch.equal(torch.stack(head + tail), whole)
    assert torch.equal(resumed, whole[5])


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_even_one_worker_is_refused(recipe):
    loader = DataLoader(recipe["Batches"]([]), batch_size=None, num_workers=1, multiprocessing_context="fork")

    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(loader)
