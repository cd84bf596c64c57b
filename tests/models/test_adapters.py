import json
import logging

import pytest
import safetensors.torch
import torch

from activation_server.errors import InputError
from tests import tiny
from tests.models.harvesting import assert_close, harvester_for, random_ids, relative_error
from tests.streams import hidden_states, stream_of

HOOK = "blocks.2.hook_resid_pre"
BRIDGED = ["blocks.2.hook_in", "hook_embed"]
PROJECTIONS = ["q_proj", "v_proj", "down_proj"]


@pytest.mark.parametrize("hook", [HOOK, BRIDGED])
def test_a_base_and_two_adapters_each_give_their_own_values(hook, pair, tmp_path):
    first = tiny.save_adapter(tmp_path / "first", tiny.random_model(), 1, target_modules=PROJECTIONS)
    second = tiny.save_adapter(tmp_path / "steps" / "100", tiny.random_model(), 2, target_modules=["up_proj"])
    models = [
        {"name": pair[0], "adapter": str(tmp_path / "first")},
        pair[0],
        {"name": pair[0], "adapter": str(tmp_path), "adapter_subfolder": "steps/100"},
    ]
    harvester, ids = harvester_for(models, hook), random_ids(20)

    expected = torch.stack([hidden_states(model, ids, 2)[0] for model in (first, pair[0], second)], dim=1)
    for _ in range(2):  # The second time starts from whichever adapter the first left active.
        acts = harvester.run(ids)[0, :, :: 1 if hook == HOOK else 2]
        torch.testing.assert_close(acts, expected, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(expected[:, 0], expected[:, 1], atol=0.1)
    assert len(harvester.plan.placements) == (1 if hook == HOOK else 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"layers_to_transform": [3]},
        {"modules_to_save": ["input_layernorm"]},
        *({"init_lora_weights": init} for init in ("gaussian", "eva", "orthogonal", "olora")),
    ],
    ids=str,
)
def test_an_adapter_may_reach_into_blocks_that_are_cut_off(settings, pair, tmp_path):
    import peft

    adapted = peft.get_peft_model(tiny.random_model(), peft.LoraConfig(r=2, target_modules=["v_proj"], **settings))
    for parameter in adapted.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    adapted.save_pretrained(tmp_path)
    ids = random_ids(9)

    acts = harvester_for([{"name": pair[0], "adapter": str(tmp_path)}], HOOK).run(ids)[0, :, 0]

    torch.testing.assert_close(acts, hidden_states(adapted, ids, 2)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"init_lora_weights": "pissa"}])
def test_an_adapter_that_rewrites_its_base_gets_a_copy_of_its_own(settings, tmp_path):
    import peft

    base = tiny.save_model(tmp_path / "base", tiny.random_model(attention_bias=True))
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], **settings)
    adapted = peft.get_peft_model(tiny.random_model(attention_bias=True), lora)
    for parameter in adapted.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    ids = random_ids(9)

    acts = harvester_for([base, {"name": base, "adapter": str(tmp_path / "adapter")}], HOOK).run(ids)[0]

    expected = torch.stack([hidden_states(model, ids, 2)[0] for model in (base, adapted)], dim=1)
    torch.testing.assert_close(acts, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_replaces_the_embedding_leaves_the_base_alone(pair, tmp_path):
    tiny.save_adapter(tmp_path, tiny.random_model(), target_modules=["lm_head"], modules_to_save=["embed_tokens"])
    weights = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    (embedding,) = [name for name in weights if "embed_tokens" in name]
    safetensors.torch.save_file(weights | {embedding: weights[embedding] + 1}, tmp_path / "adapter_model.safetensors")
    models, ids = [pair[0], {"name": pair[0], "adapter": str(tmp_path)}], random_ids(9)

    acts = harvester_for(models, "blocks.0.hook_resid_pre").run(ids)[0]

    (plain,) = hidden_states(pair[0], ids, 0)
    torch.testing.assert_close(acts, torch.stack([plain, plain + 1], dim=1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("hook", [HOOK, BRIDGED])
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_a_tied_embedding_changes_only_what_it_should(hook, target, tmp_path):
    import peft

    base = tiny.save_model(tmp_path / "base", tiny.random_model(tie_word_embeddings=True))
    lora = peft.LoraConfig(r=2, target_modules=[target, "q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.random_model(tie_word_embeddings=True), lora)
    adapted.get_input_embeddings().weight.data += 0.3  # PEFT saves the whole embedding with such an adapter.
    adapted.save_pretrained(tmp_path / "adapter")
    ids = random_ids(9)

    acts = harvester_for([base, {"name": base, "adapter": str(tmp_path / "adapter")}], hook).run(ids)[
        0, :, :: 1 if hook == HOOK else 2
    ]

    expected = torch.stack([hidden_states(model, ids, 2)[0] for model in (base, adapted)], dim=1)
    torch.testing.assert_close(acts, expected, rtol=1e-3, atol=1e-3)


def test_an_adapter_that_changes_nothing_at_the_hook_is_warned_of(settings, pair, tmp_path, caplog):
    tiny.save_adapter(tmp_path / "late", tiny.random_model(), target_modules=PROJECTIONS, layers_to_transform=[3])

    with caplog.at_level(logging.WARNING):
        stream_of(settings)
        assert "identical" not in caplog.text
        stream_of(settings, models=[pair[0], {"name": pair[0], "adapter": str(tmp_path / "late")}])

    assert "late at blocks.2.hook_resid_pre) are identical" in caplog.text


def test_an_adapter_with_missing_weights_is_refused(pair, tmp_path):
    tiny.save_adapter(tmp_path, tiny.random_model(), target_modules=PROJECTIONS)
    weights = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    safetensors.torch.save_file(
        {f"other.{name}": value for name, value in weights.items()}, tmp_path / "adapter_model.safetensors"
    )

    with pytest.raises(InputError, match="lacks 24 weights"):
        harvester_for([{"name": pair[0], "adapter": str(tmp_path)}], HOOK)


def test_an_adapter_for_another_model_is_refused(pair, tmp_path):
    tiny.save_adapter(tmp_path, tiny.random_model(intermediate_size=48), target_modules=["down_proj"])

    with pytest.raises(InputError, match=r"adapter of .* cannot be used.*size mismatch"):
        harvester_for([{"name": pair[0], "adapter": str(tmp_path)}], HOOK)


def test_an_adapter_that_adds_virtual_tokens_is_refused(pair, tmp_path):
    import peft

    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(tiny.random_model(), tuning).save_pretrained(tmp_path)

    with pytest.raises(InputError, match="virtual tokens"):
        harvester_for([{"name": pair[0], "adapter": str(tmp_path)}], HOOK)


@pytest.mark.parametrize("hook", [HOOK, BRIDGED])
@pytest.mark.parametrize(("base", "listed"), [("phi3", ["q_proj", "down_proj"]), ("llama", ["down_proj"])])
def test_an_adapter_with_weights_that_nothing_reads_is_refused(base, listed, hook, tmp_path):
    """A split projection on a base that has fused ones, and a config that lists too few modules."""
    tiny.save_adapter(tmp_path / "lora", tiny.random_model(), target_modules=["q_proj", "down_proj"])
    settings = tmp_path / "lora" / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"target_modules": listed}))
    model = {"name": tiny.save_model(tmp_path / "base", tiny.random_model(base)), "adapter": str(tmp_path / "lora")}

    with pytest.raises(InputError, match=r"weights that nothing reads, such as model.layers.0.self_attn.q_proj.lora_A"):
        harvester_for([model], hook)


def test_a_base_switches_among_adapters_of_other_kinds_and_plain_ones(pair, tmp_path):
    kinds = [{"use_dora": True}, {"use_rslora": True}, {"lora_bias": True}, {"target_modules": ["up_proj"]}]
    base = tiny.save_model(tmp_path / "base", tiny.random_model(attention_bias=True))
    merged = [
        tiny.save_adapter(
            tmp_path / str(n), tiny.random_model(attention_bias=True), n, **{"target_modules": ["v_proj"]} | kind
        )
        for n, kind in enumerate(kinds)
    ]
    models = [base, *({"name": base, "adapter": str(tmp_path / str(n))} for n in range(len(kinds)))]
    harvester, ids = harvester_for(models, HOOK), random_ids(9)

    assert len(harvester.plan.placements) == 1
    for _ in range(2):
        assert_close(
            harvester.run(ids)[0], torch.stack([hidden_states(each, ids, 2)[0] for each in (base, *merged)], 1)
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_keep_an_adapter_that_merging_would_round_away(dtype, pair, tmp_path):
    import peft

    lora = peft.LoraConfig(r=2, lora_alpha=0.003, target_modules=["v_proj"], init_lora_weights=False)
    model = tiny.random_model().to(getattr(torch, dtype))
    peft.get_peft_model(model, lora).save_pretrained(tmp_path)  # PEFT runs the adapter in float32.
    layer, (ids,), seen = model.model.layers[0].self_attn.v_proj, random_ids(150), []
    layer.register_forward_hook(lambda _, inputs, output: seen.append(output[0].float()))
    hidden_states(model, [ids], 0)
    models = [pair[0], {"name": pair[0], "adapter": str(tmp_path)}]

    plain, adapted = harvester_for(models, "model.layers.0.self_attn.v_proj", dtype=dtype).sites([ids])

    assert 0 < relative_error(seen[0], plain[0]) < 2**-8
    assert relative_error(adapted[0] - plain[0], seen[0] - plain[0]) < 0.15
