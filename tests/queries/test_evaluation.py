"""Whole sequences and spliced losses from real servers, against hooks written by hand on the plain models."""

import json
import time

import numpy as np
import pytest
import torch
import transformers

from activation_client import RequestError
from activation_server.harvest import losses
from tests import tiny
from tests.rpc.calls import trainer
from tests.servers import Process, eventually, write_config
from tests.streams import batches, hidden_states, rows_of

TEMPLATE = (
    "{% for m in messages %}<bos>{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<bos>a:{% endif %}"
)


def lossy(acts):
    return 0.7 * acts + 0.2 * acts.roll(1, -1)


def by_hand(model, path, sequences, masks, change, where="output"):
    """The mean clean loss, changed loss and KL. `where` may be "input", or "residual" to change the input in place."""
    totals, module = [], model.get_submodule(path)
    for ids, mask in zip(sequences, masks, strict=True):

        def changed(values, mask=mask):
            values = values if where == "residual" else values.clone()
            values[0, mask] = change(values[0, mask])
            return values

        def after(module, inputs, output):
            return (changed(output[0]), *output[1:]) if isinstance(output, tuple) else changed(output)

        def before(module, inputs):
            return changed(inputs[0]), *inputs[1:]

        with torch.no_grad():
            clean = model(ids[None]).logits[0, :-1].log_softmax(-1)
            with module.register_forward_hook(after) if where == "output" else module.register_forward_pre_hook(before):
                other = model(ids[None]).logits[0, :-1].log_softmax(-1)
        found = [-each[range(len(ids) - 1), ids[1:]] for each in (clean, other)]
        totals.append(torch.stack([*found, (clean.exp() * (clean - other)).sum(-1)])[:, mask[:-1]])
    return torch.cat(totals, dim=1).mean(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """GPT-2 and Gemma 2 with capped logits, on text and conversations of uneven lengths."""
    folder, rng = tmp_path_factory.mktemp("evaluation"), np.random.default_rng(0)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tiny.save_model(folder / "gpt2", tiny.random_model("gpt2"), tokenizer)
    tiny.save_model(folder / "gemma2", tiny.random_model("gemma2", final_logit_softcapping=1.5), tokenizer)

    def words():
        return "".join(rng.choice(list("abcdefgh"), rng.integers(2, 9)))

    turns = [[{"role": role, "content": words()} for role in ("user", "assistant")] for _ in range(60)]
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    (folder / "text.txt").write_text("".join(words() + "\n" for _ in range(300)))
    return folder


@pytest.fixture(scope="module")
def config(folder):
    return {
        "models": [str(folder / "gpt2"), str(folder / "gemma2")],
        "hook_point": "blocks.1.hook_resid_post",
        "data": [{"path": str(folder / "text.txt"), "sample_by": "line", "weight": 1}, str(folder / "chat.jsonl")],
        **{"seq_len": 48, "packing": True, "batch_size": 16, "buffer_mult": 8, "validation_rows": 250},
        **{"normalize": [3.0, 0.25], "evaluation": True, "stall_timeout": 1, "window_bytes": 4096, "max_passes": 1},
        **{"dtype": "float32", "device": "cpu", "state_dir": str(folder / "state")},
    }


@pytest.fixture(scope="module")
def address(folder, config):
    server = Process(folder / "server", ["serve", write_config(folder / "config.toml", config), "--port", 0])
    yield server.ready().address
    server.kill()


@pytest.fixture(scope="module")
def models(config):
    return [
        transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
        for name in config["models"]
    ]


def unpadded(blocks, field):
    return [row[:length] for block in blocks for row, length in zip(getattr(block, field), block.length, strict=True)]


def test_sequences_come_in_order_with_the_streams_rows_labels_and_mask(address, connect):
    client = connect(address, batch_size=1)
    blocks = list(client.sequences(batch_size=7))
    fields = {name.lstrip("_"): torch.cat([vars(block)[name] for block in blocks]) for name in vars(blocks[0])}
    stream = batches(connect(address, batch_size=64), 20)

    assert fields["sequence"].tolist() == list(range(len(fields["sequence"]))) and fields["acts"].shape[1:] == (
        48,
        2,
        32,
    )
    assert fields["served"].sum() == len(batches(client))
    for batch in stream:
        place = batch.sequence, batch.position
        torch.testing.assert_close(fields["acts"][place], batch.acts, rtol=2**-7, atol=1e-4)
        assert fields["served"][place].all() and torch.equal(fields["source_index"][batch.sequence], batch.source_index)
        assert torch.equal(fields["token_ids"][place], batch.token_ids) and torch.equal(
            fields["role"][place], batch.role
        )
    roles = {client.info.roles[role] for batch in stream for role in batch.role.tolist()}
    assert roles == {"text", "template", "user", "assistant"}


def test_sequences_follow_the_client_and_can_be_chosen_and_divided(address, connect, models):
    client = connect(address, sites=1, normalize=False, dtype=torch.float64)
    [block] = client.sequences(ids=[9, 2**48 + 1, 9])

    def ids(client, *given, **options):
        return [id for block in client.sequences(*given, **options) for id in block.sequence.tolist()]

    assert block.acts.dtype == torch.float64 and block.site_acts[0].shape == (3, 48, 32)
    for acts, raw in zip(
        unpadded([block], "acts"), hidden_states(models[1], unpadded([block], "token_ids"), 2), strict=True
    ):
        torch.testing.assert_close(acts.float(), raw, rtol=2**-7, atol=1e-3)
    assert [each.token_ids for each in client.sequence([9, 2**48 + 1, 9])] == [
        t.tolist() for t in unpadded([block], "token_ids")
    ]
    assert ids(client, 3, split="validation", start=2) == [2**48 + 2, 2**48 + 3, 2**48 + 4]
    assert [ids(connect(address, rank=rank, world_size=2), 5, start=10) for rank in (0, 1)] == [[10, 12, 14], [11, 13]]
    for options, words in (({"ids": [3, 9999]}, "no sequence 9999"), ({"batch_size": 2000}, "limit is 1024")):
        with pytest.raises(RequestError, match=words):
            ids(client, **options)


def test_many_prompts_in_one_call_give_what_each_gives_alone(address, connect):
    client, chat = connect(address), [{"role": "user", "content": "hi"}]
    prompts = ["a", chat, [2, 50, 60, 70], "a longer text"]
    together = client.activations(prompts)

    for found, prompt in zip(together, prompts, strict=True):
        alone = client.activations(prompt)
        assert found.token_ids == alone.token_ids
        torch.testing.assert_close(found.acts, alone.acts, rtol=1e-4, atol=1e-4)
    assert "".join(together[1].tokens) == "<bos>u:hi<eos>"
    assert "".join(client.activations(chat, add_generation_prompt=True).tokens) == "<bos>u:hi<eos><bos>a:"


def test_the_identity_gives_the_clean_loss_and_zeros_give_the_ablated_loss(address, connect):
    client = connect(address)
    same, zeros = (client.evaluate(function, sequences=6) for function in (lambda acts: acts, torch.zeros_like))
    mean = client.evaluate(lambda acts: client.info.mean.expand_as(acts), 6, ablation="mean")

    torch.testing.assert_close(same.spliced_loss, same.loss, rtol=1e-3, atol=0)
    assert same.kl.abs().max() < 1e-4 and same.sequence.tolist() == [2**48 + number for number in range(6)]
    for result in (zeros, mean):
        torch.testing.assert_close(result.spliced_loss, result.ablated_loss)
        assert result.recovered.abs().max() < 1e-2 and result.kl.min() > 0.01
    assert not torch.allclose(mean.ablated_loss, zeros.ablated_loss)


def test_a_lossy_function_agrees_with_a_hook_written_by_hand(address, connect, models):
    client = connect(address)
    result = client.evaluate(lossy, sequences=8, batch_size=3)
    blocks = list(client.sequences(8, split="validation"))
    ids, served, roles = (unpadded(blocks, name) for name in ("token_ids", "served", "role"))

    for site, path in enumerate(["transformer.h.1", "model.layers.1"]):
        found = torch.stack([result.loss, result.spliced_loss, result.kl])[:, site]
        torch.testing.assert_close(found, by_hand(models[site], path, ids, served, lossy), rtol=0.01, atol=0)
    assistant = client.info.roles.index("assistant")
    assert result.by_role["assistant"].positions == sum((each[:-1] == assistant).sum() for each in roles) > 0
    for parts in (result.by_role, result.by_source):
        torch.testing.assert_close(
            sum(part.kl * part.positions for part in parts.values()) / result.positions, result.kl
        )
    assert torch.equal(result.by_source[0].loss, result.by_role["text"].loss)
    for other in (connect(address, sites=[1, 0]), connect(address, sites=1, normalize=False)):
        torch.testing.assert_close(
            other.evaluate(lossy, result.sequence, splice=0).kl, result.kl[1:], rtol=1e-3, atol=0
        )


def test_prompts_are_spliced_and_predict_as_the_plain_models_do(address, connect, launch, models):
    client, tokenizer = connect(address), tiny.byte_tokenizer()
    prompts = ["the capital", [{"role": "user", "content": "hi"}], [2, 50, 60], ""]
    texts = ["<bos>the capital", "<bos>u:hi<eos><bos>a:", tokenizer.decode([2, 50, 60]), "<bos>"]
    ids = [torch.tensor(tokenizer(text).input_ids) for text in texts]
    served = [torch.arange(len(each)) > 0 for each in ids]
    result = client.evaluate(lossy, prompts=prompts, add_generation_prompt=True, batch_size=3)

    def splice(module, inputs, output):
        return torch.cat([output[:, :1], lossy(output[:, 1:])], 1)

    def check(found, logits):
        top = logits[0, -1].log_softmax(-1).topk(10)
        assert [each.token_id for each in found] == top.indices.tolist()
        assert [each.token for each in found] == list(map(tokenizer.decode, top.indices))
        assert [each.log_prob for each in found] == pytest.approx(top.values.tolist(), abs=1e-3)

    for site, (model, path) in enumerate(zip(models, ["transformer.h.1", "model.layers.1"], strict=True)):
        found = torch.stack([result.loss, result.spliced_loss, result.kl])[:, site]
        torch.testing.assert_close(found, by_hand(model, path, ids, served, lossy), rtol=1e-3, atol=0)
        for each, prediction in zip(ids, result.predictions, strict=True):
            check(prediction.clean[site], model(each[None]).logits)
            with model.get_submodule(path).register_forward_hook(splice):
                check(prediction.spliced[site], model(each[None]).logits)
    assert (result.by_role["user"].positions, result.by_source, result.sequence.tolist()) == (2, {}, [0, 1, 2])
    relayed = connect(launch("relay", address, "--port", 0).ready().address, sites=[1, 0], normalize=False)
    check(
        relayed.evaluate(lambda acts: acts, prompts=prompts[0], splice=1).predictions[0].spliced[0],
        models[0](ids[0][None]).logits,
    )


def test_a_prompt_of_one_token_has_a_prediction_and_no_loss(address, connect):
    result = connect(address).evaluate(torch.zeros_like, prompts=["a"], splice=[1])
    [prediction] = result.predictions

    assert result.positions == 0 and result.loss.isnan().all() and result.loss.shape == (1,)
    assert len(prediction.clean) == 1 and prediction.clean != prediction.spliced


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda acts: acts[:, 0], {}, r"was given \(\d+, 2, 32\) and returned \(\d+, 32\)"),
        (lambda acts: (acts, acts), {}, "They must match"),
        (lambda acts: acts / 0, {}, "NaN or infinity at site 0"),
        (lossy, {"splice": [2]}, "splice has 2"),
        (lossy, {"ablation": "none"}, "ablation must be"),
        (lambda acts: 1 / 0, {"sequences": 0}, "nothing to evaluate"),
        (lossy, {"prompts": ["a"]}, "sequences or prompts"),
        (lossy, {"add_generation_prompt": True}, "are for prompts"),
        (lossy, {"sequences": None, "prompts": ["a", "b" * 48]}, "49 tokens"),
    ],
)
def test_a_wrong_reconstruction_or_option_is_named(address, connect, function, options, words):
    with pytest.raises(RequestError, match=words):
        connect(address).evaluate(function, **{"sequences": 2} | options)


def test_evaluating_moves_no_row_and_is_not_taken_for_a_stall(address, connect, background, config):
    """The one pass's window is full, so the other trainer waits for the one that evaluates."""
    evaluating, other = (connect(address, name=name) for name in ("evaluating", "other"))
    found, seen = batches(evaluating, 1), []
    reading = background(batches, other)

    def slowly(acts):
        time.sleep(0.2)
        seen.append(trainer(address, "evaluating").detached)
        return acts

    evaluating.evaluate(slowly, 10, batch_size=1, split="train")
    eventually(reading.done)
    other.close()

    assert len(seen) == 10 and not any(seen)
    assert rows_of(found + batches(evaluating)) == rows_of(reading.result())


def test_evaluation_changes_neither_the_stream_nor_its_fingerprint_and_is_asked_for(serve, connect, config, address):
    plain, whole = connect(serve(**config | {"evaluation": False}).address), connect(address)

    assert plain.info.fingerprint == whole.info.fingerprint and rows_of(batches(plain, 9)) == rows_of(batches(whole, 9))
    assert len(list(plain.sequences(4))) == 1
    with pytest.raises(RequestError, match="evaluation = true"):
        plain.evaluate(lambda acts: 1 / 0)


def test_sites_inside_blocks_with_an_adapter_centring_and_unequal_widths(serve, connect, pair, tmp_path):
    adapted = tiny.save_adapter(tmp_path / "lora", tiny.random_model(), target_modules=["q_proj", "down_proj"])
    norm = adapted.model.layers[1].post_attention_layernorm
    places = {
        "blocks.1.hook_resid_mid": ("model.layers.1.post_attention_layernorm", "residual"),
        "blocks.1.hook_mlp_in": ("model.layers.1.post_attention_layernorm", "input"),
        "blocks.1.ln2.hook_normalized": ("model.layers.1.post_attention_layernorm", "output"),  # Its gain is 1.
        "blocks.1.mlp.hook_post": ("model.layers.1.mlp.down_proj", "input"),
        "blocks.2.hook_attn_out": ("model.layers.2.self_attn", "output"),
        "model.layers.0:input": ("model.layers.0", "input"),
    }
    models = [
        {"name": pair[0], "hook_point": "blocks.0.hook_resid_post"},
        {"name": pair[0], "adapter": tmp_path / "lora"},
    ]
    client = connect(serve(models=models, hook_point=list(places), center=True, evaluation=True).address)
    result = client.evaluate(lambda sites: list(map(lossy, sites)), 6, split="train")
    blocks = list(client.sequences(6))
    ids, served = unpadded(blocks, "token_ids"), unpadded(blocks, "served")

    def centred(acts):
        return lossy(acts - acts.mean(-1, keepdim=True)) + acts.mean(-1, keepdim=True)

    expected = [by_hand(tiny.random_model(), "model.layers.0", ids, served, centred)]
    expected += [by_hand(adapted, path, ids, served, centred, where) for path, where in places.values()]
    assert (norm.weight == 1).all() and len(set(client.info.widths)) == 2
    found = torch.stack([result.loss, result.spliced_loss, result.kl], 1)
    torch.testing.assert_close(found, torch.stack(expected), rtol=0.01, atol=1e-5)


def test_logits_are_reduced_in_pieces_that_do_not_change_the_result(monkeypatch):
    torch.manual_seed(0)
    head, states, targets, sizes = torch.randn(8, 50), torch.randn(3, 21, 8), torch.randint(50, (21,)), []

    def logits(states):
        sizes.append(len(states) * 50)
        return states @ head

    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 200)
    found = losses._reduce(logits, *states, targets)
    logged = (states @ head).log_softmax(-1)

    assert max(sizes) == 200
    np.testing.assert_allclose(found[:3], -logged[:, range(21), targets], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(found[3], (logged[0].exp() * (logged[0] - logged[1])).sum(-1), rtol=1e-4)
