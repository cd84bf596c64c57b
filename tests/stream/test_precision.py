"""An unset `dtype` is bfloat16, unless that would give values far from the model's."""

import pytest
import torch

from activation_server.stream.fingerprint import as_json, differences
from tests import tiny
from tests.streams import read_rows, stream_of


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """Its keys share a large part, which cancels in the softmax but leaves bfloat16 no bits for the rest."""
    model = tiny.random_model("gpt2")
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_attn.bias[tiny.D_MODEL : 2 * tiny.D_MODEL] = 1024
    return tiny.save_model(tmp_path_factory.mktemp("fragile"), model)


@pytest.fixture
def unset(settings):
    return {key: value for key, value in settings.items() if key != "dtype"}


def test_a_model_that_bfloat16_suits_keeps_it(unset):
    assert stream_of(unset).description.config["dtype"] == "bfloat16"


def test_a_model_that_bfloat16_ruins_gets_the_stream_of_float32_unless_the_key_is_set(unset, fragile, pair):
    unset["models"] = [pair[0], fragile]
    chosen, wide, narrow = (stream_of(unset | keys) for keys in ({}, {"dtype": "float32"}, {"dtype": "bfloat16"}))
    found, right, rounded = (read_rows(stream)[2][:, 1].float() for stream in (chosen, wide, narrow))

    assert chosen.description.config == wide.description.config
    assert chosen.description.fingerprint == wide.description.fingerprint
    assert torch.equal(found, right) and (rounded - right).norm() > 0.1 * right.norm()
    old, new = (as_json(stream.description.fingerprint) for stream in (narrow, chosen))
    assert 'set dtype = "bfloat16"' in differences(old, new)
