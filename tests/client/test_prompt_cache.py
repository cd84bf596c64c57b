"""`load_activations`, on entries that are written here as pattern-lens writes them."""

import json

import numpy as np
import pytest
import torch

from activation_client import (
    ActivationError,
    ActivationsMismatchError,
    ActivationsMissingError,
    GetActivationsError,
    load_activations,
)

HELLO, EMPTY = "XUFAKrxLKna5cZ2REBfFkg", "1B2M2Y8AsgTpgAmY7PhCfg"
VALUES = np.arange(24, dtype=np.float32).reshape(1, 2, 12)


def write_entry(root, text="hello", hash=HELLO, model="org-model"):
    folder = root / model / "prompts" / hash
    folder.mkdir(parents=True)
    (folder / "prompt.json").write_text(json.dumps({"text": text, "hash": hash, "tokens": ["a", "b"], "n_tokens": 2}))
    np.savez_compressed(folder / "activations.npz", **{"blocks.0.hook_resid_pre": VALUES})
    return folder


@pytest.mark.parametrize(("text", "hash"), [("hello", HELLO), ("", EMPTY)])
def test_an_entry_is_found_by_the_md5_of_its_text(tmp_path, text, hash):
    folder, prompt = write_entry(tmp_path, text, hash), {"text": text}
    path, tensors = load_activations("org/model", prompt, tmp_path)
    _, arrays = load_activations("org-model", {"text": text, "hash": hash}, str(tmp_path), return_fmt="numpy")

    assert path == folder / "activations.npz" and prompt == {"text": text}
    assert torch.equal(tensors["blocks.0.hook_resid_pre"], torch.tensor(VALUES))
    assert isinstance(array := arrays["blocks.0.hook_resid_pre"], np.ndarray) and np.array_equal(array, VALUES)


@pytest.mark.parametrize("name", ["prompt.json", "activations.npz"])
def test_half_an_entry_is_missing(tmp_path, name):
    (write_entry(tmp_path) / name).unlink()
    with pytest.raises(ActivationsMissingError, match=name) as raised:
        load_activations("org/model", {"text": "hello"}, tmp_path)

    assert all(isinstance(raised.value, kind) for kind in (FileNotFoundError, ValueError, ActivationError))


def test_another_text_or_hash_is_a_mismatch(tmp_path):
    write_entry(tmp_path).rename(tmp_path / "org-model" / "prompts" / EMPTY)
    with pytest.raises(ActivationsMismatchError, match="text 'hello', and the prompt has ''"):
        load_activations("org/model", {"text": ""}, tmp_path)
    with pytest.raises(ActivationsMismatchError, match=f"hash '{HELLO}'"):
        load_activations("org/model", {"text": "hello", "hash": EMPTY}, tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b'{"text": "hello"}', b"\xff\xfe\x00", b"[" * 10**5], ids=lambda x: repr(x[:9])
)
@pytest.mark.parametrize("name", ["prompt.json", "activations.npz"])
def test_a_corrupt_file_raises_within_the_family(tmp_path, name, content):
    (write_entry(tmp_path) / name).write_bytes(content)
    with pytest.raises(GetActivationsError, match=f"{name}' is damaged"):
        load_activations("org/model", {"text": "hello"}, tmp_path)


def test_no_altered_byte_of_an_archive_gives_other_values(tmp_path):
    path, refused = write_entry(tmp_path) / "activations.npz", 0
    np.savez(path, hook=VALUES)
    sound = path.read_bytes()
    for byte in range(len(sound)):
        path.write_bytes(sound[:byte] + bytes([sound[byte] ^ 1]) + sound[byte + 1 :])
        try:
            assert np.array_equal(
                load_activations("org/model", {"text": "hello"}, tmp_path, "numpy")[1]["hook"], VALUES
            )
        except GetActivationsError:
            refused += 1
    assert refused > VALUES.nbytes


def test_an_archive_of_pickled_objects_is_refused(tmp_path):
    np.savez(write_entry(tmp_path) / "activations.npz", hook=np.array([{}], dtype=object))
    with pytest.raises(GetActivationsError, match="damaged"):
        load_activations("org/model", {"text": "hello"}, tmp_path, "numpy")


@pytest.mark.parametrize(
    ("model", "prompt", "message"),
    [
        *[("org/model", {"text": "a", "hash": hash}, "not URL-safe") for hash in ("../x", "/x", "", ".", "a\n", 7)],
        *[(model, {"text": "a"}, "cannot name a folder") for model in ("..", ".", "", "a\0", None)],
        *[("org/model", prompt, "'text' is a string") for prompt in ("hello", {"hash": HELLO}, {"text": None})],
        ("org/model", {"text": "\ud800"}, "not valid Unicode"),
    ],
)
def test_a_bad_name_hash_or_prompt_is_refused(tmp_path, model, prompt, message):
    with pytest.raises(GetActivationsError, match=message):
        load_activations(model, prompt, tmp_path)


def test_neither_a_name_nor_a_link_leads_outside_the_root(tmp_path):
    write_entry(tmp_path, model="outside")
    (root := tmp_path / "root").mkdir()
    (root / "linked").symlink_to(tmp_path / "outside")

    for name in ("../outside", str(tmp_path / "outside"), "x" * 1000):
        with pytest.raises(ActivationsMissingError):
            load_activations(name, {"text": "hello"}, root)
    with pytest.raises(GetActivationsError, match="leads out of"):
        load_activations("linked", {"text": "hello"}, root)


def test_an_unknown_return_format_is_refused(tmp_path):
    with pytest.raises(GetActivationsError, match="'torch' or 'numpy', not 'jax'"):
        load_activations("org/model", {"text": "hello"}, tmp_path, "jax")
