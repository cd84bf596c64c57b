"""Uses every call of a client on a server of mixed.toml: `python -m tests.golden.trainer ADDRESS CLIENT_FOLDER`."""

import sys
from pathlib import Path

import activation_client
from tests.golden import expected
from tests.golden.expected import assert_rows, assert_values, client_of, read_to_end, released, released_rows


def check_carrier(address, shared_memory):
    with client_of(address, shared_memory=shared_memory) as client:
        for _ in range(2):
            client.next()
        if sys.platform == "linux":
            assert ("activation-ring" in Path("/proc/self/maps").read_text()) == shared_memory
        assert_rows(read_to_end(client), "mixed", first=2 * client.info.batch_size)


def check_resuming(address):
    with client_of(address) as first, client_of(address) as second:
        first.load_state_dict(released("state"))
        rows = expected.ROWS_BEFORE_STATE + len(first.next())
        first.close()
        second.load_state_dict(first.state_dict())
        assert_rows(read_to_end(second), "mixed", first=rows)


def check_lookups(address):
    with client_of(address) as client:
        assert client.info.fingerprint == released("mixed")["fingerprint"]
        assert vars(client.sequence(5)) == released("mixed")["sequence 5"]
        found, wanted = client.activations(expected.PROMPT, normalize=False), released_rows("prompt")
    assert found.token_ids == wanted["token_ids"].tolist()
    assert_values(found.acts.numpy(), wanted["acts"], 1e-4)


def main(address, client_folder):
    assert Path(activation_client.__file__).is_relative_to(client_folder), activation_client.__file__
    check_carrier(address, shared_memory=False)
    check_carrier(address, shared_memory=True)
    check_resuming(address)
    with client_of(address, split="validation") as client:
        assert_rows(read_to_end(client), "validation")
    check_lookups(address)


if __name__ == "__main__":
    main(*sys.argv[1:])
