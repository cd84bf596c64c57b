"""The configs that ship with the project."""

from pathlib import Path

from activation_server.config.loading import read_file, validate

CONFIGS = Path(__file__).parents[2] / "configs"


def test_every_shipped_config_validates_and_gemmas_has_the_sizes_that_its_comments_give():
    configs = {path.stem: validate(read_file(path)) for path in CONFIGS.glob("*.toml")}
    gemma = configs["gemma-2-2b"]

    assert [model.name for model in gemma.models] == ["google/gemma-2-2b", "google/gemma-2-2b-it"]
    assert gemma.hook_point == ["blocks.14.hook_resid_pre"]
    assert (gemma.batch_size, gemma.n_sites, gemma.capacity) == (4096, 2, 524_288)
    assert configs["gemma-2-2b-chat"].data[1].truncate
