"""Evaluation, adapters, packing and lists of devices, on each kind of device that this machine has.

So the tests themselves are known to work before they meet a GPU. Those that only a GPU can run are in `test_cuda.py`.
"""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from activation_server.queries.sequence_runner import SequenceRunner
from tests import tiny
from tests.streams import hidden_states, read_rows, stream_of

pytestmark = pytest.mark.timeout(400)


def with_gpus(count, value):
    mark = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    return pytest.param(value, marks=mark, id=str(value))


DEVICES = ["cpu", with_gpus(1, "cuda")]
LISTS = [["cpu", "cpu"], with_gpus(1, ["cuda:0", "cpu"]), with_gpus(2, ["cuda:1", "cuda:0"])]


@pytest.fixture(autouse=True)
def first_gpu_afterwards():
    """Setting up a stream makes its GPU the thread's current one."""
    yield
    if torch.cuda.is_available():
        torch.cuda.set_device(0)


@contextlib.contextmanager
def no_wait_for(device):
    """On a GPU, whatever makes the host wait for its queue raises."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def assert_rows_are_the_models_own(stream, found, models):
    labels, _, acts = found
    for sequence in np.unique(labels["sequence"])[::7].tolist():
        own, ids = labels["sequence"] == sequence, stream.trace(sequence).token_ids
        expected = torch.stack([hidden_states(model, [ids], 2)[0] for model in models], dim=1)
        torch.testing.assert_close(acts[own].float(), expected[labels["position"][own]], rtol=2**-7, atol=2e-3)


@pytest.fixture(scope="module")
def models(pair):
    return [transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager") for name in pair]


@pytest.mark.parametrize("device", DEVICES)
def test_a_base_and_its_adapter_harvest_packed_sequences_with_no_wait(settings, models, pair, tmp_path, device):
    tokens = np.random.default_rng(1).integers(3, tiny.VOCAB_SIZE, (60, 9))
    tokens[:, 0], tokens[::2, 4:], tokens[::3, 6:] = tiny.BOS, tiny.PAD, tiny.PAD
    np.save(tmp_path / "short.npy", tokens)
    merged = tiny.save_adapter(tmp_path / "lora", tiny.random_model(), target_modules="all-linear")
    keys = {"models": [pair[0], {"name": pair[0], "adapter": str(tmp_path / "lora")}], "normalize": "none"}
    stream = stream_of(settings, **keys, data=[str(tmp_path / "short.npy")], packing=True, device=device)
    read_rows(stream, at_least=1)  # Compiling may wait.

    with no_wait_for(device):
        found = read_rows(stream)

    assert len(found[0]) == np.count_nonzero(tokens[:, 1:] != tiny.PAD)
    assert_rows_are_the_models_own(stream, found, [models[0], merged])


@pytest.mark.parametrize("device", [*DEVICES, *LISTS])
def test_rows_and_evaluations_are_the_whole_models_own(settings, models, pair, device):
    stream = stream_of(settings, models=pair[:1], device=device, evaluation=True, normalize="none")
    ids = torch.tensor([stream.trace(5).token_ids])
    upload = bytearray(bytes([0] + [1] * 8) + hidden_states(models[0], ids.tolist(), 2)[0][1:].numpy().tobytes())

    def losses():
        with torch.no_grad():
            return torch.nn.functional.cross_entropy(models[0](ids).logits[0, 1:-1], ids[0, 2:], reduction="none")

    def zero_all_but_the_first(module, inputs):
        return inputs[0] * (torch.arange(9) == 0)[:, None], *inputs[1:]

    with models[0].model.layers[2].register_forward_pre_hook(zero_all_but_the_first):
        ablated = losses()
    [scores] = SequenceRunner(stream, 0).evaluate([5], [0], False, upload, lambda job: job())

    np.testing.assert_allclose(scores.losses[0], torch.stack([losses(), losses(), ablated, torch.zeros(7)]), atol=5e-3)
    assert_rows_are_the_models_own(stream, read_rows(stream), models[:1])


@pytest.mark.parametrize("device", [with_gpus(2, "cuda:1")])
def test_a_server_on_the_second_gpu_leaves_the_first_alone(settings, device):
    program = f"""
import torch
from concurrent.futures import ThreadPoolExecutor
from tests.streams import read_rows, stream_of

stream = stream_of({settings | {"device": device}!r})
ThreadPoolExecutor().submit(read_rows, stream).result()  # A new thread's current device is GPU 0.
print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[False, True]"
