"""`export_dictionary`, read back with safetensors and run by hand on a plain model's own activations.

`make recipes` loads such exports in the real libraries.
"""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from activation_client import ActivationError, RequestError, export_dictionary
from activation_client.export import exporting, formats
from tests.servers import Process, write_config
from tests.streams import batches, rows_of

HOOKS = [f"blocks.{block}.{point}" for point in ("mlp.hook_in", "hook_mlp_out") for block in (0, 1)]
HOOKS += ["blocks.1.mlp.hook_post", "model.layers.0.mlp:input", "model.layers.0.mlp", "model.layers.0:input"]
FACTORS = [3.0, 0.2, 0.5, 7.0, 2.0, 1.0, 1.0, 1.0]
SAE = {"format": "sae_lens", "subtract_b_dec": True, "inputs": 0}
TRACER = {"format": "circuit_tracer", "inputs": [0, 1], "outputs": [2, 3]}


@pytest.fixture(scope="module")
def config(pair, token_file, tmp_path_factory):
    return {
        **{"models": pair[:1], "hook_point": HOOKS, "normalize": FACTORS, "data": [str(token_file)], "seq_len": 9},
        **{"batch_size": 16, "buffer_mult": 4, "model_batch_size": 64, "dtype": "float32", "device": "cpu"},
        "state_dir": str(tmp_path_factory.mktemp("state")),
    }


@pytest.fixture(scope="module")
def address(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    server = Process(folder / "server", ["serve", write_config(folder / "config.toml", config), "--port", 0])
    yield server.ready().address
    server.kill()


@pytest.fixture(scope="module")
def raw(pair, token_file):
    """The model's own values at the first four sites: [sites, rows, d_model]."""
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(pair[0]), []
    for block in model.model.layers[:2]:
        block.mlp.register_forward_hook(lambda module, inputs, output: seen.append((inputs[0], output)))
    with torch.no_grad():
        model(torch.from_numpy(np.load(token_file)))
    return torch.stack([site[:, 1:].flatten(0, 1) for sites in zip(*seen, strict=True) for site in sites])


def random(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {key.replace("__", "."): torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def sae(width=32, **more):
    return random(W_enc=(width, 48), b_enc=48, W_dec=(48, 32), b_dec=32) | more


def transcoder(is_cross_layer=True):
    decoders = {"W_dec__0": (48, 32), "W_dec__1": (96, 32)} if is_cross_layer else {"W_dec": (2, 48, 32)}
    return random(W_enc=(2, 32, 48), b_enc=(2, 48), b_dec=(2, 32), **decoders)


def close(found, expected):
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("is_centred", [False, True])
def test_an_sae_gives_its_latents_and_outputs_on_the_models_own_values(
    is_centred, address, serve, config, connect, raw, pair, tmp_path, caplog
):
    address = serve(**config | {"center": True}).address if is_centred else address
    weights, rows = sae(), raw[1] - raw[1].mean(1, keepdim=True) * is_centred
    for subtracts, normalize in ((True, True), (False, True), (True, False)):
        client, factor = connect(address, sites=1, normalize=normalize), 0.2 if normalize else 1
        export_dictionary(tmp_path / "sae", weights, client, format="sae_lens", subtract_b_dec=subtracts)
        saved, settings = load_file(tmp_path / "sae/sae_weights.safetensors"), (tmp_path / "sae/cfg.json").read_text()
        latents = ((rows * factor - weights["b_dec"] * subtracts) @ weights["W_enc"] + weights["b_enc"]).relu()
        found = ((raw[1] - saved["b_dec"] * subtracts) @ saved["W_enc"] + saved["b_enc"]).relu()

        close(found, latents)
        close((found @ saved["W_dec"] + saved["b_dec"]) * factor, latents @ weights["W_dec"] + weights["b_dec"])
        assert json.loads(settings)["apply_b_dec_to_input"] == subtracts
    metadata = [json.loads(settings)["metadata"][key] for key in ("model_name", "hook_name", "context_size")]
    assert metadata == [pair[0], HOOKS[1], 9] and ("lack each row's mean" in caplog.text) == is_centred


@pytest.mark.parametrize("is_cross_layer", [False, True])
def test_a_top_k_transcoder_gets_thresholds_that_keep_its_l0(is_cross_layer, address, connect, raw, tmp_path):
    weights, out = transcoder(is_cross_layer), tmp_path / "out"
    result = export_dictionary(out, weights, connect(address), **TRACER, k=5)
    saved = {key: each for path in out.glob("*.safetensors") for key, each in load_file(path).items()}
    if not is_cross_layer:
        layers = [load_file(out / f"layer_{block}.safetensors") for block in (0, 1)]
        saved = {f"{key.split('.')[-1]}_{block}": each for block in (0, 1) for key, each in layers[block].items()}
    latents = []
    for block in (0, 1):
        scores = raw[block] * FACTORS[block] @ weights["W_enc"][block] + weights["b_enc"][block]
        close(raw[block] @ saved[f"W_enc_{block}"].T + saved[f"b_enc_{block}"], scores)
        latents.append(scores * (scores > saved[f"threshold_{block}"]))
    if is_cross_layer:
        found = latents[0] @ saved["W_dec_0"][:, 1] + latents[1] @ saved["W_dec_1"][:, 0]
        expected = torch.cat(latents, 1) @ weights["W_dec.1"]
    else:
        found, expected = latents[1] @ saved["W_dec_1"], latents[1] @ weights["W_dec"][1]

    close((found + saved["b_dec_1"]) * FACTORS[3], expected + weights["b_dec"][1])
    l0 = [each.count_nonzero().item() / len(each) for each in latents]
    assert [*l0, result.l0_before, result.l0_after] == pytest.approx([5] * 4, rel=0.1)
    kind = json.loads((out / "config.yaml").read_text())["model_kind"]
    assert kind == ("cross_layer_transcoder" if is_cross_layer else "transcoder_set")


def test_the_figures_are_the_weights_own_and_folded_weights_are_refused(address, connect, raw, tmp_path):
    """A linear map from block 1's input to its output, as a transcoder with a pair of latents for each dimension."""
    inputs, outputs = raw[1] * FACTORS[1], raw[3] * FACTORS[3]
    linear, both = torch.linalg.lstsq(inputs, outputs).solution, torch.cat([torch.eye(32), -torch.eye(32)])
    weights = {"W_enc": both.T, "b_enc": torch.zeros(64), "W_dec": both @ linear, "b_dec": torch.zeros(32)}
    explained = 1 - (inputs @ linear - outputs).square().mean() / outputs.var(0).mean()
    options = {"format": "sae_lens", "inputs": HOOKS[1], "outputs": HOOKS[3]}
    result = export_dictionary(tmp_path / "out", weights, connect(address), **options)

    assert (result.l0_before, result.l0_after) == pytest.approx((32, 32), abs=0.1)
    assert result.explained_variance_before == pytest.approx(explained.item(), abs=0.05)
    assert result.explained_variance_after == pytest.approx(result.explained_variance_before, abs=1e-4)
    scaled_down = connect(address, sites=[0, 2])  # Its factors would make folded outputs six times too large.
    linear, options = torch.linalg.lstsq(raw[0], raw[2]).solution, options | {"inputs": 0, "outputs": 1}
    with pytest.raises(RequestError, match=r"folded already.*normalize=False"):
        export_dictionary(tmp_path / "out", weights | {"W_dec": both @ linear}, scaled_down, **options)


def test_module_paths_get_the_names_that_each_library_has(address, connect, tmp_path):
    client = connect(address)

    def metadata(folder=""):
        found = json.loads((tmp_path / folder / "cfg.json").read_text())["metadata"]
        return [found["model_class_name"], found["hook_name"], found.get("hook_name_out")]

    export_dictionary(tmp_path, sae(), client, **SAE | {"inputs": 6})
    assert metadata() == ["AutoModelForCausalLM", "model.layers.0.mlp", None]
    export_dictionary(tmp_path, sae(), client, format="sae_lens", inputs=5, outputs=6)
    assert metadata() == ["TransformerBridge", "blocks.0.mlp.hook_in", "blocks.0.mlp.hook_out"]
    export_dictionary(tmp_path, transcoder(False), client, **TRACER | {"format": "sae_lens"})
    assert metadata(HOOKS[1]) == ["TransformerBridge", HOOKS[1], HOOKS[3]] and not (tmp_path / "cfg.json").exists()
    export_dictionary(tmp_path, sae(), client, format="circuit_tracer", inputs=5, outputs=6)
    found = json.loads((tmp_path / "config.yaml").read_text())
    assert (found["feature_input_hook"], found["feature_output_hook"]) == ("mlp.hook_in", "mlp.hook_out")


@pytest.mark.parametrize(
    ("weights", "options", "words"),
    [
        (sae(), SAE | {"format": "sparsify"}, "format must be"),
        (sae(), SAE | {"subtract_b_dec": None}, "needs subtract_b_dec"),
        (sae(), SAE | {"inputs": None}, "which of the client's 8 site"),
        (sae(), SAE | {"inputs": 9}, "inputs has 9"),
        (sae(), SAE | {"inputs": 4}, r"W_enc has shape \[32, 48\], and must have \[\d+, 48\]"),
        (sae(), SAE | {"inputs": 7}, "SAELens has no hook for 'model.layers.0:input'"),
        (sae(), SAE | {"k": 49}, "k must be a whole number from 1 to 48"),
        (sae(), SAE | {"format": "circuit_tracer"}, "only transcoders"),
        (sae(), SAE | {"outputs": 2}, "subtract_b_dec is for SAEs"),
        (sae(threshold=torch.ones(48)), SAE | {"k": 4}, "both k and a threshold"),
        (sae(threshold=torch.ones(5)), SAE, r"threshold has shape \[5\]"),
        (sae(W_skip=torch.ones(32, 32)), SAE, "'W_skip'.*would lose"),
        (sae(W_dec=torch.ones(32, 48)), SAE, "transposed"),
        (sae(b_enc=torch.full((48,), torch.nan)), SAE, "NaN"),
        (sae(b_dec=None), SAE, "has no 'b_dec'"),
        (sae(W_enc=torch.ones(2, 32, 48)), SAE, "Neither library has crosscoders"),
        (torch.nn.Linear(2, 2), SAE, "state dict, not a Linear"),
        (transcoder(), TRACER | {"format": "sae_lens"}, "no cross-layer"),
        (transcoder(), TRACER | {"outputs": [2]}, "one output for each layer"),
        (transcoder(), TRACER | {"inputs": [1, 0], "outputs": [3, 2]}, "in order from block 0"),
        (transcoder(), TRACER | {"inputs": [2, 3], "outputs": [0, 1]}, "inputs are.*needs one of"),
        (sae(), TRACER | {"inputs": 1, "outputs": 3}, "in order from block 0"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_written(address, connect, tmp_path, weights, options, words):
    with pytest.raises(RequestError, match=words):
        export_dictionary(tmp_path / "out", weights, connect(address), **options)
    assert not list(tmp_path.iterdir())


def test_a_failed_export_keeps_the_earlier_one_and_no_other_file_is_ever_replaced(
    address, connect, tmp_path, monkeypatch
):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def write_wrongly(path, tensors, write=formats.write_tensors):
        write(path, tensors | {"b_dec": tensors["b_dec"] * 1.1})

    client, out = connect(address), tmp_path / "out"
    export_dictionary(out, sae(), client, **SAE)
    before = contents()
    monkeypatch.setattr(formats, "write_tensors", write_wrongly)
    with pytest.raises(ActivationError, match="other scores"):
        export_dictionary(out, sae(), client, **SAE, k=3)
    assert contents() == before and list(tmp_path.iterdir()) == [out]
    (out / "notes.txt").write_text("mine")
    for path, words in ((out, "holds 'notes.txt'"), (out / "notes.txt", "is a file"), (tmp_path, "holds 'out/")):
        with pytest.raises(RequestError, match=words):
            export_dictionary(path, sae(), client, **SAE)


def test_the_client_keeps_its_place_and_a_replay_serves_too(address, config, connect, launch, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_ROWS", 64)
    recorder = launch("record", write_config(tmp_path / "config.toml", config), "--out", tmp_path / "recording")
    assert recorder.wait() == 0, recorder.stderr
    replay = launch("serve", "--replay", tmp_path / "recording", "--port", 0).ready().address
    for each in (address, replay):
        client = connect(each, sites=[0, 1])
        first = batches(client, 2)
        assert export_dictionary(tmp_path / "out", sae(), client, **SAE, k=3).l0_after == 3
        assert rows_of(first + batches(client, 2)) == rows_of(batches(connect(each, sites=[0, 1]), 4))
