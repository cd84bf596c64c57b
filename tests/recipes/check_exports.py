"""Loads exports in SAELens and circuit-tracer, on those libraries' own Pythia-70M. `make recipes` runs this."""

import contextlib
import subprocess

import pytest
import torch

import activation_server
from activation_client import BufferClient, RequestError, export_dictionary
from activation_client.export import exporting
from examples.train_transcoder import Transcoder
from tests import tiny
from tests.recipes.pages import ROOT, run_code

PYTHON = ROOT / ".venv-circuit-tracer/bin/python"
PROMPT = "def mean(values):\n    total = sum(values)\n    return total / len(values)  # The object's average."
HOOKS = ["blocks.*.mlp.hook_in", "blocks.*.hook_mlp_out", "blocks.*.ln2.hook_normalized", "blocks.2.hook_resid_post"]
INPUTS, OUTPUTS, NORMALIZED, RESIDUAL = range(6), range(6, 12), range(12, 18), 18
LATENTS, K = 96, 8
POINTS = ["hook_resid_pre", "hook_resid_mid", "hook_resid_post", "hook_attn_out", "hook_mlp_in", "hook_mlp_out"]
POINTS += ["attn.hook_in", "attn.hook_z", "attn.hook_out", "mlp.hook_in", "mlp.hook_pre", "mlp.hook_post"]
POINTS += ["mlp.hook_out", "ln1.hook_normalized", "ln2.hook_normalized", "ln2.hook_out"]


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setattr(exporting, "_ROWS", 512)
    torch.manual_seed(0)


@contextlib.contextmanager
def pythia(tmp_path, center):
    keys = {"hook_point": HOOKS, "dtype": "float32", "device": "cpu", "state_dir": tmp_path / "state", "center": center}
    keys |= {"buffer_mult": 4, "norm_batches": 2, "validation_rows": 0, "evaluation": False, "model_batch_size": 4}
    with activation_server.start(ROOT / "examples/pythia.toml", **keys) as server:
        yield lambda **options: BufferClient(server.address, device="cpu", **options)


def sparse(mean, std, outputs):
    """Weights for one layer, under which about a tenth of the latents are active."""
    encoder = torch.randn(len(mean), LATENTS) / std.norm()
    decoder = {"W_dec": torch.randn(LATENTS, outputs), "b_dec": torch.randn(outputs)}
    return {"W_enc": encoder, "b_enc": -mean @ encoder - 1.2, **decoder}


def within_a_percent(found, expected):
    assert expected.count_nonzero() and (found - expected).norm() < 0.01 * expected.norm()


def in_sae_lens(path, ids, models):
    """The SAE's latents and outputs, on the model that its metadata names. `models` keeps those that are loaded."""
    from sae_lens import SAE

    sae = SAE.load_from_disk(path)
    if (kind := sae.cfg.metadata.model_class_name) not in models:
        models[kind] = run_code("weights.md", "In SAELens", path=path)["model"]
    hook = sae.cfg.metadata.hook_name
    with torch.no_grad():
        rows = models[kind].run_with_cache(torch.tensor([ids]), names_filter=[hook], prepend_bos=False)[1][hook]
        latents = sae.encode(rows[0, 1:].flatten(1))
        return sae, latents, sae.decode(latents)


@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore:\\nThis SAE has non-empty")
@pytest.mark.parametrize("center", [False, True])
def test_exports_give_the_trainers_latents_on_the_libraries_own_pythia(center, tmp_path):
    assert PYTHON.exists(), f"{PYTHON} is missing. Run make recipes."
    with pythia(tmp_path, center) as connect, connect() as buffer:
        found = buffer.activations(PROMPT)
        check_sae_lens(buffer, found, tmp_path)
        check_circuit_tracer(buffer, found, tmp_path, with_graph=not center)


def check_sae_lens(buffer, found, folder):
    info, models, rows = buffer.info, {}, found.acts[1:, RESIDUAL]
    for name, subtracts, k in (("standard", True, None), ("topk", True, K), ("jumprelu", False, None)):
        weights = sparse(info.mean[RESIDUAL], info.std[RESIDUAL], 512)
        weights |= {"threshold": torch.rand(LATENTS) / 2} if name == "jumprelu" else {}
        options = {"inputs": RESIDUAL, "subtract_b_dec": subtracts, "k": k}
        export_dictionary(folder / name, weights, buffer, format="sae_lens", **options)
        scores = (rows - weights["b_dec"] * subtracts) @ weights["W_enc"] + weights["b_enc"]
        is_active = scores >= scores.topk(K).values[:, -1:] if k else scores > weights.get("threshold", 0)
        sae, latents, outputs = in_sae_lens(folder / name, found.token_ids, models)

        assert sae.cfg.architecture() == name
        within_a_percent(latents, expected := scores.relu() * is_active)
        within_a_percent(outputs * info.factors[RESIDUAL], expected @ weights["W_dec"] + weights["b_dec"])
    for name, k in (("transcoder", None), ("jumprelu_transcoder", K)):
        weights = sparse(info.mean[3], info.std[3], 512)
        export_dictionary(folder / name, weights, buffer, format="sae_lens", inputs=3, outputs=9, k=k)
        sae, latents, outputs = in_sae_lens(folder / name, found.token_ids, models)
        scores = found.acts[1:, 3] @ weights["W_enc"] + weights["b_enc"]

        assert (sae.cfg.architecture(), sae.cfg.metadata.hook_name_out) == (name, "blocks.3.hook_mlp_out")
        within_a_percent(latents, expected := scores * (scores > getattr(sae, "threshold", 0)))
        within_a_percent(outputs * info.factors[9], expected @ weights["W_dec"] + weights["b_dec"])


def check_circuit_tracer(buffer, found, folder, with_graph):
    info, sites = buffer.info, {"format": "circuit_tracer", "inputs": INPUTS, "outputs": OUTPUTS}
    layers = [sparse(info.mean[site], info.std[site], 512) for site in INPUTS]
    per_layer = {key: torch.stack([layer[key] for layer in layers]) for key in layers[0]}
    model = Transcoder(6, 512, LATENTS, K)
    decoders = {f"W_dec.{block}": torch.randn_like(each) for block, each in enumerate(model.W_dec)}
    cross_layer = {key: each for key, each in per_layer.items() if key != "W_dec"} | decoders
    model.load_state_dict(cross_layer)
    exports = {"cross_layer": cross_layer, "jumprelu": per_layer | {"threshold": torch.rand(6, LATENTS) / 2}}
    exports = {"per_layer": per_layer, "top_k": cross_layer} if with_graph else exports
    for name, weights in exports.items():
        export_dictionary(folder / name, weights, buffer, **sites, k=K if name == "top_k" else None)
    with pytest.raises(RequestError, match="after the gain"):
        export_dictionary(folder / "normalized", per_layer, buffer, **sites | {"inputs": NORMALIZED})
    torch.save(torch.tensor(found.token_ids), folder / "ids.pt")
    subprocess.run([PYTHON, "-m", "tests.recipes.run_circuit_tracer", folder], cwd=ROOT, check=True)
    results = torch.load(folder / "results.pt")
    scores = torch.einsum("nbd,bdl->bnl", found.acts[1:, :6], per_layer["W_enc"]) + per_layer["b_enc"][:, None]

    for name, weights in exports.items():
        latents, outputs = results[name]["latents"][:, 1:], results[name]["outputs"][:, 1:]
        is_active = scores > weights.get("threshold", torch.zeros(6, LATENTS))[:, None]
        if name == "top_k":  # No threshold picks the very same latents.
            is_active, in_top = latents > 0, scores >= scores.topk(K).values[..., -1:].relu()
            assert is_active.sum() / in_top.sum() == pytest.approx(1, abs=0.25)
            assert (is_active & in_top).sum() > 0.7 * in_top.sum()
        within_a_percent(latents, expected := scores * is_active)
        for block in range(6):
            if "W_dec" in weights:
                output = expected[block] @ weights["W_dec"][block]
            else:
                output = torch.cat(list(expected[: block + 1]), 1) @ weights[f"W_dec.{block}"]
            within_a_percent(outputs[block] * info.factors[6 + block], output + weights["b_dec"][block])
    if with_graph:
        edges = results["graph"]["edges"]
        assert results["graph"]["features"] == 64 and edges.isfinite().all() and edges[-1, :64].count_nonzero()


@pytest.mark.filterwarnings("ignore:\\nThis SAE has non-empty")
@pytest.mark.parametrize(("architecture", "path"), [("gemma2", "model.layers.1"), ("gpt2", "transformer.h.1")])
def test_every_name_that_is_written_for_sae_lens_means_our_site_there(architecture, path, serve, connect, tmp_path):
    model, models = tiny.random_model(architecture), {}
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in name or "ln_" in name)
    hooks = [*(f"blocks.1.{point}" for point in POINTS), path, f"{path}.mlp:input"]
    buffer = connect(serve(models=[tiny.save_model(tmp_path / "model", model)], hook_point=hooks).address)
    found = buffer.activations("a prompt")

    for site, rows in enumerate(found.site_acts):
        weights = sparse(buffer.info.mean[site], buffer.info.std[site], rows.shape[1])
        export_dictionary(tmp_path / "sae", weights, buffer, format="sae_lens", inputs=site, subtract_b_dec=False)
        latents = in_sae_lens(tmp_path / "sae", found.token_ids, models)[1]
        expected = (rows[1:] @ weights["W_enc"] + weights["b_enc"]).relu()
        assert (latents - expected).norm() < 0.01 * expected.norm(), hooks[site]
