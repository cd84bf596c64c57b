import pytest
import torch

from activation_server.errors import InputError
from activation_server.harvest import default_device
from tests.streams import stream_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch that has no GPU")


@pytest.fixture
def gpu_file(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(default_device, "_NVIDIA_FILES", [f"{tmp_path}/nvidia[0-9]*"])
    return tmp_path / "nvidia0"


def test_a_gpu_that_pytorch_cannot_use_is_refused_unless_the_config_asks_for_the_cpu(settings, gpu_file):
    gpu_file.touch()

    with pytest.raises(InputError, match=r'has an NVIDIA GPU, and PyTorch cannot use it: .* device = "cpu"'):
        stream_of(settings, device=None)
    assert stream_of(settings, device="cpu").harvester.plan.device.type == "cpu"


def test_the_cpu_is_the_default_where_there_is_no_gpu_or_it_is_hidden(gpu_file, monkeypatch):
    assert default_device.default_device() == "cpu"
    gpu_file.touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert default_device.default_device() == "cpu"
