"""Runs in dictionary_learning's environment: trains with the recipe, and applies the saved SAE to `raw.pt`."""

import sys
from pathlib import Path

import torch
from dictionary_learning.trainers.top_k import AutoEncoderTopK

from activation_client import BufferClient
from tests.recipes.pages import run_code


def train_and_apply(address, out, raw, **overrides):
    clients = []

    def client(address, **options):
        clients.append(BufferClient(address, **options | overrides))
        return clients[-1]

    recipe = run_code("recipes.md", "dictionary_learning")
    recipe["BufferClient"] = client
    recipe["train"](address, out, site=1, layer=2, steps=400, latents=128, k=16, lr=1e-2, device="cpu")
    sae = AutoEncoderTopK.from_pretrained(f"{out}/trainer_0/ae.pt").requires_grad_(False)
    return {"raw": sae(raw), "scaled": sae(raw * 0.05), "rows": clients[0].state_dict()["rows"]}


if __name__ == "__main__":
    address, folder = sys.argv[1], Path(sys.argv[2])
    raw = torch.load(folder / "raw.pt")
    results = {
        "recipe": train_and_apply(address, folder / "recipe", raw),
        "normalized": train_and_apply(address, folder / "normalized", raw, normalize=True),
    }
    torch.save(results, folder / "results.pt")
