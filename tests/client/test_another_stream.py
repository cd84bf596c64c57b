"""`load_state_dict(state, strict=False)`: keeping a place in a stream that is not quite the saved one."""

import json
import re

import pytest

from activation_client import StateMismatchError
from tests.client.test_state import AFTER_24_ROWS
from tests.cluster.numbered import in_order
from tests.cluster.test_reading import Service
from tests.numbered import numbers
from tests.streams import batches


def saved_with(fields, state=AFTER_24_ROWS):
    """The state, as if a stream with these fields had given it."""
    return state | {"fingerprint": state["fingerprint"] | {name: json.dumps(value) for name, value in fields.items()}}


@pytest.mark.parametrize("is_relayed", [False, True])
def test_it_keeps_the_place_and_the_count_and_logs_each_field(endless, launch, connect, caplog, is_relayed):
    address = launch("relay", endless.address, "--port", 0).ready().address if is_relayed else endless.address
    client, state = connect(address, max_rows=40), saved_with({"seed": 1, "tokenizer": "abc"})
    client.load_state_dict(state | {"factors": [1.003, 1.0]})
    with pytest.raises(StateMismatchError, match=r"set seed = 1\..*repeated or missed.*strict=False"):
        client.next()

    client.load_state_dict(state | {"factors": [1.003, 1.0]}, strict=False)

    assert numbers(batches(client)) == list(range(24, 40))
    assert 'repeated or missed: seed was 1 and is now 49; tokenizer was "abc" and is now unset.' in caplog.text
    later = client.state_dict()
    assert (later["fingerprint"], later["rows"]) == (AFTER_24_ROWS["fingerprint"], 40)
    assert later["factors"] == pytest.approx([1.003, 1.0], rel=1e-6)


def test_it_goes_through_shards(spawn, tmp_path, connect):
    service = Service(spawn, tmp_path / "addresses", (100, 60), {})
    first, second = connect(service.address, start="beginning"), connect(service.address)
    batches(first, 3)
    first.close()

    second.load_state_dict(saved_with({"seed": 1}, first.state_dict()), strict=False)

    assert numbers(batches(second)) == in_order(100, 60)[24:]


def test_it_says_nothing_of_the_same_stream_and_serves_queries_too(endless, connect, caplog):
    same, other = connect(endless.address), connect(endless.address)
    same.load_state_dict(saved_with({"packing": False}), strict=False)
    assert numbers(batches(same, 1)) == list(range(24, 32)) and "another stream" not in caplog.text

    other.load_state_dict(saved_with({"seed": 1}), strict=False)
    assert other.sequence(3).token_ids == [3]


def test_it_holds_for_one_load_only(endless, connect):
    client = connect(endless.address)
    client.load_state_dict(saved_with({"seed": 1}), strict=False)
    client.load_state_dict(saved_with({"seed": 1}))

    with pytest.raises(StateMismatchError, match=r"set seed = 1\.$"):
        client.next()


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (saved_with({"packing": True}), "set packing = true. Even strict=False cannot go on, because the saved place"),
        (saved_with({"batch_size * buffer_mult": 64}), "make that product 64. Even"),
        (saved_with({"seq_len": 8}), "set seq_len = 8. Even"),
        (saved_with({"shards": 2}), "set shards = 2. Even"),
        (saved_with({"hook_point": ["ln_f"]}), "would not fit the sites"),
        (saved_with({"models[2]": "files:abc"}), "would not fit the sites"),
        (saved_with({"seed": 1}) | {"factors": [0.1, 1.0]}, "set normalize = [0.1, 1.0]."),
    ],
)
def test_it_is_refused_where_the_place_or_the_weights_would_not_fit(endless, connect, state, cause):
    client = connect(endless.address)
    client.load_state_dict(state, strict=False)

    for _ in range(2):
        with pytest.raises(StateMismatchError, match=re.escape(cause)):
            client.next()
    assert client.state_dict()["fingerprint"] == state["fingerprint"]
