"""Current models against plain transformers, and against the manual's table of what each gets."""

import re
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.models.current import CURRENT, block_output, blocks_of, current_model
from tests.models.harvesting import (
    assert_close,
    assert_each_as_alone,
    harvester_for,
    loaded,
    next_token_losses,
    random_ids,
)

POINTS = ["hook_resid_post", "hook_resid_pre", "hook_resid_mid", "hook_attn_out", "hook_mlp_out", "mlp.hook_in"]
MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
TABLE = re.search(r"\| model \| attention \|.*?\n\n", MANUAL, re.DOTALL)[0]
ROWS = {
    name: dict(zip(("attention", "compiled", "packed", "hooks"), cells, strict=True))
    for names, *cells in (line.strip("| ").split(" | ") for line in TABLE.strip().splitlines()[2:])
    for name in names.split(", ")
}
RELEASED = {
    **{"Llama": "llama", "Mistral": "mistral", "Mixtral": "mixtral", "Qwen2": "qwen2", "Qwen3": "qwen3"},
    **{
        "Gemma 2": "gemma2",
        "Phi-2": "phi",
        "GPT-2": "gpt2",
        "Pythia": "gpt_neox",
        "Falcon": "falcon",
        "BLOOM": "bloom",
    },
}


@pytest.fixture(scope="module", params=CURRENT)
def served(request, tmp_path_factory):
    model = current_model(request.param)
    hooks = [f"blocks.2.{point}" for point in POINTS[: 2 if request.param == "Mamba" else None]]
    return (
        request.param,
        model,
        harvester_for([tiny.save_model(tmp_path_factory.mktemp("m"), model)], hooks, evaluation=True),
    )


def plain_losses(model, ids):
    logits = model(input_ids=torch.as_tensor(ids)[None], use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1], torch.as_tensor(ids[1:]), reduction="none")


def mlp_ends(model):
    """The modules whose input is the MLP's, and whose output is what the block adds, by reading each model's code."""
    block = blocks_of(model)[2]
    mlp = getattr(block, "feed_forward", None) or block.mlp
    return mlp, getattr(block, "post_feedforward_layernorm", mlp)


def test_padded_and_packed_rows_are_those_of_plain_transformers(served):
    _, model, harvester = served

    assert harvester.plan.placements[0].cut
    assert_each_as_alone(harvester, lambda ids: block_output(model, ids, 2), [random_ids(20, 1, 135), random_ids(30)])


def test_the_evaluations_loss_is_the_models_own(served):
    _, model, harvester = served
    (ids,) = random_ids(40)

    assert_close(next_token_losses(harvester, 0, ids), plain_losses(model, ids))


def test_the_sites_inside_a_block_add_up_and_can_be_spliced(served):
    name, model, harvester = served
    if name == "Mamba":
        pytest.skip("its blocks have no attention and no MLP")
    (ids,), (mlp, last), seen = random_ids(40), mlp_ends(model), []

    def halve(module, inputs, output):
        seen.append((output[0] if isinstance(output, tuple) else output).reshape(40, -1))
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    with mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])), last.register_forward_hook(halve):
        expected = plain_losses(model, ids)
    post, pre, mid, attn_out, mlp_out, mlp_in = (site[0] for site in harvester.sites([ids]))

    assert_close(mlp_in, seen[0])
    assert_close(mlp_out, seen[1])
    assert_close(pre + attn_out, mid)
    if not name.startswith("Gemma 4"):  # Its blocks add and scale more.
        assert_close(mid + mlp_out, post)
    assert_close(next_token_losses(harvester, POINTS.index("hook_mlp_out"), ids, lambda values: values / 2), expected)


@pytest.mark.parametrize("name", ["Gemma 3", "Qwen2.5-VL", "Mistral 3"])
def test_of_a_multimodal_checkpoint_only_the_text_decoder_is_held_and_planned(name, tmp_path):
    model = current_model(name)
    decoder = model.get_decoder()
    kept = [decoder.embed_tokens, *decoder.layers[:2], decoder.norm]

    harvester = harvester_for([tiny.save_model(tmp_path, model)], "blocks.1.hook_resid_post")

    size = sum(weight.nbytes for module in kept for weight in module.parameters())
    assert sum(weight.nbytes for weight in loaded(harvester)._model.parameters()) == size
    assert list(harvester.plan.placements[0].weight_bytes.values()) == [size]


def test_the_manuals_table_lists_the_models_that_are_tested():
    assert ROWS.keys() == CURRENT.keys() | RELEASED.keys()


@pytest.mark.parametrize("name", ROWS)
def test_the_manuals_table_and_the_log_say_what_each_model_gets(name, tmp_path, caplog):
    model, row = current_model(name) if name in CURRENT else tiny.random_model(RELEASED[name]), ROWS[name]
    points = ["hook_attn_out", "hook_mlp_out", "mlp.hook_in"] if row["hooks"] == "yes" else ["hook_resid_post"]

    with caplog.at_level("INFO", "activation_server"):
        harvester_for([tiny.save_model(tmp_path, model)], [f"blocks.2.{point}" for point in points], compile=True)

    where, attention, compiled, packed = caplog.messages[-1].removeprefix(f"{tmp_path}: ").split("; ")
    assert where == "cut after 3 of its 4 blocks"
    assert attention.startswith({"the server's": "the server's", "its own": "its own", "none": "no"}[row["attention"]])
    assert re.match(
        {"yes": "compiled$", "no": "not compiled, because", "partly": "compiled but"}[row["compiled"]], compiled
    )
    assert packed.startswith("can be" if row["packed"].startswith("yes") else "cannot be packed, because")
