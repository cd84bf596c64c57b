"""How stored fingerprints compare with today's."""

import pytest

from activation_server.stream import fingerprint
from activation_server.stream.fingerprint import as_json, differences

PLAIN = {"seed": 49, "data[0].content": "json:abc", "data[0].weight": 1.0}
MARKED = PLAIN | {"data[0].read_as": "0.2", "data[0].tokenizers": "t"}
CONVERSATIONS = PLAIN | {"data[0].reading": 2, "data[0].tokenizers": "t"}


def refusal(old, new):
    return differences(as_json(old), as_json(new))


@pytest.mark.parametrize(
    "same",
    [
        MARKED,
        MARKED | {"data[0].content": "json:abc read as 0.2"},
        PLAIN | {"packing": False, "data[0].sample_by": "line", "data[0].streaming": True},
    ],
)
def test_another_spelling_of_a_fingerprint_is_the_same_stream(same):
    assert refusal(same, PLAIN) == refusal(PLAIN, same) == refusal(same, same) == ""


def test_conversations_are_the_same_stream_only_under_the_same_reading_and_tokenizers():
    assert refusal(MARKED, CONVERSATIONS) == refusal(CONVERSATIONS, MARKED) == ""
    assert "tokenizers was" in refusal(MARKED, CONVERSATIONS | {"data[0].tokenizers": "u"})
    assert "tokenizers was" in refusal(MARKED, MARKED | {"data[0].tokenizers": "u"})
    for old, new in [(PLAIN, CONVERSATIONS), (CONVERSATIONS, PLAIN), (MARKED, CONVERSATIONS | {"data[0].reading": 3})]:
        assert "no key brings that stream back" in refusal(old, new)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"packing": True}, "packing was false and is now true. To undo that, set packing = false."),
        ({"data[0].sample_by": "document"}, 'set sample_by = "line" in [[data]] table number 1.'),
        ({"data[0].weight": 0.25, "seed": 1}, "set weight = 1.0 in [[data]] table number 1 and set seed = 49."),
        ({"data[0].roles": ["user"]}, "leave out roles in [[data]] table number 1."),
        ({"data[0].content": "json:x", "shards": 2}, "To undo what a key can, set shards = 1."),
        ({"data[1].content": "json:x", "data[1].weight": 1.0}, "data[1].weight was unset and is now 1.0."),
    ],
)
def test_a_refusal_names_the_keys_that_bring_the_stream_back(fields, advice):
    assert refusal(PLAIN, PLAIN | fields).endswith(advice)


def test_a_field_that_did_not_exist_yet_is_not_compared(monkeypatch):
    monkeypatch.setattr(fingerprint, "_LATER_FIELDS", {"data.extra"})
    one, other = (PLAIN | {"data[0].extra": value} for value in "ab")

    assert refusal(PLAIN, one) == refusal(one, PLAIN) == ""
    assert refusal(one, other) == 'data[0].extra was "a" and is now "b".'
