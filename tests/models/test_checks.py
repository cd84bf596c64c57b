"""Models that fail each check at the start. Each falls back, says why, and still gives its own values."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from activation_server.errors import InputError
from tests import tiny
from tests.models.current import block_output, current_model
from tests.models.harvesting import (
    assert_close,
    assert_each_as_alone,
    harvester_for,
    loaded,
    next_token_losses,
    random_ids,
)

HOOK = "blocks.2.hook_resid_post"


def summary_of(model, folder, **settings):
    harvester = harvester_for([tiny.save_model(folder, model)], HOOK, **settings)
    assert_each_as_alone(harvester, lambda ids: block_output(model, ids, 2), [random_ids(100, 1, 50), random_ids(30)])
    return loaded(harvester).summary


def test_a_mask_that_differs_only_past_the_sample_keeps_the_models_own_attention(tmp_path):
    summary = summary_of(current_model("Llama 4", attention_chunk_size=32), tmp_path, compile=False)

    assert "its own sdpa attention" in summary and "at 160 tokens its mask" in summary and "cannot be packed" in summary


def test_a_window_that_is_only_in_the_mask_is_followed(tmp_path):
    model = tiny.random_model("phimoe")

    assert "; the server's attention; " in summary_of(model, tmp_path)


def test_an_attention_that_depends_on_the_place_in_the_row_is_not_packed(tmp_path):
    summary = summary_of(current_model("Llama 4", floor_scale=160), tmp_path)

    assert "; the server's attention; " in summary and "place in the row" in summary


def test_a_recurrent_layer_is_not_packed_however_little_it_carries_over(tmp_path):
    model = current_model("Qwen3.5")
    for block in model.get_decoder().layers[::2]:
        block.linear_attn.out_proj.weight *= 1e-7

    assert "carry one sequence's state into the next" in summary_of(model, tmp_path)


def test_positions_that_ignore_the_boundaries_are_not_packed(tmp_path, monkeypatch):
    forward = transformers.GPT2Model.forward
    monkeypatch.setattr(transformers.GPT2Model, "forward", lambda *a, position_ids=None, **k: forward(*a, **k))

    harvester = harvester_for([tiny.save_model(tmp_path, tiny.random_model("gpt2"))], HOOK)

    assert "a packed sequence differs by" in loaded(harvester).summary


def test_an_argument_that_the_servers_attention_lacks_is_noticed_though_it_changes_nothing_yet(tmp_path, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", lambda *a, **k: forward(*a, **k, top_keys=2048))

    assert "because its attention takes top_keys" in summary_of(tiny.random_model(), tmp_path)


@pytest.mark.parametrize(("dtype", "first_odd_block"), [("float32", 0), ("bfloat16", 0), ("float32", 3)])
def test_an_attention_with_arithmetic_of_its_own_stays_eager(dtype, first_odd_block, tmp_path, monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def sharper(module, query, *args, **kwargs):
        return eager(module, query * (2 if module.layer_idx >= first_odd_block else 1), *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    model, (ids,) = tiny.random_model(), random_ids(30)

    harvester = harvester_for([tiny.save_model(tmp_path, model)], HOOK, dtype=dtype, evaluation=True)

    # A block past the hook decides only for the evaluation.
    assert ("its own eager attention" in loaded(harvester).summary) == (first_odd_block == 0)
    if dtype == "float32":
        labels = torch.as_tensor(ids)[None]
        assert_close(next_token_losses(harvester, 0, ids).mean(), model(labels, labels=labels).loss.detach())


def test_a_block_whose_sums_do_not_hold_gets_only_the_sites_that_need_none(tmp_path, monkeypatch):
    def forward(self, hidden_states, **kwargs):
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0].tanh()
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", forward)

    with pytest.raises(
        InputError,
        match=r"no hook_point 'blocks.1.hook_attn_out'.*it has hook_in, hook_mlp_in, hook_out, hook_resid_mid",
    ):
        harvester_for([tiny.save_model(tmp_path)], ["blocks.1.hook_attn_out", "model.layers.1"])


def test_a_sum_that_holds_only_without_the_weights_is_refused(tmp_path, monkeypatch):
    def forward(self, hidden_states, **kwargs):
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states)) + self.mlp.down_proj.weight[:, 0]

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", forward)

    with pytest.raises(InputError, match=r"model.layers.0.mlp seemed to be what a block adds"):
        harvester_for([tiny.save_model(tmp_path)], "blocks.0.hook_mlp_out")


@pytest.mark.parametrize("architecture", ["granite", "granitemoeshared", "phi", "opt", "bloom", "falcon"])
def test_sites_are_found_by_structure_and_a_splice_reaches_only_its_branch(architecture, tmp_path, monkeypatch):
    """Multipliers, an MLP in two parts, one norm for both branches, an MLP that is no module, and sums in modules."""
    monkeypatch.setitem(sys.modules, "transformer_lens", None)
    points = ["hook_resid_pre", "hook_attn_out", "hook_mlp_out", "hook_resid_post", "hook_mlp_in", "mlp.hook_in"]
    folder, (ids,) = tiny.save_model(tmp_path, tiny.random_model(architecture)), random_ids(20)
    harvester = harvester_for([folder], [f"blocks.1.{point}" for point in points], evaluation=True)

    pre, attn_out, mlp_out, post, _, _ = harvester.sites([ids])

    def losses(point, change):
        return next_token_losses(harvester, points.index(point), ids, change)

    assert_close(pre + attn_out + mlp_out, post)
    assert_close(losses("hook_mlp_out", lambda _: pre), losses("hook_resid_post", lambda _: 2 * pre + attn_out))
    if architecture != "opt":  # Its norms have no bias as yet, so zeros before a norm are zeros after it.
        assert_close(losses("hook_mlp_in", torch.zeros_like), losses("mlp.hook_in", torch.zeros_like))


@pytest.mark.parametrize("hook", [HOOK, [HOOK, "hook_embed"]])
def test_with_longrope_neither_padding_nor_packing_changes_a_sequences_values(hook, tmp_path):
    model = current_model("Phi-4-mini", original_max_position_embeddings=32)
    harvester = harvester_for([tiny.save_model(tmp_path, model)], hook)
    (ids,) = random_ids(33)

    assert not torch.allclose(block_output(model, ids, 2)[:32], block_output(model, ids[:32], 2), atol=0.1)
    for groups in ([random_ids(33, 32, 5), random_ids(100)], [random_ids(20, 30, 31)], [random_ids(40, 50)]):
        assert_each_as_alone(harvester, lambda ids: block_output(model, ids, 2), groups)
    harvester._has_one_shape, harvester._config = True, harvester._config.model_copy(update={"model_batch_size": 2})
    assert_close(harvester.sites([ids[:9]])[0][0, :9], block_output(model, ids[:9], 2), "padded as on a GPU")


def test_with_longrope_a_short_sequence_is_evaluated_beside_a_long_one_as_it_is_alone(tmp_path):
    model, (long, short) = current_model("Phi-4-mini", original_max_position_embeddings=32), random_ids(50, 20)
    harvester = harvester_for([tiny.save_model(tmp_path, model)], HOOK, evaluation=True)
    model.model.layers[2].register_forward_hook(lambda module, inputs, output: output / 2)

    states = harvester.final_states(0, np.stack([long, np.resize(short, 50)]), [50, 20], lambda values: values / 2)

    for row, ids in zip(states, (long, short), strict=True):
        assert_close(row[: len(ids)], model.model(torch.as_tensor(ids)[None]).last_hidden_state[0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"intermediate_size": 48}, r"9 do not fit its config.json, such as model.layers.0.mlp.down_proj"),
        ({"hidden_act": "new"}, "cannot be built from its config: KeyError: 'new'"),
        ({"model_type": "t5"}, "not a causal language model"),
    ],
)
def test_a_config_that_fails_gives_one_error(change, words, tmp_path):
    tiny.save_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))

    with pytest.raises(InputError, match=words):
        harvester_for([str(tmp_path)], HOOK)


@pytest.mark.parametrize("hook", [HOOK, "model.layers.2"])
@pytest.mark.parametrize("needs_weights", [False, True])
def test_a_forward_pass_that_fails_gives_one_error_and_no_advice_that_fails_too(hook, needs_weights, pair, monkeypatch):
    def forward(self, values):
        if self.down_proj.weight.any() or not needs_weights:
            raise ZeroDivisionError("a bug in the model")
        return values

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)

    with pytest.raises(InputError, match="ZeroDivisionError: a bug in the model") as raised:
        harvester_for(pair[:1], hook)
    assert "module path" not in str(raised.value) and "Name " not in str(raised.value)
