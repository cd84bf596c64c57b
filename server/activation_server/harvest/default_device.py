"""Where the models run if the config does not say."""

import glob
import os

import torch

from activation_server.errors import InputError, one_line

# A container has these only if it was given a GPU.
_NVIDIA_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")


def default_device() -> str:
    """The GPU if there is one. One that PyTorch cannot use is an error, since a CPU is hundreds of times slower."""
    if torch.cuda.is_available():
        return "cuda"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # The last is Slurm's.
    if is_hidden or not any(map(glob.glob, _NVIDIA_FILES)):
        return "cpu"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # A CPU build of torch asserts.
        needs = (
            f"a driver for CUDA {torch.version.cuda} (see nvidia-smi)" if torch.version.cuda else "a CUDA build of it"
        )
        raise InputError(
            f"This host has an NVIDIA GPU, and PyTorch cannot use it: {one_line(error)[:200].rstrip('.')}. "
            f'Install {needs}, or set device = "cpu" to run without the GPU.'
        ) from error
    return "cuda"
