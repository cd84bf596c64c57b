"""`make recipes` builds this library's environment and runs this. `make test` does not."""

import json
import subprocess

import pytest
import torch

from tests.recipes.pages import ROOT
from tests.recipes.scores import explained_variance

PYTHON = ROOT / ".venv-dictionary-learning/bin/python"


def test_the_saved_sae_fits_raw_activations_and_would_not_from_the_normalized_stream(address, raw, pair, tmp_path):
    assert PYTHON.exists(), f"{PYTHON} is missing. Run make recipes."
    torch.save(raw, tmp_path / "raw.pt")
    subprocess.run([PYTHON, "-m", "tests.recipes.run_dictionary_learning", address, tmp_path], cwd=ROOT, check=True)
    results = torch.load(tmp_path / "results.pt")
    recipe, normalized = results["recipe"], results["normalized"]
    stream = json.loads((tmp_path / "recipe/trainer_0/config.json").read_text())["buffer"]

    assert explained_variance(raw, recipe["raw"]) > 0.9
    assert recipe["rows"] == (400 + 103) * 64
    assert stream["sites"] == [{"model": pair[1], "hook": "blocks.2.hook_resid_pre"}]
    assert stream["factors"] == pytest.approx([0.05])
    assert explained_variance(raw * 0.05, normalized["scaled"]) > 0.9
    assert explained_variance(raw, normalized["raw"]) < 0.7
