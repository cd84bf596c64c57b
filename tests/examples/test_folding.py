import itertools
import json

import pytest
import torch

from activation_client import BufferClient, RequestError, fold_factors
from examples.train_transcoder import Transcoder
from tests.recipes.pages import run_code

FACTORS = torch.tensor([0.25, 3.0])
LENGTHS = {"s": 2, "d": 5, "l": 7}


def weights_of(encoder="sdl", decoder="lsd", bias="sd", **lengths):
    generator = torch.Generator().manual_seed(0)
    layouts = {"W_enc": encoder, "W_dec": decoder, "b_dec": bias, "b_enc": "l"}
    return {
        key: torch.randn([(LENGTHS | lengths)[axis] for axis in axes], generator=generator)
        for key, axes in layouts.items()
    }


@pytest.mark.parametrize("subtracts_bias", [False, True])
@pytest.mark.parametrize("axes", ["".join(order) for order in itertools.permutations("sdl")])
def test_folded_weights_on_raw_rows_equal_the_originals_on_scaled_rows(axes, subtracts_bias):
    def run(weights, acts):
        inputs = acts - weights["b_dec"] if subtracts_bias else acts
        latents = (torch.einsum(f"bsd,{axes}->bl", inputs, weights["W_enc"]) + weights["b_enc"]).relu()
        return latents, torch.einsum(f"bl,{axes[::-1]}->bsd", latents, weights["W_dec"]) + weights["b_dec"]

    weights, raw = weights_of(axes, axes[::-1]), torch.arange(-45.0, 45).sin().view(9, 2, 5)
    latents, output = run(fold_factors(weights, FACTORS), raw)
    expected_latents, scaled_output = run(weights, raw * FACTORS[:, None])

    torch.testing.assert_close(latents, expected_latents)
    torch.testing.assert_close(output * FACTORS[:, None], scaled_output)


def test_a_one_site_sae_folds_under_its_own_key_names():
    sae = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU(), torch.nn.Linear(7, 5))
    raw = torch.arange(-20.0, 20).cos().view(8, 5)
    expected = sae(raw * 4) / 4
    sae.load_state_dict(
        fold_factors(sae.state_dict(), [4], encoder="0.weight", decoder="2.weight", decoder_bias="2.bias")
    )

    torch.testing.assert_close(sae(raw), expected)


@pytest.mark.parametrize("is_cross_layer", [False, True])
def test_a_transcoder_takes_its_inputs_factors_and_gives_back_its_outputs(is_cross_layer):
    torch.manual_seed(0)
    model, factors, raw = Transcoder(2, 5, 7, 3), torch.tensor([0.5, 9.0, 4.0, 0.1]), torch.randn(9, 2, 5)
    for name, weight in model.named_parameters():
        weight.data.normal_()[: 7 * (name == "W_dec.1" and not is_cross_layer)] = 0
    expected, weights = model(raw * factors[[3, 0], None]) / factors[[1, 2], None], model.state_dict()
    if is_cross_layer:
        for wrong in (factors, factors[[3, 0]]):
            with pytest.raises(RequestError, match="inputs= and outputs="):
                fold_factors(weights, wrong)
        folded = fold_factors(weights, factors, inputs=[3, 0], outputs=[1, 2])
    else:
        weights["W_dec"] = torch.stack([weights.pop(f"W_dec.{block}")[-7:] for block in (0, 1)])
        folded = fold_factors(weights, factors, inputs=[3, 0], outputs=range(1, 3))
        first, second = folded.pop("W_dec")
        folded |= {"W_dec.0": first, "W_dec.1": torch.cat([0 * second, second])}
    model.load_state_dict(folded)

    torch.testing.assert_close(model(raw), expected, rtol=1e-4, atol=1e-4)


def test_the_input_is_unchanged_and_a_missing_bias_can_be_declared():
    weights = weights_of(s=1)
    del weights["b_dec"]
    folded = fold_factors(weights, [2.0], decoder_bias=None)

    assert list(folded) == ["W_enc", "W_dec", "b_enc"]
    assert torch.equal(weights["W_enc"], weights_of(s=1)["W_enc"])
    assert torch.equal(folded["W_enc"], weights["W_enc"] * 2) and torch.equal(folded["W_dec"], weights["W_dec"] / 2)


def test_half_precision_weights_are_rounded_once():
    weights = {key: value.bfloat16() for key, value in weights_of().items()}
    folded = fold_factors(weights, [1.003, 0.3])["W_enc"]

    assert folded.dtype == torch.bfloat16
    assert torch.equal(folded[1], (weights["W_enc"][1].double() * 0.3).bfloat16())


@pytest.mark.parametrize(
    ("weights", "factors", "keys", "message"),
    [
        pytest.param(weights_of(), [2.0], {}, "does not fit 1 factor", id="one factor for two sites"),
        pytest.param(weights_of("dl", "ld", "d"), FACTORS, {}, "does not fit 2", id="two factors for an SAE"),
        pytest.param(weights_of("dl", "ld", "d", l=2), FACTORS, {}, "does not fit 2", id="two latents as sites"),
        pytest.param(weights_of(l=2), FACTORS, {}, "exactly one", id="two axes could be the sites"),
        pytest.param(weights_of(s=3), FACTORS, {}, r"shape \[3, 5, 7\]", id="three sites"),
        pytest.param(weights_of(bias="d"), FACTORS, {}, "b_dec", id="a bias shared by the sites"),
        pytest.param(weights_of(), FACTORS, {"decoder_bias": "b_enc"}, "b_enc", id="the encoder's bias"),
        pytest.param(weights_of(), FACTORS, {"encoder": "W"}, "Set encoder= to one of.*W_enc", id="no such key"),
        pytest.param(weights_of(), FACTORS, {"decoder": "W_enc"}, "Tied", id="tied"),
        pytest.param(weights_of() | {"W_dec": torch.ones(7, 2, 5).int()}, FACTORS, {}, "floating", id="integers"),
        pytest.param(weights_of("dl", "ls", "s"), [2.0], {}, "differ in size", id="a transcoder of unequal widths"),
        pytest.param(weights_of(), FACTORS, {"inputs": [0, 1]}, "both inputs and outputs", id="no outputs"),
        pytest.param(weights_of(), FACTORS, {"inputs": 2, "outputs": 0}, "from 0 to 1", id="no such input"),
        pytest.param(weights_of() | {"W_skip": None}, FACTORS, {"inputs": 0, "outputs": 1}, "W_skip", id="a skip"),
        pytest.param(weights_of() | {"W_dec": [torch.ones(7, 2, 5)] * 2}, FACTORS, {}, "not of one site", id="3 axes"),
        pytest.param(torch.nn.Linear(2, 2), FACTORS, {}, "state dict, not a Linear", id="a module"),
        *[
            pytest.param(weights_of(), factors, {}, "one positive number", id=f"factors {factors}")
            for factors in ([], 2.0, [1, 0], [1, -1], [1, float("nan")], [1, float("inf")], [[1], [2]], "none", None)
        ],
    ],
)
def test_what_does_not_fit_is_refused(weights, factors, keys, message):
    with pytest.raises(RequestError, match=message):
        fold_factors(weights, factors, **keys)


def test_the_documented_lines_fold_a_clients_own_site_and_save_its_info(serve, pair, tmp_path):
    weights = weights_of("dl", "ld", "d")
    with BufferClient(serve(normalize=[3.0, 0.5]).address, sites=1) as buffer:
        model = torch.nn.ParameterDict(weights)
        run_code("weights.md", "Folding the factors", model=model, buffer=buffer, out=tmp_path)
    saved = json.loads((tmp_path / "stream.json").read_text())

    assert torch.equal(torch.load(tmp_path / "crosscoder.pt")["W_dec"], weights["W_dec"] * 2)
    assert (saved["factors"], saved["sites"][0]["model"]) == ([0.5], pair[1])
