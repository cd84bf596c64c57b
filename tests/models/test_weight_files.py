"""Weights are those that the fingerprint names, whatever happens to their files."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import modeling_utils

from activation_server.config.loading import validate
from activation_server.errors import InputError
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.plan import plan_harvest
from activation_server.models.checkpoints import resolve_checkpoints
from tests import tiny
from tests.models.harvesting import harvester_for, random_ids
from tests.streams import hidden_states

FAST, GENERAL = "blocks.2.hook_resid_pre", ["blocks.2.hook_in", "hook_embed"]


def save_model(folder, layout):
    model = tiny.random_model(tie_word_embeddings=True)
    model.save_pretrained(folder, max_shard_size="20KB" if layout == "shards" else "1GB")
    if layout.endswith("bin"):
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "bin")
    return model


def weight_files(folder):
    return sorted([*folder.rglob("*.safetensors"), *folder.rglob("*.bin")])


def zero_second_half(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(path.stat().st_size - file.tell()))


def truncate(path):
    os.truncate(path, 16)


@pytest.mark.parametrize("hook", [FAST, GENERAL])
@pytest.mark.parametrize("layout", ["safetensors", "shards", "bin", "old bin"])
def test_loaded_weights_outlive_their_files(layout, hook, tmp_path):
    model, ids = save_model(tmp_path, layout), random_ids(9)
    harvester = harvester_for([str(tmp_path)], hook)

    for damage in (zero_second_half, truncate):
        for path in weight_files(tmp_path):
            damage(path)
        torch.testing.assert_close(harvester.run(ids)[0, :, 0], hidden_states(model, ids, 2)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("hook", [FAST, GENERAL])
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_neither_a_model_nor_its_adapter_stays_mapped(suffix, hook, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    merged, ids = tiny.save_adapter(adapter, save_model(base, suffix), target_modules=["v_proj"]), random_ids(9)
    if suffix == "bin":
        torch.save(safetensors.torch.load(weight_files(adapter)[0].read_bytes()), adapter / "adapter_model.bin")
        (adapter / "adapter_model.safetensors").unlink()

    harvester = harvester_for([{"name": str(base), "adapter": str(adapter)}], hook)

    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(harvester.run(ids)[0, :, 0], hidden_states(merged, ids, 2)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("damage", [zero_second_half, truncate])
@pytest.mark.parametrize("layout", ["safetensors", "bin"])
def test_a_file_that_changes_during_the_load_is_named(layout, damage, tmp_path, monkeypatch):
    save_model(tmp_path, layout)
    [path], load = weight_files(tmp_path), modeling_utils.convert_and_load_state_dict_in_model

    def damage_then_load(**arguments):  # By now the file is open, and none of its tensors has been read.
        damage(path)
        return load(**arguments)

    monkeypatch.setattr(modeling_utils, "convert_and_load_state_dict_in_model", damage_then_load)

    with pytest.raises(InputError, match=rf"{path.name}' has changed"):
        harvester_for([str(tmp_path)], FAST)


@pytest.mark.parametrize("saved_again", ["base", "adapter"])
def test_weights_that_are_saved_again_after_they_were_identified_are_refused(saved_again, tmp_path):
    def save(part, seed):
        if part == "base":
            tiny.random_model(seed=seed).save_pretrained(tmp_path / part)
        else:
            tiny.save_adapter(tmp_path / part, tiny.random_model(), seed, target_modules=["v_proj"])

    save("base", 0)
    save("adapter", 0)
    models = [{"name": str(tmp_path / "base"), "adapter": str(tmp_path / "adapter")}]
    config = validate({"models": models, "hook_point": FAST, "data": ["unread"], "seq_len": 16, "device": "cpu"})
    plan = plan_harvest(config, resolve_checkpoints(config))
    save(saved_again, 1)

    with pytest.raises(InputError, match=rf"{tmp_path / saved_again}/.*has changed"):
        Harvester(config, plan)
