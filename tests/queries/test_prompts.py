"""`client.activations`, against real servers."""

import json
import os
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


def test_a_conversation_gives_the_ids_and_roles_that_it_has_in_a_file(serve, connect, tmp_path, caplog):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = (
        "<bos>{{ mood }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}|"
        "{{ m.reasoning_content }}{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}"
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}|>{% endif %}"
    )
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [
        {"from": "human", "value": "é?"},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "2"}]},
    ]
    record = {"messages": chat, "tools": [{"type": "function", "function": {"name": "add"}}]}
    (tmp_path / "chat.jsonl").write_text(json.dumps(record))
    data = [{"path": tmp_path / "chat.jsonl", "template_args": {"mood": "calm"}}]
    model = tiny.save_model(tmp_path / "chat", tiny.random_model(), tokenizer)
    client = connect(serve(models=[model], data=data, seq_len=80, skip_positions=2, normalize=[1.0]).address)
    [stream], text = client.sequences(), '<bos>calm[add]|é?|hm{"name": "add", "arguments": {"a": 1}}|2'

    def said(found, role):
        spans = [span for span, each in zip(found.offsets, found.role, strict=True) if client.info.roles[each] == role]
        return "".join(found.text[start:end] for start, end in spans)

    for found in (client.activations(chat, tools=record["tools"]), *client.activations([record, record])):
        length = stream.length[0]
        assert found.token_ids == stream.token_ids[0, :length].tolist() == tokenizer(text).input_ids
        assert torch.equal(found.role, stream.role[0, :length]) and found.text == text
        assert found.served.tolist() == [False, False, *[True] * (length - 2)]
        assert (said(found, "user"), said(found, "tool"), said(found, "assistant")[:2]) == ("é?", "2", "hm")
    assert "".join(client.sequence(0).tokens) == text and "chat template" not in caplog.text
    options = {"template_args": {"mood": "sad", "mod": 1}, "add_generation_prompt": True}
    plain, ids, opened = client.activations(["é", [5], chat[:1]], **options)
    assert (opened.text, said(opened, "user"), said(plain, "text")) == ("<bos>sad|é?|>", "é?", "<bos>é")
    assert plain.offsets == [(0, 5), (5, 5), (5, 6)] and said(ids, "unknown") == tokenizer.decode([5])
    assert "no variable 'mod'" in caplog.text and "leaves out" not in caplog.text
    client.activations([{"role": "user", "content": "a", "tool_plan": "unwritten"}])
    assert "leaves out a part of a prompt" in caplog.text
    for prompt, cause in (([{"role": "user"}], "'role' and 'content'"), ({"messages": "hi"}, "where a list belongs")):
        with pytest.raises(RequestError, match=cause):
            client.activations(prompt)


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
        ([{"role": "user", "content": "\ud800"}], "not valid Unicode"),
        ([{"role": "user", "content": os}], "only JSON values"),
        ({"messages": None}, "not a list of messages"),
        ([{"role": "user", "content": "hi"}], "none of the models has a chat template"),
    ]
    with BufferClient(plain) as client:
        for prompt, cause in refusals:
            with pytest.raises(RequestError, match=cause):
                client.activations(prompt)
        with pytest.raises(RequestError, match="are for conversations"):
            client.activations("hi", add_generation_prompt=True)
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
