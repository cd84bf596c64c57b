"""Three models with three tokenizers and two widths, against each model run alone by plain transformers."""

import functools
import random

import numpy as np
import pytest
import torch
import transformers

from activation_client import RequestError
from activation_client.core.layout import from_bits
from activation_server.config.loading import validate
from activation_server.stream.live_setup import set_up_live
from activation_server.stream.one_shard import OneShard
from activation_server.stream.rows import BEGINNING
from tests import tiny
from tests.servers import Process, write_config
from tests.streams import batches, hidden_states
from tests.tokens.families import WORDS, random_text, read_by, tokenizer_of
from tests.tokens.helpers import write_jsonl, write_texts

FAMILIES = ("bytes", "pieces", "composing")
BLOCK = 2
CHAT = [{"role": "user", "content": "the cafe\u0301 reads 漢字"}, {"role": "assistant", "content": "a text"}]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("different"), random.Random(0)
    sizes = [("gpt2", {}), ("llama", {"hidden_size": 16}), ("llama", {})]
    models = [
        tiny.save_model(folder / family, tiny.random_model(kind, vocab_size=512, **size), tokenizer_of(family))
        for family, (kind, size) in zip(FAMILIES, sizes, strict=True)
    ]
    talks = [
        [{"role": role, "content": random_text(rng, WORDS, 4)} for role in ("user", "assistant")] for _ in range(20)
    ]
    texts = write_texts(folder / "texts.jsonl", [random_text(rng) for _ in range(20)])
    return {
        "models": models,
        "hook_point": f"blocks.{BLOCK}.hook_resid_pre",
        "data": [texts, write_jsonl(folder / "talks.jsonl", [{"messages": talk} for talk in talks])],
        **{"seq_len": 128, "batch_size": 16, "buffer_mult": 16, "model_batch_size": 2, "validation_rows": 48},
        **{"dtype": "float32", "device": "cpu", "evaluation": True},
        **{"state_dir": str(folder / "state"), "prompt_cache": str(folder / "prompts")},
    }


@pytest.fixture(scope="module")
def server(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    server = Process(folder / "server", ["serve", write_config(folder / "config.toml", settings), "--port", 0])
    yield server
    server.kill()


@pytest.fixture(scope="module")
def models(settings):
    return [transformers.AutoModelForCausalLM.from_pretrained(each).eval() for each in settings["models"]]


@pytest.fixture(scope="module")
def alone(models):
    return functools.cache(lambda model, ids: hidden_states(models[model], [ids], BLOCK)[0])


def rows_by_place(found):
    """Each row's values at each site, by its sequence and position."""
    return {
        place: sites
        for batch in found
        for place, *sites in zip(
            zip(batch.sequence.tolist(), batch.position.tolist(), strict=True), *batch.site_acts, strict=True
        )
    }


def assert_same_rows(ours, theirs):
    assert list(ours) == list(theirs)
    torch.testing.assert_close(list(ours.values()), list(theirs.values()), rtol=0, atol=0)


def assert_near(values, expected):
    assert torch.dist(values.float(), expected) < 0.01 * expected.norm()


@pytest.mark.parametrize("split", ["train", "validation"])
def test_each_site_has_its_own_models_values_after_the_same_text(server, connect, alone, split):
    client = connect(server.address, split=split, batch_size=1 if split == "train" else 16, normalize=False)
    found = batches(client)
    rows, traced = rows_by_place(found), functools.cache(client.sequence)
    in_order = {
        (int(block.sequence[row]), position): [site[row, position] for site in block.site_acts]
        for block in client.sequences(split=split)
        for row, position in block.served.nonzero().tolist()
    }

    assert client.info.widths == (32, 16, 32) and client.info.config["packing"]
    assert len(rows) == sum(len(batch.position) for batch in found) >= 48
    assert rows.keys() == in_order.keys() or split == "validation"
    for (id, position), sites in rows.items():
        read = set()
        for model, (family, values) in enumerate(zip(FAMILIES, sites, strict=True)):
            own = traced(id, model=model)
            expected = alone(model, tuple(own.token_ids))[own.own_position(position)]
            assert_near(values, expected), assert_near(in_order[id, position][model], expected)
            read.add(read_by(family, own.token_ids[: own.own_position(position) + 1], FAMILIES))
        assert len(read) == 1 or "talks" in own.source
    assert all(f"% for {client.info.sites[model].model!r}" in server.stderr for model in range(3))
    with pytest.raises(RequestError, match="model"):
        client.sequence(0, model=3)
    with pytest.raises(RequestError, match="no row at position 0"):
        client.sequence(0, model=1).own_position(0)


def test_a_relay_a_replay_and_a_new_server_give_the_same_rows(server, settings, launch, serve, connect, tmp_path):
    recorder = launch("record", write_config(tmp_path / "record.toml", settings), "--out", tmp_path / "recording")
    relay, fresh = launch("relay", server.address, "--port", 0), serve(state_dir=str(tmp_path / "empty"))
    live = connect(server.address)
    begun, state, rest = batches(live, 20), live.state_dict(), batches(live)
    assert recorder.wait() == 0, recorder.stderr
    replay = launch("serve", "--replay", tmp_path / "recording", "--port", 0)

    for other in (fresh, relay, replay):
        client = connect(other.address)
        client.load_state_dict(state)
        assert_same_rows(rows_by_place(batches(client)), rows_by_place(rest))
        for model in range(3):
            assert client.sequence(begun[0].sequence, model=model) == live.sequence(begun[0].sequence, model=model)


def test_shards_without_packing_have_each_models_values(settings, alone):
    config = validate(settings | {"shards": 2, "packing": False, "normalize": "none", "evaluation": False})
    stream = OneShard(set_up_live(config, shard=1), 1, 2)
    runs = [step.rows for step in stream.read(BEGINNING) if step.rows]
    labels, values = np.concatenate([run.labels for run in runs]), np.concatenate([run.values for run in runs])
    trace = functools.cache(stream.trace)

    assert len(labels) > 100 and (labels["sequence"] % 2).all()
    for label, *sites in zip(labels, *stream.description.layout.split(from_bits(values)), strict=True):
        found = trace(int(label["sequence"]))
        assert_near(sites[0], alone(0, tuple(found.token_ids))[label["position"]])
        for model, other in enumerate(found.others, 1):
            position = other["positions"][other["row_positions"].index(label["position"])]
            assert_near(sites[model], alone(model, tuple(other["token_ids"]))[position])


def own_ids(family, prompt):
    tokenizer = tokenizer_of(family)
    front = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    if isinstance(prompt, str):
        return front + tokenizer.encode(prompt, add_special_tokens=False)
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(prompt)["input_ids"]
    return (
        front + tokenizer.apply_chat_template(prompt, chat_template=tokenizer_of("composing").chat_template).input_ids
    )


def test_prompts_are_served_at_the_shared_places_also_from_the_cache(server, connect, alone):
    client, prompts = connect(server.address, normalize=False), ["the model reads cafe\u0301 and 🙂 漢字 then", CHAT]
    ran, cached = client.activations(prompts), client.activations(prompts)

    for prompt, found, again in zip(prompts, ran, cached, strict=True):
        ids = [own_ids(family, prompt) for family in FAMILIES]
        assert found.token_ids == ids[0] and 4 <= found.served.sum() < len(ids[0]) - 1
        torch.testing.assert_close(again.site_acts, found.site_acts, rtol=0, atol=0)
        assert_near(found.site_acts[0], alone(0, tuple(ids[0])))
        for model in (1, 2):
            own = alone(model, tuple(ids[model]))
            assert not found.site_acts[model][~found.served].any()
            for position in found.served.nonzero()[:, 0]:
                nearest = (own - found.site_acts[model][position]).norm(dim=1).argmin()
                assert_near(found.site_acts[model][position], own[nearest])
                ours = read_by("bytes", ids[0][: position + 1], FAMILIES)
                theirs = read_by(FAMILIES[model], ids[model][: nearest + 1], FAMILIES)
                assert ours.splitlines()[-1] == theirs.splitlines()[-1]
    with pytest.raises(RequestError, match="The prompt holds token ids"):
        client.activations([5, 6, 7])
    with pytest.raises(RequestError, match=r"tokens for '.*bytes', and must have 1 to seq_len"):
        client.activations(" 🙂" * 40)


@torch.no_grad()
def logits_with_halved(model, ids, positions):
    def halve(_, inputs):
        inputs[0][0, positions] /= 2

    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    with blocks[BLOCK].register_forward_pre_hook(halve):
        return model(torch.tensor([ids])).logits[0]


def test_evaluate_splices_each_model_at_its_own_positions(server, connect, models):
    client, ids = connect(server.address), list(range(12))
    result = client.evaluate(lambda sites: [site / 2 for site in sites], ids)
    losses = [[], [], []]
    for block in client.sequences(ids=ids, batch_size=1):
        traced = [client.sequence(block.sequence, model=model) for model in range(3)]
        rows = [[own.own_position(position) for position in block.served[0].nonzero()] for own in traced]
        scored = len(rows[0]) - any(at[-1] == len(own.tokens) - 1 for at, own in zip(rows, traced, strict=True))
        for model, own, at, found in zip(models, traced, rows, losses, strict=True):
            logits = torch.stack([logits_with_halved(model, own.token_ids, halved) for halved in ([], at)])
            found += [-logits[:, position].log_softmax(-1)[:, own.token_ids[position + 1]] for position in at[:scored]]
    expected = torch.stack([torch.stack(each).mean(0) for each in losses])

    assert result.positions == len(losses[0]) and {"text", "user", "assistant"} == set(result.by_role)
    torch.testing.assert_close(torch.stack([result.loss, result.spliced_loss], 1), expected, rtol=0, atol=2e-3)


def test_predictions_are_in_each_models_own_tokens(server, connect, models):
    [prediction] = connect(server.address).evaluate(lambda sites: sites, prompts=[CHAT]).predictions

    for family, model, clean in zip(FAMILIES, models, prediction.clean, strict=True):
        assert clean[0].token_id == logits_with_halved(model, own_ids(family, CHAT), [])[-1].argmax()
        known = [each for each in clean if each.token_id < len(tokenizer_of(family))]
        assert [each.token for each in known] == [tokenizer_of(family).decode([each.token_id]) for each in known]
