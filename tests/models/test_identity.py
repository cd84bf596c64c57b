"""Models that give other values must never be taken for the same."""

import json

import pytest
import torch

from activation_server.config.loading import validate
from activation_server.models.checkpoints import resolve_checkpoints
from tests import tiny
from tests.models.harvesting import harvester_for, random_ids
from tests.streams import hidden_states


def test_large_folders_that_differ_in_one_embedding_are_two_models(tmp_path):
    model = tiny.random_model(vocab_size=150_000)
    model.save_pretrained(tmp_path / "base")
    model.model.embed_tokens.weight.data[700] += 1  # Between the blocks that a sample of the file would read.
    model.save_pretrained(tmp_path / "tuned")

    acts = harvester_for([str(tmp_path / "base"), str(tmp_path / "tuned")], "blocks.0.hook_resid_pre").run([[700]])

    torch.testing.assert_close(acts[0, 0, 1], acts[0, 0, 0] + 1)


def test_running_a_models_own_code_or_editing_it_changes_its_identity(settings, tmp_path):
    folder = tmp_path / "own"
    tiny.save_model(folder)
    auto_map = {"auto_map": {"AutoModelForCausalLM": "modeling_own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | auto_map))

    def identity(trusted, code):
        (folder / "modeling_own.py").write_text(code)
        config = validate(settings | {"models": [str(folder)], "trust_remote_code": trusted})
        return resolve_checkpoints(config)[0].identity

    assert len({identity(False, "SCALE = 1"), identity(True, "SCALE = 1"), identity(True, "SCALE = 2")}) == 3


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Gives the folder for a revision of a hub repository, as if it had been downloaded."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def snapshot(name, revision, commit):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return repository / "snapshots" / commit

    return snapshot


def test_each_revision_of_a_hub_model_and_adapter_gives_its_own_values(hub_cache):
    early, late = tiny.random_model(seed=1), tiny.random_model(seed=2)
    tiny.save_model(hub_cache("lab/model", "step1", "a" * 40), early)
    tiny.save_model(hub_cache("lab/model", "main", "b" * 40), late)
    folder = hub_cache("lab/lora", "v1", "c" * 40) / "sft"
    merged = tiny.save_adapter(folder, tiny.random_model(seed=2), target_modules=["v_proj"])
    adapter = {"adapter": "lab/lora", "adapter_revision": "v1", "adapter_subfolder": "sft"}
    models = [{"name": "lab/model", "revision": "step1"}, "lab/model", {"name": "lab/model", **adapter}]
    harvester, ids = harvester_for(models, "blocks.2.hook_resid_pre"), random_ids(9)

    expected = torch.stack([hidden_states(model, ids, 2)[0] for model in (early, late, merged)], dim=1)
    torch.testing.assert_close(harvester.run(ids)[0], expected, rtol=1e-3, atol=1e-3)
    assert [checkpoint.identity for checkpoint in harvester.plan.checkpoints] == [
        f"lab/model@{'a' * 40}",
        f"lab/model@{'b' * 40}",
        f"lab/model@{'b' * 40}+lab/lora@{'c' * 40}/sft",
    ]
