"""Quantized checkpoints against plain transformers, or against weights that the test dequantizes."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from activation_server.errors import InputError
from tests import tiny
from tests.models.current import block_output, current_model
from tests.models.harvesting import assert_close, harvester_for, loaded, random_ids, relative_error

HOOK = "blocks.1.hook_resid_post"
BITS = {
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4 bits, twice": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8 bits": {"load_in_8bit": True},
}


def save_quantized(folder, model, weights, settings):
    model.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return str(folder)


def with_bitsandbytes(folder, kind):
    tiny.save_model(folder / "plain", tiny.random_model(hidden_size=128, intermediate_size=512, initializer_range=0.05))
    load = transformers.AutoModelForCausalLM.from_pretrained
    settings = transformers.BitsAndBytesConfig(**BITS[kind])
    load(folder / "plain", quantization_config=settings, device_map="cpu").save_pretrained(folder / "small")
    return str(folder / "small"), load(folder / "small", device_map="cpu", dtype=torch.float32)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", BITS)
def test_bitsandbytes_is_served_and_planned_at_its_true_size(kind, tmp_path):
    (folder, model), (ids,) = with_bitsandbytes(tmp_path, kind), random_ids(30)

    harvester = harvester_for([folder], HOOK)

    with torch.no_grad():
        assert relative_error(harvester.run([ids])[0, :, 0], block_output(model, ids, 1)) < 0.02
    stored = safetensors.torch.load_file(f"{folder}/model.safetensors")
    unused = ("lm_head", "model.layers.2", "model.layers.3")
    held = sum(each.nbytes for name, each in stored.items() if not name.startswith(unused))
    assert harvester.plan.placements[0].weight_bytes[torch.device("cpu")] == pytest.approx(held, rel=0.06)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_on_a_base_in_4_bits_gives_pefts_values(tmp_path):
    import peft

    (folder, model), (ids,) = with_bitsandbytes(tmp_path, "4 bits"), random_ids(30)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")

    acts = harvester_for([{"name": folder, "adapter": str(tmp_path / "lora")}], HOOK).run([ids])

    with torch.no_grad():
        assert relative_error(acts[0, :, 0], block_output(model, ids, 1)) < 0.02


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fp8_is_dequantized_even_on_a_gpu_that_has_fp8(dtype, tmp_path, monkeypatch):
    model, weights, (ids,) = tiny.random_model().requires_grad_(False), {}, random_ids(30)
    for name, weight in model.state_dict().items():
        weights[name] = weight
        if name.endswith("_proj.weight"):
            scales = 2.0 ** torch.randint(-9, -6, (len(weight) // 16, weight.shape[1] // 16))
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            weights[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales
            weight.copy_(weights[name].float() * spread)
    folder = save_quantized(tmp_path, model, weights, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    validate = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment

    def as_on_an_h100(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
            validate(*args, **kwargs)

    monkeypatch.setattr(f"{validate.__module__}.{validate.__qualname__}", as_on_an_h100)
    harvester = harvester_for([folder], HOOK, dtype=dtype)

    error = relative_error(harvester.run([ids])[0, :, 0], block_output(model, ids, 1))
    assert error < (1e-4 if dtype == "float32" else 0.03)
    held = sum(weight.nbytes for weight in loaded(harvester)._model.parameters())
    assert list(harvester.plan.placements[0].weight_bytes.values()) == [held]


def test_mxfp4_is_dequantized_and_planned_so(tmp_path):
    model, weights, (ids,) = current_model("gpt-oss"), {}, random_ids(30)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in model.state_dict().items():
        if name.endswith(("gate_up_proj", "experts.down_proj")):  # [experts, inputs, outputs], stored the other way.
            codes = torch.randint(16, (len(weight), weight.shape[2], weight.shape[1] // 32, 32), dtype=torch.uint8)
            weights[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            weights[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
            weight.copy_(torch.cat([magnitudes, -magnitudes])[codes.long()].flatten(2).mT / 16)
        else:
            weights[name] = weight

    harvester = harvester_for([save_quantized(tmp_path, model, weights, {"quant_method": "mxfp4"})], HOOK)

    assert_close(harvester.run([ids])[0, :, 0], block_output(model, ids, 1))
    held = sum(weight.nbytes for weight in loaded(harvester)._model.parameters())
    assert list(harvester.plan.placements[0].weight_bytes.values()) == [held]


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "pip install.*bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "optimum|gptqmodel"),
        ({"quant_method": "compressed-tensors", "config_groups": {}}, "pip install.*compressed.tensors"),
    ],
)
def test_a_missing_package_is_named_before_any_weight_is_read(settings, package, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.quantizers.quantizer_bnb_4bit.is_bitsandbytes_available", lambda *_: False)
    folder = save_quantized(tmp_path, tiny.random_model(), {}, settings)
    (tmp_path / "model.safetensors").unlink()

    with pytest.raises(InputError, match=f"is quantized with.*({package})"):
        harvester_for([folder], HOOK)
