"""`make recipes` runs this, and `make test` does not."""

import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from sae_lens import SAE, ActivationsStore

from activation_client import BufferClient
from tests.recipes.pages import run_code
from tests.recipes.scores import explained_variance

SIZES = {"site": 1, "steps": 400, "latents": 128, "k": 16, "lr": 1e-2, "device": "cpu"}


@pytest.fixture
def recipe():
    torch.manual_seed(0)
    return run_code("recipes.md", "SAELens")


def test_the_saved_sae_reconstructs_raw_activations(recipe, address, raw, pair, token_file, tmp_path):
    clients = []
    recipe["BufferClient"] = lambda *given, **options: clients.append(BufferClient(*given, **options)) or clients[0]
    recipe["train"](address, tmp_path / "sae", **SIZES)
    sae = SAE.load_from_disk(tmp_path / "sae")

    assert explained_variance(raw, sae(raw)) > 0.8
    assert sae.encode(raw).count_nonzero() / len(raw) == pytest.approx(SIZES["k"], rel=0.2)
    assert (sae.cfg.metadata.model_name, sae.cfg.metadata.hook_name) == (pair[1], "blocks.2.hook_resid_pre")
    assert json.loads((tmp_path / "sae/stream.json").read_text())["factors"] == pytest.approx([0.05])
    assert clients[0].state_dict()["rows"] == SIZES["steps"] * 64

    model = run_code("weights.md", "In SAELens", path=tmp_path / "sae")["model"]
    rows = Dataset.from_dict({"input_ids": np.load(token_file)})
    store = ActivationsStore.from_sae(model, sae, rows, total_tokens=64, train_batch_size_tokens=64)
    torch.testing.assert_close(store.get_activations(store.get_batch_tokens(2)).flatten(0, 1), raw[:16])
    batch = store.next_batch()
    assert explained_variance(batch, sae(batch)) > 0.8


def test_a_stream_that_ends_early_raises_and_saves_nothing(recipe, serve, tmp_path):
    with pytest.raises(StopIteration):
        recipe["train"](serve().address, tmp_path / "sae", **SIZES)
    assert not (tmp_path / "sae").exists()


def test_evaluate_agrees_with_sae_lens_on_the_same_sae(serve, connect, pair, token_file):
    from sae_lens import StandardSAE, StandardSAEConfig
    from sae_lens.evals import get_recons_loss
    from sae_lens.load_model import load_model
    from sae_lens.saes.sae import SAEMetadata
    from sae_lens.training.activation_scaler import ActivationScaler

    torch.manual_seed(0)
    hook, ids = "model.layers.1", torch.from_numpy(np.load(token_file))
    sae = StandardSAE(StandardSAEConfig(d_in=32, d_sae=256, metadata=SAEMetadata(hook_name=hook, hook_head_index=None)))
    address = serve(models=pair[:1], hook_point=hook, evaluation=True).address
    ours = connect(address, sites=0, normalize=False).evaluate(sae, 64, split="train")
    model = load_model("AutoModelForCausalLM", pair[0], "cpu", {"dtype": torch.float32})
    theirs = get_recons_loss(sae, model, ActivationScaler(), ids, True, True, ignore_tokens=[2])

    found = [ours.loss, ours.spliced_loss, ours.ablated_loss, ours.kl]
    names = ["ce_loss_without_sae", "ce_loss_with_sae", "ce_loss_with_ablation", "kl_div_with_sae"]
    assert [float(each) for each in found] == pytest.approx(
        [theirs[name][:, 1:8].mean().item() for name in names], rel=0.01
    )
