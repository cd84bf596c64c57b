"""A state that release 0.2.0 saved under its defaults for data is refused with the keys that bring its stream back."""

import json
import re

import numpy as np
import pytest

from activation_client import StateMismatchError
from tests.golden.expected import assert_values, client_of
from tests.golden.release_0_2.expected import LABELS
from tests.golden.release_0_2.old_defaults import SAVED, SETTINGS, read, write_sources


@pytest.fixture
def settings(tmp_path):
    return SETTINGS | {"state_dir": str(tmp_path / "state")}


def test_the_keys_that_the_errors_name_resume_the_released_stream_exactly(serve, tmp_path):
    data, state = write_sources(tmp_path), json.loads((SAVED / "state.json").read_bytes())
    stopped = serve(data=data)
    assert stopped.wait() == 1 and re.search(r"renamed\.jsonl.*raise max_skipped.*1\.0", stopped.stderr)
    data[2]["max_skipped"] = 1.0

    with client_of(serve(data=data).address) as client, pytest.raises(StateMismatchError) as refusal:
        client.load_state_dict(state)
        client.next_batch()
    edits = re.findall(r"set (\w+) = (\S+) in \[\[data\]\] table number (\d)", str(refusal.value))
    assert set(edits) == {
        ("sample_by", '"line"', "1"),
        ("streaming", "true", "2"),
        *(("weight", "1.0", n) for n in "1234"),
    }
    for key, value, number in edits:
        data[int(number) - 1][key] = json.loads(value)

    with client_of(serve(data=data).address) as client, np.load(SAVED / "rows.npz") as released:
        client.load_state_dict(state)
        found = read(client)
        for label in LABELS:
            np.testing.assert_array_equal(found[label], released[label], err_msg=label)
        assert_values(found["acts"], released["acts"], 2**-7)
        assert set(found["source_index"]) == {0, 1, 2, 3}
