"""What docs/from-buffer.md says about matching models that TransformerLens loaded with its default processing."""

import numpy as np
import pytest
import torch

from tests import tiny
from tests.streams import read_rows, stream_of

HOOKS = ["blocks.0.hook_resid_pre", "blocks.2.hook_resid_pre", "blocks.3.hook_resid_post"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("architecture", "center"), [("gpt2", True), ("gpt_neox", True), ("llama", False), ("gemma2", False)]
)
@torch.no_grad()
def test_center_matches_processed_weights_for_layer_norm_models_only(architecture, center, settings, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    model = tiny.random_model(architecture)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases start at 0 and gains at 1, which would leave nothing to fold.
            parameter += 0.2 * torch.randn_like(parameter)
    folder = tiny.save_model(tmp_path / "model", model)
    bridge = TransformerBridge.boot_transformers(folder, device="cpu")
    bridge.enable_compatibility_mode(disable_warnings=True)

    def served_and_expected(center):
        stream = stream_of(settings, models=[folder], hook_point=HOOKS, normalize="none", center=center, norm_batches=1)
        labels, _, acts = read_rows(stream, at_least=64)
        ids = torch.tensor(np.array([stream.trace(id).token_ids for id in labels["sequence"].tolist()]))
        cache = bridge.run_with_cache(ids, names_filter=HOOKS)[1]
        expected = torch.stack([cache[hook] for hook in HOOKS], dim=2)  # [rows, length, sites, d_model]
        return acts.float(), expected[range(len(ids)), labels["position"].tolist()]

    torch.testing.assert_close(*served_and_expected(center), rtol=2**-8, atol=1e-4)
    assert not torch.allclose(*served_and_expected(not center), rtol=2**-8, atol=1e-2)
