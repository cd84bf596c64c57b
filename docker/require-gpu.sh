#!/bin/sh
# Runs its arguments only if PyTorch can compute on a GPU. In a container with none, the server would take the CPU.
if ! cause=$(python -c 'import torch; torch.ones(1, device="cuda").add(1).item()' 2>&1); then
    cat >&2 <<MESSAGE
error: This is the GPU service, and PyTorch cannot use a GPU: $(printf '%s\n' "$cause" | grep 'Error' | tail -n 1)
The host needs NVIDIA's driver 580 or later (see nvidia-smi), and the NVIDIA Container Toolkit.
To run without a GPU: docker compose up activation-server-cpu
MESSAGE
    exit 1
fi
exec "$@"
