import json
from typing import get_args

import pyarrow
import pyarrow.parquet
import pytest

from activation_client.core.layout import ROLES
from activation_server.commands.parser import build_parser
from activation_server.commands.tokens import report_tokens, run
from activation_server.config import Config, Model
from activation_server.config.schema import Role
from activation_server.errors import InputError
from tests.tiny import BOS, EOS, byte_tokenizer
from tests.tokens.conversations import by_role, reference, talk
from tests.tokens.helpers import (
    chat_ids,
    everything,
    ids_of,
    rows,
    save_weightless,
    served,
    write_jsonl,
    write_npy,
    write_texts,
)
from tests.tokens.release_cases import CALLS, TURNS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_weightless(tmp_path_factory.mktemp("model"), byte_tokenizer(chat_template=TURNS))


@pytest.fixture
def read(tmp_path, corpus_of, model):
    def read_records(*records, seq_len=256, **keys):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        return corpus_of({"path": path, **keys}, models=[model], seq_len=seq_len)

    return read_records


def test_the_roles_are_the_clients():
    assert get_args(Role) == ROLES


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": talk("a", "b")}, talk("a", "b")),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, talk("a", "b")),
        ({"conversations": {"from": ["Human", "bot"], "value": ["a", "b"]}}, talk("a", "b")),
        ({"messages": talk([{"type": "text", "text": "a"}, {"type": "text", "text": "c"}], "b")}, talk("ac", "b")),
        ({"conversation": [{"human": "a", "assistant": "b"}]}, talk("a", "b")),
        ({"instruction": "a", "input": "c", "output": "b"}, talk("a\n\nc", "b")),
        ({"instruction": "a", "input": "", "output": "b", "history": [["x", "y"]]}, talk("x", "y", "a", "b")),
        ({"prompt": "a", "completion": "b"}, talk("a", "b")),
        ({"prompt": talk("a"), "completion": talk("a", "b")[1:]}, talk("a", "b")),
        ({"system_prompt": "s", "question": "a", "response": "b"}, talk("a", "b", system="s")),
        ({"system": "s", "messages": talk("a", "b")}, talk("a", "b", system="s")),
        ({"messages": json.dumps(talk("a", "b"))}, talk("a", "b")),
        ({"text": repr(talk("it's", "b"))}, talk("it's", "b")),
    ],
)
def test_each_spelling_gives_the_templates_ids(read, record, messages):
    assert rows(read(record).train) == [reference(messages)]


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_tools_reach_the_template(read, spell):
    tools = [{"type": "function", "function": {"name": "f"}}]
    corpus = read({**CALLS[0], "tools": spell(tools)})
    assert rows(corpus.train) == [reference(CALLS[0]["messages"], tools=tools)]
    assert by_role(corpus.train.get(0)) == [("assistant", 'f", "arguments": {"a": 1}')]


@pytest.mark.parametrize("as_json", [False, True])
def test_parquet_gives_the_ids_of_json_lines(tmp_path, corpus_of, model, as_json):
    table = pyarrow.Table.from_pylist(CALLS)
    if as_json:
        cells = pyarrow.array([json.dumps(each["messages"][0]) for each in CALLS], pyarrow.json_())
        table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 1, 2], cells)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    corpus = corpus_of(str(tmp_path / "a.parquet"), models=[model], seq_len=256)
    assert rows(corpus.train) == sorted(reference(each["messages"]) for each in CALLS)


def test_every_path_labels_its_sequences(tmp_path, corpus_of, model):
    talks = write_jsonl(tmp_path / "a.jsonl", [{"messages": talk(f"{n}", "b")} for n in range(9)])
    ids = write_npy(tmp_path / "a.npy", [[BOS, *[5 + n] * 30] for n in range(9)])
    sources = [write_texts(tmp_path / "b.jsonl", [f"{n}" * 30 for n in range(9)]), talks, ids]
    corpus = corpus_of(*sources, models=[model], seq_len=32, validation_rows=60)
    for part in (corpus.train, corpus.validation):
        found = {(each.source_index, ROLES[role]) for each in everything(part) for role in each.roles}
        assert found == {(0, "text"), (1, "template"), (1, "user"), (1, "assistant"), (2, "unknown")}
    lone = corpus_of(ids).train.get(0)
    assert (lone.source_index, {ROLES[role] for role in lone.roles}) == (0, {"unknown"})


def test_roles_serves_only_those_tokens_of_a_long_conversation(read):
    corpus = read({"messages": talk("question", "a long answer")}, roles=["assistant"], seq_len=8)
    assert served(corpus.train) == sorted(ids_of("a long answer"))
    with pytest.raises(InputError, match="does not begin with conversations"):
        read({"text": "a"}, roles=["assistant"])


@pytest.mark.parametrize(
    ("record", "whole"),
    [
        ({"messages": talk("abcdef")}, [*ids_of("[user]abcdef"), EOS]),
        ({"text": "abcdefghij"}, [BOS, *ids_of("abcdefghij"), EOS]),
        ({"input_ids": [BOS, *range(5, 20)]}, [BOS, *range(5, 20)]),
    ],
)
def test_truncate_counts_what_it_drops(read, record, whole):
    corpus = read(record, truncate=True, seq_len=8)
    assert (rows(corpus.train), corpus.counts()["tokens_truncated"]) == ([whole[:8]], len(whole) - 8)


def test_without_concatenate_each_text_starts_a_sequence(read):
    corpus = read({"text": "a"}, {"text": "bcde"}, concatenate=False, seq_len=4)
    a, b, c, d, e = ids_of("abcde")
    assert rows(corpus.train) == [[BOS, a, EOS], [BOS, b, c, d], [BOS, e, EOS]]


def test_chat_template_replaces_the_models(tmp_path, base, vocabulary_of):
    (tmp_path / "a.jinja").write_text("{{ messages[0].content }}!")
    assert chat_ids(vocabulary_of(base, chat_template=tmp_path / "a.jinja"), talk("a")).tolist() == ids_of("a!")
    (tmp_path / "b.jinja").write_text("{% for %}")
    with pytest.raises(InputError, match=r"b\.jinja' cannot be read"):
        vocabulary_of(base, chat_template=tmp_path / "b.jinja")


@pytest.mark.parametrize(
    "saved",
    [
        {"chat_template": "{{ messages[0].content }}!", "eos_token": "<eos>"},
        {"chat_template": [{"name": "default", "template": "{{ messages[0].content }}!"}]},
    ],
)
@pytest.mark.parametrize("name", ["chat_template.json", "template.txt"])
def test_chat_template_may_name_a_json_file(tmp_path, base, vocabulary_of, saved, name):
    (tmp_path / name).write_text(json.dumps(saved, indent=2), encoding="utf-8-sig")
    assert chat_ids(vocabulary_of(base, chat_template=tmp_path / name), talk("a")).tolist() == ids_of("a!")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"eos_token": "<eos>"}', "no template that writes the messages"),
        ("a.json", '{"chat_template": "{{ messages', "Unterminated string"),
        ("a.jinja", "chatml", "no template that writes the messages"),
        ("a.yaml", "name: mine\nchat_template: |\n  {{ messages }}", "among other settings"),
    ],
)
def test_a_file_that_is_no_template_is_refused(tmp_path, base, vocabulary_of, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        vocabulary_of(base, chat_template=tmp_path / name)


def test_special_tokens_may_be_added_but_every_model_needs_the_id(tmp_path, base, vocabulary_of, caplog):
    tokenizer = byte_tokenizer(chat_template="<turn>{{ messages[0].content }}")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tuned = save_weightless(tmp_path / "tuned", tokenizer, vocab_size=264)
    roomy = save_weightless(tmp_path / "roomy", byte_tokenizer(), vocab_size=264)
    assert chat_ids(vocabulary_of(roomy, tuned), talk("a")).tolist() == [259, *ids_of("a")]
    assert "differ in 1 special tokens" in caplog.text
    assert vocabulary_of(roomy, tuned).encode_text("<turn>").tolist() == [BOS, *ids_of("<turn>")]
    assert vocabulary_of(roomy, tuned, tokenizer_model=1).encode_text("<turn>").tolist() == [BOS, 259]
    with pytest.raises(InputError, match="only 259 embeddings"):
        chat_ids(vocabulary_of(base, tuned), talk("a"))


def test_a_lora_may_resize_the_embeddings(tmp_path, vocabulary_of):
    import peft
    import torch

    from activation_server.harvest.harvester import Harvester
    from activation_server.harvest.plan import plan_harvest
    from activation_server.models.checkpoints import resolve_checkpoints
    from tests import tiny

    tuned, tokenizer = tiny.random_model(), byte_tokenizer(chat_template="<turn>{{ messages[0].content }}")
    entry = Model(name=tiny.save_model(tmp_path / "base", tuned), adapter=str(tmp_path / "lora"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tuned.resize_token_embeddings(260, mean_resizing=False)
    tuned = peft.get_peft_model(tuned, peft.LoraConfig(r=2, init_lora_weights=False))
    tuned.save_pretrained(entry.adapter, save_embedding_layers=True)
    tokenizer.save_pretrained(entry.adapter)

    ids = chat_ids(vocabulary_of(entry), talk("a"))
    config = Config(
        models=[entry], hook_point="blocks.1.hook_resid_pre", data=["unused"], seq_len=8, dtype="float32", device="cpu"
    )
    found = Harvester(config, plan_harvest(config, resolve_checkpoints(config))).run([ids])
    expected = tuned(torch.tensor([[259, *ids_of("a")]]), output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(found[0, :2].reshape(2, -1), expected[0], atol=1e-4, rtol=1e-4)


def test_the_report_shows_roles_losses_and_the_buffers_fill(tmp_path, chat, capsys):
    records = [{"messages": talk("abc", "defgh")}] * 3 + [{"messages": talk("a", system="s")}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    config = Config(models=[chat], hook_point="unused", data=[path], seq_len=271, packing=False, state_dir=tmp_path)
    report_tokens(config, tmp_path / "counts.json", 1, None)
    printed = capsys.readouterr().out
    for part in (
        *("template 70.4%, user 11.1%, assistant 18.5%", "10.0% full", "packing = true", "assistant  'defgh'"),
        "documents_rejected_by_template: 1 (25.0% of its documents)\n      Set chat_template",
    ):
        assert part in printed


@pytest.mark.parametrize(("hook", "seq_len"), [("blocks.99.hook_resid_pre", "8"), ("blocks.1.hook_resid_pre", "9999")])
def test_the_command_refuses_what_serve_would(tmp_path, base, hook, seq_len):
    flags = ["--models", base, "--hook-point", hook, "--seq-len", seq_len, "--data", "unused"]
    with pytest.raises(InputError, match="is past the"):
        run(build_parser().parse_args(["tokens", *flags, "--out", str(tmp_path / "counts.json")]))
