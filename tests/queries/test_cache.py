"""The server's side of the prompt cache."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from activation_client import ActivationsMissingError, GetActivationsError, load_activations
from activation_client.core.layout import RowLayout
from activation_server.config import Model
from activation_server.config.loading import validate
from activation_server.errors import InputError
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.plan import plan_harvest
from activation_server.models.checkpoints import Checkpoint, Snapshot, resolve_checkpoints
from activation_server.models.hooks import Hook
from activation_server.queries.cache import PromptCache
from activation_server.queries.prompt_reader import EncodedPrompt
from activation_server.tokens.sequences import TokenSequence
from tests.client.test_prompt_cache import HELLO, write_entry
from tests.streams import hidden_states

WIDTH = 1000  # So that an entry of 5 tokens is a little over 20,000 bytes.


def checkpoint(name="org/model", commit="1", **entry):
    return Checkpoint(Model(name=name, **entry), Snapshot(name, commit, "", f"{name}@{commit}"), None, None, False)


def cache_in(root, max_bytes=10**6, models=None, hooks=("hook",), dtype="float32", center=False, width=WIDTH):
    models = [dataclasses.replace(each, hooks=list(map(Hook.parse, hooks))) for each in models or [checkpoint()]]
    return PromptCache(root, max_bytes, models, RowLayout((width,) * len(models) * len(hooks)), dtype, center)


def prompt(text, ids=None):
    ids = list(text.encode()) if ids is None else ids
    sequence = TokenSequence(np.array(ids, np.int32), np.ones(len(ids), bool), "prompt")
    return EncodedPrompt(text, sequence, [str(id) for id in ids])


def was_computed(cache, asked, n_sites=1):
    """Each value is its token's id, plus a thousand times its site."""
    calls = []
    values = torch.tensor(asked.token_ids)[:, None, None] + 1000.0 * torch.arange(n_sites)[:, None]
    values = values.expand(-1, -1, WIDTH).flatten(1)
    assert torch.equal(cache.get(asked, lambda: calls.append(asked) or values), values)
    return bool(calls)


def texts_in(root):
    return sorted(json.loads(path.read_bytes())["text"] for path in root.glob("*/prompts/*/prompt.json"))


def bytes_in(root):
    return sum(path.stat().st_size for path in root.glob("*/prompts/*/*"))


def test_each_models_raw_values_are_filed_in_pattern_lenss_layout_and_reused(settings, pair, tmp_path):
    hooks, ids = ["blocks.3.hook_resid_pre", "blocks.1.hook_resid_pre"], [2, 74, 71, 78, 78, 81]
    config = validate(settings | {"hook_point": hooks})
    checkpoints = resolve_checkpoints(config)
    harvester = Harvester(config, plan_harvest(config, checkpoints))
    first = cache_in(tmp_path, models=checkpoints, hooks=hooks, width=32).get(
        prompt("hello", ids), lambda: harvester.run([np.array(ids)])[0]
    )
    expected = torch.stack([hidden_states(model, [ids], block)[0] for model in pair for block in (3, 1)], dim=1)

    torch.testing.assert_close(first, expected.flatten(1))
    assert torch.equal(
        cache_in(tmp_path, models=checkpoints, hooks=hooks, width=32).get(prompt("hello", ids), None), first
    )
    for index, model in enumerate(pair):
        folder = tmp_path / model.replace("/", "-") / "prompts" / HELLO
        stored = json.loads((folder / "prompt.json").read_text())
        assert [stored[key] for key in ("text", "hash", "tokens", "n_tokens")] == ["hello", HELLO, [*map(str, ids)], 6]
        with np.load(folder / "activations.npz") as archive:
            assert {name: (array.dtype, array.shape) for name, array in archive.items()} == dict.fromkeys(
                hooks, (np.float32, (1, 6, 32))
            )
        assert torch.equal(
            load_activations(model, {"text": "hello"}, tmp_path)[1][hooks[1]][0], first.split(32, 1)[2 * index + 1]
        )


@pytest.mark.parametrize(
    "change", [{"models": [checkpoint(commit="2")]}, {"hooks": ["other"]}, {"dtype": "bfloat16"}, {"center": True}]
)
def test_an_entry_made_another_way_is_computed_again_and_replaced(tmp_path, change):
    assert was_computed(cache_in(tmp_path), prompt("hello"))
    assert [was_computed(cache_in(tmp_path, **change), prompt("hello")) for _ in range(2)] == [True, False]
    assert texts_in(tmp_path) == ["hello"]


def test_the_same_text_from_other_tokens_is_computed_again(tmp_path):
    cache = cache_in(tmp_path)
    assert [was_computed(cache, prompt("a", ids)) for ids in ([1, 2], [1, 2], [1, 255_999])] == [True, False, True]


def test_a_revision_or_adapter_has_its_own_folder_and_only_new_models_are_written(tmp_path):
    models = [checkpoint(), checkpoint(revision="refs/pr/1"), checkpoint(adapter="me/lora"), checkpoint("é/" * 200)]
    was_computed(cache_in(tmp_path), prompt("hello"))
    before = (archive := tmp_path / "org-model" / "prompts" / HELLO / "activations.npz").stat()

    assert [was_computed(cache_in(tmp_path, models=models), prompt("hello"), 4) for _ in range(2)] == [True, False]
    assert sorted(path.name for path in tmp_path.glob("o*")) == [
        "org-model",
        "org-model+me-lora",
        "org-model@refs-pr-1",
    ]
    assert load_activations("é/" * 200, {"text": "hello"}, tmp_path)[1]["hook"][0, 0, 0] == 3000 + ord("h")
    assert archive.stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize("text", ['"\\\n\0 ../ 漢字 🙂', "", " hello"])
def test_text_is_kept_exactly(tmp_path, text):
    was_computed(cache_in(tmp_path), prompt(text, [2]))
    path, _ = load_activations("org/model", {"text": text}, tmp_path)

    assert texts_in(tmp_path) == [text] and "\\u6f22" not in path.with_name("prompt.json").read_text(encoding="utf-8")


def test_the_least_recently_used_entries_go_and_the_limit_holds(tmp_path):
    cache = cache_in(tmp_path, 70_000)
    for text in ("aaaaa", "bbbbb", "ccccc", "aaaaa", "ddddd"):
        was_computed(cache, prompt(text))
        assert bytes_in(tmp_path) <= 70_000
    assert texts_in(tmp_path) == ["aaaaa", "ccccc", "ddddd"]

    assert was_computed(cache, prompt("larger than the whole cache")) and len(texts_in(tmp_path)) == 3
    cache_in(tmp_path, 30_000)
    assert texts_in(tmp_path) == ["ddddd"]


def test_other_tools_files_are_never_reused_replaced_or_evicted(tmp_path):
    root, cache = tmp_path / "root", cache_in(tmp_path / "root", 30_000)
    was_computed(cache_in(tmp_path / "outside"), prompt("other"))
    (root / "linked").symlink_to(tmp_path / "outside" / "org-model")
    theirs = {path: path.read_bytes() for path in write_entry(root).iterdir()}
    was_computed(cache, prompt("first"))
    figure = load_activations("org/model", {"text": "first"}, root)[0].with_name("figure.svg")
    figure.write_text("<svg/>")

    assert all(was_computed(cache, prompt(text)) for text in ("hello", "hello", "again", "third"))
    assert was_computed(cache_in(root, 30_000, [checkpoint("linked")]), prompt("fifth"))
    assert all(path.read_bytes() == data for path, data in theirs.items()) and os.listdir(figure.parent) == [
        figure.name
    ]
    assert texts_in(tmp_path / "outside") == ["other"]
    assert [was_computed(cache, prompt("first")) for _ in range(2)] == [True, False]


def test_a_later_releases_entry_is_left_alone(tmp_path):
    was_computed(cache_in(tmp_path), prompt("hello"))
    path = tmp_path / "org-model" / "prompts" / HELLO / "prompt.json"
    path.write_text(later := path.read_text().replace('"format": 1', '"format": 2'))

    assert was_computed(cache_in(tmp_path, 30_000), prompt("hello")) and path.read_text() == later
    with pytest.raises(GetActivationsError, match="format 2"):
        load_activations("org/model", {"text": "hello"}, tmp_path)


@pytest.mark.parametrize("name", ["prompt.json", "activations.npz"])
def test_a_damaged_entry_is_computed_again_and_mended(tmp_path, name):
    was_computed(cache := cache_in(tmp_path), prompt("hello"))
    path = tmp_path / "org-model" / "prompts" / HELLO / name
    path.write_bytes(path.read_bytes()[:-30])

    assert [was_computed(cache, prompt("hello")) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("failing", ["bytes", "prompt.json", "activations.npz"])
def test_a_failed_write_costs_no_answer_and_leaves_no_stale_values(tmp_path, monkeypatch, failing):
    was_computed(cache_in(tmp_path), prompt("hello"))
    cache, real_replace = cache_in(tmp_path, center=True), Path.replace

    def replace(draft, path):
        if path.name == failing:
            raise OSError(28, "No space left on device")
        real_replace(draft, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert was_computed(cache, prompt("hello"))
    with pytest.raises(ActivationsMissingError):
        load_activations("org/model", {"text": "hello"}, tmp_path)
    assert [was_computed(cache, prompt("hello")) for _ in range(2)] == [True, False]


def ask_many(arguments):
    root, seed = arguments
    cache = cache_in(root, 100_000)
    for number in np.random.default_rng(seed).integers(0, 8, 40):
        was_computed(cache, prompt("text", [number % 2] * 5) if number < 2 else prompt(f"text{number}"))


def test_processes_that_share_a_root_get_right_values_and_keep_one_limit(launch, tmp_path):
    processes = [launch(tmp_path / "root", seed, target=ask_many) for seed in range(3)]

    assert [process.wait() for process in processes] == [0, 0, 0], [process.stderr for process in processes]
    assert 60_000 < bytes_in(tmp_path / "root") <= 100_000
    for text in texts_in(tmp_path / "root"):
        assert load_activations("org/model", {"text": text}, tmp_path / "root")[1]["hook"].shape == (1, 5, WIDTH)


def test_an_unusable_root_or_model_name_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Not a directory"):
        cache_in(tmp_path / "file")
    with pytest.raises(InputError, match="'a/b' and 'a-b' would share the folder"):
        cache_in(tmp_path, models=[checkpoint("a/b"), checkpoint("a-b")])
    with pytest.raises(InputError, match="cannot name a folder"):
        cache_in(tmp_path, models=[checkpoint("..")])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_disk_that_is_full_at_the_start_costs_a_warning_and_is_used_once_it_has_room(tmp_path, caplog):
    (tmp_path / ".activation-server").mkdir()
    (tmp_path / ".activation-server" / "draft").symlink_to("/dev/full")  # The failed write removes the link.
    cache = cache_in(tmp_path)

    assert "No space left on device" in caplog.text
    assert [was_computed(cache, prompt("hello")) for _ in range(2)] == [True, False]


def test_a_lock_that_is_held_at_the_start_costs_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("activation_server.queries.cache_files._LOCK_SECONDS", 0)
    with FileLock(tmp_path / ".activation-server" / "lock"):
        cache = cache_in(tmp_path)
        assert "cannot be used just now" in caplog.text and was_computed(cache, prompt("hello"))

    assert [was_computed(cache, prompt("hello")) for _ in range(2)] == [True, False]


def test_our_folders_are_closed_to_other_users_old_ones_too_and_another_tools_are_left(tmp_path):
    was_computed(cache_in(tmp_path), prompt("private"))
    (tmp_path / "other" / "prompts" / "abc").mkdir(parents=True)
    ours = [tmp_path / "org-model", tmp_path / ".activation-server"]
    assert [folder.stat().st_mode & 0o777 for folder in ours] == [0o700] * 2
    for folder in tmp_path.iterdir():
        folder.chmod(0o755)

    cache_in(tmp_path, models=[checkpoint("org/another")])

    assert [folder.stat().st_mode & 0o777 for folder in (*ours, tmp_path / "other")] == [0o700, 0o700, 0o755]
