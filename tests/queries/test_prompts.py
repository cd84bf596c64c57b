"""`client.activations`, against real servers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from activation_client import BufferClient, RequestError, load_activations
from tests import tiny
from tests.streams import batches, hidden_states, rows_of

HOOK = "blocks.2.hook_resid_pre"


def raw_values(models, ids):
    return torch.stack([hidden_states(model, [ids], 2)[0] for model in models], dim=1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_a_text_a_conversation_and_ids_give_each_position_in_order(serve, pair, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "<bos>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}"
    models = [pair[0], tiny.save_model(tmp_path / "chat", tiny.random_model(seed=1), tokenizer)]
    address, ids = serve(models=models).address, tokenizer("<bos>u:hi").input_ids
    expected = raw_values(models, ids)

    with BufferClient(address, device="cpu") as client:
        for prompt in ("u:hi", [{"role": "user", "content": "hi"}], ids, torch.tensor(ids)):
            found = client.activations(prompt)
            assert (found.token_ids, found.tokens) == (ids, ["<bos>", "u", ":", "h", "i"])
            assert_close(found.acts, expected * client.normalisation_factor[:, None])
        assert_close(client.activations("u:hi", normalize=False).acts, expected)
        assert client.activations("").token_ids == [tiny.BOS]
    assert_close(BufferClient(address, device="cpu", sites=1, normalize=False).activations(ids).acts, expected[:, 1])


def test_a_served_row_equals_its_sequence_run_as_a_prompt(serve):
    with BufferClient(serve(center=True).address, device="cpu") as client:
        batch = client.next_batch()
        again = client.activations(client.sequence(batch.sequence[0]).token_ids).acts[batch.position[0]]

    torch.testing.assert_close(batch.acts[0], again, rtol=2**-8, atol=1e-4)


def test_prompts_leave_the_stream_unchanged(serve):
    addresses = [serve(epochs=4).address for _ in range(2)]
    quiet, busy = map(BufferClient, addresses)
    with ThreadPoolExecutor(1) as pool, BufferClient(addresses[1]) as asking:
        first = batches(busy, 1)
        rest, answered = pool.submit(batches, busy), 0
        while not (rest.done() and answered):
            answered += len(asking.activations("hello").tokens) == 6

    assert rows_of(first + rest.result()) == rows_of(batches(quiet))


def test_a_bad_prompt_is_refused_with_its_cause_and_the_next_is_answered(plain):
    refusals = [
        ("x" * 9, "10 tokens, and must have 1 to seq_len = 9"),
        ("x" * 2_000_000, "the limit is 1,048,576"),
        ([], "0 tokens"),
        ([5, 50_000], "id 50000, but the models' ids are 0 to 258"),
        ([-1], "each token id"),
        ([5, "two"], "each token id of one prompt"),
        ({"text": "hi"}, "A prompt is a text"),
        ("\ud800", "not valid Unicode"),
        ([{"role": "user"}], "'role' and 'content'"),
        ([{"role": "user", "content": "hi"}], "none of the models has a chat template"),
    ]
    with BufferClient(plain) as client:
        for prompt, cause in refusals:
            with pytest.raises(RequestError, match=cause):
                client.activations(prompt)
        assert len(client.activations("x" * 8).acts) == 9


def test_a_cached_prompt_is_read_with_no_server_and_is_recomputed_for_another_hook(serve, pair, tmp_path):
    server = serve(prompt_cache=tmp_path / "cache")
    ids = BufferClient(server.address).activations("hello").token_ids
    server.kill()

    path, acts = load_activations(pair[1], {"text": "hello"}, tmp_path / "cache")

    assert path.parent.name == "XUFAKrxLKna5cZ2REBfFkg"
    assert_close(acts[HOOK][0], raw_values(pair, ids)[:, 1])
    other = serve(prompt_cache=tmp_path / "cache", hook_point="blocks.1.hook_resid_pre")
    found = BufferClient(other.address, device="cpu", normalize=False).activations("hello")
    assert_close(found.acts[:, 0], hidden_states(pair[0], [ids], 1)[0])
