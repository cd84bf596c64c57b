"""The cut model against TransformerLens, and both against the whole Hugging Face model."""

import pytest
import torch
import transformers

from tests import tiny
from tests.models.current import current_model
from tests.models.harvesting import assert_close, harvester_for, random_ids
from tests.streams import hidden_states


@torch.no_grad()
def bridge_cache(model, ids, reads_mlp_in=True):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    bridge = build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
    if reads_mlp_in:
        bridge.set_use_hook_mlp_in(True)
    ids = torch.as_tensor(ids)[None]
    return bridge.run_with_cache(ids, attention_mask=torch.ones_like(ids))[1]


def points_of(architecture):
    points = ["hook_resid_pre", "hook_resid_post", "hook_in", "hook_out", "hook_attn_out", "hook_mlp_out"]
    points += ["hook_mlp_in", "mlp.hook_in", "mlp.hook_pre", "mlp.hook_post", "mlp.hook_out"]
    points += ["attn.hook_in", "attn.hook_z", "attn.hook_out"]
    points += ["hook_resid_mid"] * (architecture != "gpt_neox")
    points += ["mlp.hook_pre_linear"] * (architecture not in ("gpt2", "gpt_neox", "mixtral", "qwen3_moe"))
    norms = ["ln1", "ln2"] * (architecture != "olmo2")
    norms += ["ln1_post", "ln2_post"] * (architecture in ("gemma2", "gemma3_text", "olmo2"))
    return points + [f"{norm}.hook_{end}" for norm in norms for end in ("in", "normalized", "out")]


@pytest.mark.parametrize("architecture", tiny.COMMON)
def test_the_cut_model_gives_transformerlens_values(architecture, tmp_path):
    hooks = ["blocks.0.hook_resid_pre", "blocks.3.hook_resid_post"]
    hooks += [f"blocks.{block}.{point}" for block in (1, 2) for point in points_of(architecture)]
    model, (ids, short) = tiny.random_model(architecture), random_ids(150, 20)
    for name, weight in model.named_parameters():
        if "norm" in name or "ln_" in name:  # Or a norm's gain and bias would change nothing.
            weight.data += 0.2 * torch.randn_like(weight)
    harvester = harvester_for([tiny.save_model(tmp_path, model)], hooks)

    sites = harvester.sites([ids, short])

    assert harvester.plan.placements[0].cut
    cache = bridge_cache(model, ids)
    for hook, site in zip(hooks, sites, strict=True):
        assert_close(site[0], cache[hook][0].flatten(1), hook)


@pytest.mark.parametrize("name", ["Gemma 4", "Gemma 4 with experts"])
def test_a_block_that_adds_and_scales_more_gives_transformerlens_values(name, tmp_path):
    hooks = [f"blocks.1.{point}" for point in ("hook_resid_pre", "hook_resid_post", "hook_attn_out", "hook_mlp_out")]
    model, (ids,) = current_model(name), random_ids(20)
    harvester = harvester_for([tiny.save_model(tmp_path, model)], hooks)

    assert harvester.plan.placements[0].cut
    cache = bridge_cache(model, ids, reads_mlp_in=False)
    for hook, site in zip(hooks, harvester.sites([ids]), strict=True):
        assert_close(site[0], cache[hook][0], hook)


@pytest.mark.parametrize("change", [{"attn_logit_softcapping": None}, {"sliding_window": 256}])
def test_soft_capping_and_the_window_both_matter_in_the_tiny_gemma(change):
    ids = random_ids(150)
    (usual,), (changed,) = (hidden_states(tiny.random_model("gemma2", **c), ids, 2) for c in ({}, change))

    assert (usual - changed).norm() > 0.1 * usual.norm()


def test_the_cut_model_gives_transformerlens_values_on_the_demo_pair():
    models, hook = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"], "blocks.15.hook_resid_pre"
    ids = transformers.AutoTokenizer.from_pretrained(models[0])("<|endoftext|>def add(a, b):\n    return a").input_ids

    acts = harvester_for(models, hook).run([ids])[0]

    for site, name in enumerate(models):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        torch.testing.assert_close(acts[1:, site], bridge_cache(model, ids)[hook][0, 1:], rtol=1e-3, atol=1e-3)


def test_resid_post_is_the_next_resid_pre_and_the_last_is_before_the_final_norm(pair):
    hooks = ["blocks.1.hook_resid_post", "blocks.2.hook_resid_pre", "blocks.3.hook_resid_post"]
    model, ids = tiny.random_model(), random_ids(12)

    acts = harvester_for(pair[:1], hooks).run(ids)[0]

    (normed,) = hidden_states(model, ids, 4)
    assert torch.equal(acts[:, 0], acts[:, 1])
    assert_close(model.model.norm(acts[:, 2]), normed)
    assert not torch.allclose(acts[:, 2], normed, atol=0.1)


def test_sites_are_ordered_by_model_then_hook(pair):
    ids = random_ids(12)

    acts = harvester_for(pair, ["blocks.3.hook_resid_pre", "blocks.1.hook_resid_pre"]).run(ids)[0]

    expected = [hidden_states(model, ids, block)[0] for model in pair for block in (3, 1)]
    assert_close(acts, torch.stack(expected, dim=1))


def test_gpt2_gives_all_twelve_layers_from_one_pass():
    name, ids = "openai-community/gpt2", [[50256, 464, 3290, 318, 922]]

    acts = harvester_for([name], [f"blocks.{block}.hook_resid_post" for block in range(12)]).run(ids)[0]

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert acts.shape == (5, 12, 768)
    for block in (0, 5, 10):
        assert_close(acts[:, block], hidden_states(model, ids, block + 1)[0])


def test_blocks_past_the_hook_are_not_even_read(tmp_path):
    model = tiny.random_model()
    early = {
        name: value for name, value in model.state_dict().items() if "layers.2" not in name and "layers.3" not in name
    }
    model.save_pretrained(tmp_path, state_dict=early)

    acts = harvester_for([str(tmp_path)], "blocks.2.hook_resid_pre").run(random_ids(9))

    assert_close(acts[0, :, 0], hidden_states(model, random_ids(9), 2)[0])


@pytest.mark.parametrize(
    ("architecture", "module", "width"),
    [("llama", "model.layers.1.mlp.down_proj", 64), ("gpt2", "transformer.h.1.mlp.c_proj", 128)],
)
def test_any_other_hook_takes_the_bridge_and_reads_pad_ids_as_tokens(architecture, module, width, tmp_path):
    model, ids, inputs = tiny.random_model(architecture), [[tiny.PAD, tiny.PAD, 7, tiny.PAD, 9]], []
    hooks = ["blocks.1.mlp.out.hook_in", "blocks.1.attn.hook_z", "blocks.1.hook_mlp_in"]
    harvester = harvester_for([tiny.save_model(tmp_path, model)], hooks)
    model.get_submodule(module).register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    hidden_states(model, ids, 0)

    assert not harvester.plan.placements[0].cut
    assert harvester.plan.layout.widths == (width, 64 if architecture == "llama" else 32, 32)
    assert_close(harvester.sites(ids)[0], inputs[0])


def test_center_subtracts_each_rows_mean_at_each_site(pair):
    ids = random_ids(12)

    acts = harvester_for(pair, "blocks.2.hook_resid_pre", center=True).run(ids)[0]

    for site, model in enumerate(pair):
        (expected,) = hidden_states(model, ids, 2)
        assert_close(acts[:, site], expected - expected.mean(-1, keepdim=True))
