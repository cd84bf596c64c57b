"""Today's code gives the streams of release 92aa616, and opens the files that it wrote.

These tests touch only the public surface and the stored formats, so no change to the source is a reason to edit them.
"""

import json
import shutil
import struct
import zlib

import numpy as np
import pytest

from activation_client import load_activations
from tests.golden.expected import (
    INPUTS,
    OUTPUTS,
    PROMPT,
    ROUNDING,
    ROWS_BEFORE_STATE,
    assert_rows,
    assert_values,
    client_of,
    read_to_end,
    released,
    released_rows,
)
from tests.servers import Process

HOOKS = ["blocks.1.hook_resid_pre", "blocks.1.hook_resid_post"]

# A file that is ignored would be rebuilt with the same content. So each gets a mark, which shows whether it was used.
NORM_MARK = 1 + 2**-10
MARKED_SEQUENCE, TOKEN_MARK = 20, 258
PROMPT_MARK = 2**-6


def mark_factors(folder):
    [path] = folder.glob("factors/*.json")
    saved = json.loads(path.read_bytes())
    path.write_text(json.dumps(saved | {"mean_norms": [norm * NORM_MARK for norm in saved["mean_norms"]]}))


def mark_token_log(folder):
    """Replaces the token at position 1 of one sequence, and mends that sequence's checksum."""
    [log] = folder.glob("tokens/*")
    ids, index = (bytearray((log / name).read_bytes()) for name in ("ids.v1", "index.v1"))
    offset, length, source, _ = struct.unpack_from("<QIII", index, 20 * MARKED_SEQUENCE)
    struct.pack_into("<i", ids, 4 * (offset + 1), TOKEN_MARK)
    checked = struct.pack("<QQII", MARKED_SEQUENCE, offset, length, source) + ids[4 * offset : 4 * (offset + length)]
    struct.pack_into("<QIII", index, 20 * MARKED_SEQUENCE, offset, length, source, zlib.crc32(checked))
    (log / "ids.v1").write_bytes(ids)
    (log / "index.v1").write_bytes(index)


def mark_prompt_cache(folder):
    for path in folder.glob("*/prompts/*/activations.npz"):
        with np.load(path) as archive:
            marked = {hook: values + np.float32(PROMPT_MARK) for hook, values in archive.items()}
        np.savez(path, **marked)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """`tokens` and `mixed` start with no files, and `upgraded` is `mixed` with the release's."""
    folder = tmp_path_factory.mktemp("golden")
    state_dir = shutil.copytree(OUTPUTS / "state_dir", folder / "upgraded")
    prompt_cache = shutil.copytree(OUTPUTS / "prompt_cache", folder / "prompt_cache")
    mark_factors(state_dir)
    mark_token_log(state_dir)
    mark_prompt_cache(prompt_cache)

    def start(name, *arguments):
        arguments = ["serve", *arguments, "--port", 0, "--state-dir", folder / name]
        return Process(folder / name, arguments, cwd=INPUTS)  # A prompt cache files its entries under relative names.

    started = {
        "tokens": start("tokens", "tokens.toml"),
        "mixed": start("mixed", "mixed.toml"),
        "upgraded": start("upgraded", "mixed.toml", "--prompt-cache", prompt_cache),
    }
    yield started
    for server in started.values():
        server.kill()


@pytest.mark.parametrize("name", ["tokens", "mixed"])
def test_a_config_keeps_its_fingerprint_factors_and_rows(servers, name):
    with client_of(servers[name].address) as client:
        fields = {key: value for key, value in client.info.fingerprint.items() if not key.endswith(".digest")}
        assert fields == released(name)["fingerprint"] | ({"data[0].sample_by": "line"} if name == "mixed" else {})
        assert client.info.factors == pytest.approx(released(name)["factors"], rel=ROUNDING[name] / 8)
        found, expected = vars(client.sequence(5)), released(name)["sequence 5"]
        assert found | {"tokens": None} == expected | {"tokens": None}  # The release decoded each token alone.
        assert "".join(found["tokens"]) == expected["text"] and len(found["tokens"]) == len(expected["tokens"])
        assert_rows(read_to_end(client), name)


def test_the_validation_split_keeps_its_rows(servers):
    with client_of(servers["mixed"].address, split="validation") as client:
        assert_rows(read_to_end(client), "validation")


def test_a_released_state_resumes_at_its_row(servers):
    with client_of(servers["mixed"].address) as client:
        client.load_state_dict(released("state"))

        assert_rows(read_to_end(client), "mixed", first=ROWS_BEFORE_STATE)


def test_a_released_state_dir_opens_and_none_of_its_caches_is_reused(servers):
    expected = released_rows("mixed")
    is_marked = (expected["sequence"] == MARKED_SEQUENCE) & (expected["position"] == 1)
    assert is_marked.any() and TOKEN_MARK not in expected["token_ids"][is_marked]

    with client_of(servers["upgraded"].address) as upgraded, client_of(servers["mixed"].address) as fresh:
        assert upgraded.info.factors == pytest.approx(fresh.info.factors, rel=(NORM_MARK - 1) / 8)
        assert_rows(read_to_end(upgraded), "mixed")


def test_a_released_prompt_cache_answers_its_prompt(servers):
    expected = released_rows("prompt")
    with client_of(servers["upgraded"].address) as upgraded, client_of(servers["mixed"].address) as fresh:
        cached, computed = (client.activations(PROMPT, normalize=False) for client in (upgraded, fresh))

    assert cached.token_ids == computed.token_ids == expected["token_ids"].tolist()
    np.testing.assert_array_equal(cached.acts.numpy(), expected["acts"] + np.float32(PROMPT_MARK))
    assert_values(computed.acts.numpy(), expected["acts"], 1e-4)


def test_a_released_prompt_cache_is_read_with_no_server():
    entries = [load_activations(model, {"text": PROMPT}, OUTPUTS / "prompt_cache")[1] for model in ("base", "tuned")]
    found = np.stack([entry[hook][0] for entry in entries for hook in HOOKS], axis=1)

    np.testing.assert_array_equal(found, released_rows("prompt")["acts"])
