"""A state that release 0.2.0 saved for short sequences is refused with the way on, which then works."""

import json

import numpy as np
import pytest

from activation_client import StateMismatchError
from tests.golden.expected import assert_values, client_of
from tests.golden.release_0_2.expected import LABELS
from tests.golden.release_0_2.old_defaults import read
from tests.golden.release_0_2.unpacked import SAVED, write_config


@pytest.fixture(params=["corrected", "plain", "ids"])
def name(request):
    return request.param


@pytest.fixture
def settings(tmp_path, name):
    return write_config(tmp_path, name)


def test_the_refusal_names_the_way_to_the_released_rows(serve, name):
    packed, unpacked = serve(), serve(packing=False)
    state = json.loads((SAVED / f"{name}.json").read_bytes())

    with client_of(packed.address) as client:
        assert client.info.config["packing"] is True
        client.load_state_dict(state)
        with pytest.raises(StateMismatchError, match="set packing = false") as refusal:
            client.next()
    for words in ("Another release read the conversations", "strict=False"):
        assert (words in str(refusal.value)) == (name == "plain")

    with client_of(unpacked.address) as client, np.load(SAVED / f"{name}.npz") as released:
        assert client.info.config["packing"] is False
        client.load_state_dict(state, strict=name != "plain")
        found = read(client)
        for label in LABELS:
            np.testing.assert_array_equal(found[label], released[label], err_msg=label)
        assert_values(found["acts"], released["acts"], 2**-7)
