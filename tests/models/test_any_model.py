"""Module paths, and hooks of each model's own."""

import pytest
import torch

from activation_server.errors import InputError
from tests import tiny
from tests.models.harvesting import assert_close, harvester_for, random_ids
from tests.streams import hidden_states


@pytest.mark.parametrize(
    ("architecture", "path"),
    [("opt", "model.decoder.layers.1.fc1"), ("falcon", "transformer.h.1.mlp"), ("mamba", "backbone.layers.1.mixer")],
)
def test_paths_and_residual_hooks_work_on_other_architectures(architecture, path, tmp_path):
    model, ids, seen = tiny.random_model(architecture), random_ids(12), []
    harvester = harvester_for([tiny.save_model(tmp_path, model)], [f"{path}:input", path, "blocks.1.hook_resid_post"])
    model.get_submodule(path).register_forward_hook(lambda _, args, out: seen.extend([args[0].clone(), out.clone()]))
    seen += hidden_states(model, ids, 1 if architecture == "mamba" else 2)  # Mamba leaves out the embedding.

    for site, expected in zip(harvester.sites(ids), seen, strict=True):
        assert_close(site[0], expected.reshape(12, -1))


def test_each_model_may_have_its_own_hooks_and_a_star_is_every_block(pair):
    models, ids = [pair[0], {"name": pair[1], "hook_point": "model.layers.1"}], random_ids(9)

    acts = harvester_for(models, "blocks.*.hook_resid_pre", device=["cpu", "cpu"]).run(ids)[0]

    sites = [*((pair[0], block) for block in range(4)), (pair[1], 2)]
    assert_close(acts, torch.stack([hidden_states(model, ids, block)[0] for model, block in sites], 1))


def test_scales_that_nothing_reads_are_refused(tmp_path):
    model = tiny.random_model()
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | {"model.layers.1.mlp.up_proj.scale": torch.ones(1)})

    with pytest.raises(InputError, match="1 weights that nothing reads"):
        harvester_for([str(tmp_path)], "model.layers.1")
